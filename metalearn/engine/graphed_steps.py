"""A classifier's training step on a GPU, as one copy from the host, one CUDA graph and AdamW.

The graph holds the encoder, the head, the loss, the backward pass and the gradient's norm. Each new
graph must give the gradient that the same work gives without it. If one does not, or cannot be
captured, the stage goes on with graphs of the encoder alone.

AdamW stays outside: it is three launches for a parameter group, and its check could not be undone.
"""

import logging
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from metalearn.data.corpus import Batch
from metalearn.engine.plain import GradientSize, PlainEngine
from metalearn.errors import describe
from metalearn.model.kernels import recorder
from metalearn.model.kernels.graphs import graph_inputs, shape_of, tensors_of
from metalearn.model.kernels.packed import PackedInputs, run_layers
from metalearn.model.transfer import InputBuffer, to_device

log = logging.getLogger(__name__)

_HOST = torch.device("cpu")
# The kernels and dropout masks are the same with a graph, but some add up in no fixed order.
_TOLERANCE = 0.05
_SAMPLE_STRIDE = 61  # a copy of the whole gradient might not fit


@dataclass(frozen=True)
class StepInputs:
    """What a step computes its gradient from."""

    batch: Batch
    head: str
    loss: Callable[..., Tensor]
    """Takes the embeddings, the logits, and each of `arrays` as a tensor on the device."""
    loss_key: Hashable
    """Steps with the same key must have the same `loss`."""
    arrays: Sequence[np.ndarray]


@dataclass(frozen=True)
class _Graph:
    replay: Callable[[], None]
    inputs: InputBuffer
    size: GradientSize


class GraphedSteps:
    """Takes an engine's steps, and captures a graph for each new shape of their inputs."""

    def __init__(self, engine: PlainEngine, loss_totals: Tensor) -> None:
        """`loss_totals` is the only tensor that a loss may change."""
        self._engine, self._loss_totals = engine, loss_totals
        self._encoder, self._device = engine.network.hf_model.base_model, engine.mesh.world.device
        self._gradients = engine.gradients  # allocated now, outside the graphs' memory
        self._recorder = recorder.Recorder()
        self._graphs: dict[Hashable, _Graph] = {}
        self._has_failed = False

    def step(self, inputs: StepInputs, lr: float) -> bool:
        """Returns False, and changes nothing, if the step must be taken in the usual way."""
        engine, network = self._engine, self._engine.network
        # fp16's loss scale changes on the host, and other heads lay out their rows there.
        if self._has_failed or engine.scaler.enabled or not network.reads_first_tokens(inputs.head):
            return False
        if inputs.batch.recompute or engine.is_accumulating or not network.training:
            return False
        packed = graph_inputs(self._encoder, inputs.batch, _HOST)
        values = [*tensors_of(packed), *map(torch.from_numpy, inputs.arrays)]
        layout = tuple((one.shape, one.dtype) for one in values)
        key = inputs.head, inputs.loss_key, shape_of(packed), layout
        if graph := self._graphs.get(key):
            graph.inputs.fill(values)
            graph.replay()
        elif self._recorder.has_room() and (graph := self._new_graph(inputs, values)):
            self._graphs[key] = graph
        else:
            return False
        engine.step_on_stored(graph.size, lr, [inputs.head])
        return True

    def _new_graph(self, inputs: StepInputs, values: list[Tensor]) -> _Graph | None:
        """A graph that has just run on `values`. None, from now on, if it fails."""
        totals = self._loss_totals.clone()
        try:
            return self._capture_and_check(inputs, values, totals)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # a capture can fail in any way on an untried GPU or torch
            log.warning("CUDA graphs will hold only the encoder: %s", describe(error))
            self._loss_totals.copy_(totals)
            self._graphs.clear()
            self._has_failed = True
            return None

    def _capture_and_check(
        self, inputs: StepInputs, values: list[Tensor], totals: Tensor
    ) -> _Graph:
        packed = graph_inputs(self._encoder, inputs.batch)
        arrays = [to_device(array, self._device) for array in inputs.arrays]

        def gradient() -> GradientSize:
            return self._store_gradient(inputs, packed, arrays)

        expected = self._results(self._recorder.warm_up(gradient), totals)
        buffer = InputBuffer(values, self._device)
        buffer.fill(values)
        for tensor, place in zip([*tensors_of(packed), *arrays], buffer.tensors, strict=True):
            tensor.data = place
        replay, size = self._recorder.capture(gradient)
        self._loss_totals.copy_(totals)
        torch.foreach.zero_(self._gradients)
        replay()
        for ours, theirs in zip(self._results(size, totals), expected, strict=True):
            if not (ours - theirs).norm() <= _TOLERANCE * theirs.norm():
                raise RuntimeError("a graph of the whole step gave another loss or gradient")
        return _Graph(replay, buffer, size)

    def _store_gradient(
        self, inputs: StepInputs, packed: PackedInputs, arrays: list[Tensor]
    ) -> GradientSize:
        engine, batch = self._engine, inputs.batch
        # Autograd ties each weight to a stream, so these are new ones on the same memory.
        weights = {name: one.detach().requires_grad_() for name, one in engine.parameters.items()}
        stand_ins = {f"hf_model.{name}": weight for name, weight in weights.items()}

        def first_states() -> Tensor:
            return run_layers(self._encoder, packed, first_only=True)[-1][: len(batch.lengths)]

        engine.network.backbone.run_ahead[batch] = first_states
        outputs = torch.func.functional_call(engine.network, stand_ins, (batch, inputs.head))
        return engine.store_gradient(inputs.loss(*outputs, *arrays), weights)

    def _results(self, size: GradientSize, earlier_totals: Tensor) -> list[Tensor]:
        """Copies of all that a graph gives to a step."""
        losses, counts = self._loss_totals - earlier_totals
        divisor = [] if size.divisor is None else [size.divisor]
        samples = [flat[::_SAMPLE_STRIDE] for flat in self._gradients]
        return [losses, counts, torch.cat(samples), *map(torch.clone, [size.norms, *divisor])]
