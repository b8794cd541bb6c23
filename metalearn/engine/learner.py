"""The one interface that a method works through. It hides the engine and the rank layout."""

import copy
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
import torch
from torch import Tensor

from metalearn.data.corpus import Batch, Corpus
from metalearn.data.examples import Text
from metalearn.data.sampling import Purpose, assign, generator
from metalearn.data.store import TokenStore
from metalearn.engine.base import Engine
from metalearn.engine.graphed_steps import GraphedSteps, StepInputs
from metalearn.engine.optimizer import Flat, Moments
from metalearn.engine.plain import PlainEngine
from metalearn.engine.task_source import Pools
from metalearn.engine.totals import Totals
from metalearn.model.description import Head
from metalearn.model.lora import LoraLinear
from metalearn.model.network import Weights
from metalearn.model.transfer import to_device
from metalearn.tasks.base import TaskKind
from metalearn.tasks.classification import Classification


@dataclass(frozen=True)
class ShardOutputs:
    """The model's outputs for the part of a batch that this rank ran."""

    kind: TaskKind
    embeddings: Tensor
    logits: Tensor
    targets: Tensor
    tasks: Tensor
    places: Tensor
    """Each example's place in the whole batch, or -1 for a filler that must not count."""

    def losses(self) -> Tensor:
        return self.kind.losses(self.logits, self.targets)


@dataclass(frozen=True)
class Texts:
    """What a method that `reads_texts` is given."""

    of_examples: list[Text]
    tokenise: Callable[[Sequence[Text]], TokenStore]


class Learner:
    """All that a method may use. Written against this, it gives one result on every layout.

    | To | Use |
    |---|---|
    | Choose examples | `corpus`, `kinds`, `random` |
    | Take an ordinary step | `new_moments` once, then `fit` |
    | Step on a loss of your own | `forward`, `mean`, `step` |
    | Move the weights yourself | `copy_weights`, `zeros`, `changing` |
    | Give each task group its own tasks | `my_slots`, `sum_over_groups` |
    | Train several tasks' adapters at once | `SideBySide.with_twins` |
    | Differentiate through weights | `leaf_weights`, `gradients`, `accumulate`, `apply_gradients` |

    An example is its number in `corpus`. The ranks of a task group must make the same calls.
    """

    def __init__(
        self,
        engine: Engine,
        corpus: Corpus,
        kinds: Mapping[str, TaskKind],
        seed: int,
        made_tasks: Mapping[str, Pools],
        micro_batches: int,
        most_tokens_kept: float,
        texts: Texts | None = None,
    ) -> None:
        self.texts = texts
        self.engine, self.mesh, self.seed = engine, engine.mesh, seed
        self.corpus = corpus
        """The training examples of all the stage's tasks."""
        self.kinds = kinds
        """Each task's kind, which knows its labels, head and loss."""
        self.made_tasks = made_tasks
        """The tasks that the method's `task_source` has made, if it has one."""
        device = self.mesh.world.device
        on_gpu = device.type == "cuda"
        self.dropout_generator = (
            torch.cuda.default_generators[device.index] if on_gpu else torch.default_generator
        )
        self._totals = Totals(corpus.names, self.mesh.world)
        self._micro_batches, self.most_tokens_kept = micro_batches, most_tokens_kept
        self._expected: dict[bytes, tuple[np.ndarray, Batch]] = {}

    # Examples

    def random(self, purpose: Purpose, *position: int) -> np.random.Generator:
        """A generator that depends only on the seed and its arguments, like a step and a slot."""
        return generator(self.seed, purpose, *position)

    def kind_of(self, example: int) -> TaskKind:
        return self.kinds[self.corpus.names[self.corpus.tasks[example]]]

    def on_device(self, array: np.ndarray) -> Tensor:
        return to_device(array, self.mesh.world.device)

    def micro_batches(self, examples: np.ndarray) -> list[np.ndarray]:
        count = min(self._micro_batches, len(examples))
        parts = assign(self.corpus.lengths[examples], count)
        return [examples[parts == part] for part in range(count)]

    # Steps

    def fit(self, examples: np.ndarray, lr: float, *position: int) -> None:
        """Take one step on the task kind's own loss. `position` decides the dropout masks."""
        parts, count = self.micro_batches(examples), [np.array(len(examples))]
        if len(parts) == 1 and self._replay(self._own_loss, count, examples, lr, position):
            return
        for number, part in enumerate(parts):
            where = (*position, number) if len(parts) > 1 else position
            loss = self.loss(part, len(examples), *where)
            if part is parts[-1]:
                self.step(loss, lr, self.kind_of(part[0]))
            else:
                self.engine.accumulate(loss)

    def loss(self, examples: np.ndarray, count: int, *position: int) -> Tensor:
        """What `examples` add to the task kind's mean loss over a batch of `count`."""
        return self._own_loss(self.forward(examples, *position), count)

    def _own_loss(self, outputs: ShardOutputs, count: int | Tensor) -> Tensor:
        return self.mean(outputs, outputs.losses(), outputs.places >= 0, count)

    def fit_loss(
        self,
        loss: Callable[..., Tensor],
        arrays: Sequence[np.ndarray],
        examples: np.ndarray,
        lr: float,
        *position: int,
    ) -> None:
        """`forward`, and then `step` on `loss(outputs, *arrays)`, with the arrays on the device.

        A CUDA graph may replay `loss` without calling it, so all else that it reads must be fixed.
        """
        if not self._replay(loss, arrays, examples, lr, position):
            outputs = self.forward(examples, *position)
            self.step(loss(outputs, *map(self.on_device, arrays)), lr, outputs.kind)

    def _replay(
        self,
        loss: Callable[..., Tensor],
        arrays: Sequence[np.ndarray],
        examples: np.ndarray,
        lr: float,
        position: tuple[int, ...],
    ) -> bool:
        """Take the step of `fit_loss` through a CUDA graph. Returns whether it could."""
        kind = self.kind_of(examples[0])
        # A loss from outside metalearn might read something that changes on the host.
        has_known_loss = type(kind).losses is Classification.losses
        if self.engine.network.backbone.kernels != "graphs" or not has_known_loss:
            return False

        def of_tensors(*tensors: Tensor) -> Tensor:
            return loss(ShardOutputs(kind, *tensors[:5]), *tensors[5:])

        batch = self.next_batch(examples)
        facts = batch.targets, self.corpus.tasks[examples], np.arange(len(examples))
        inputs = StepInputs(batch, kind.head_name, of_tensors, loss.__code__, [*facts, *arrays])
        self.seed_dropout(*position)
        if stepped := self._graphed_steps.step(inputs, lr):
            self._totals.add_work(len(examples), len(batch.ids))
        return stepped

    @functools.cached_property
    def _graphed_steps(self) -> GraphedSteps:
        return GraphedSteps(self.unsharded, self._totals.losses)

    def forward(
        self, examples: np.ndarray, *position: int, weights: Mapping[str, Tensor] | None = None
    ) -> ShardOutputs:
        """Run this rank's part of `examples`, which must share a kind and a head.

        `position` decides the dropout masks. `weights` stand in for the model's, for this pass.
        """
        expected = self._expected.pop(examples.tobytes(), None)
        places, batch = expected or self._my_part(examples)
        if places[0] >= 0:
            self._totals.add_work(len(places), len(batch.ids))
        kind = self.kind_of(examples[0])
        self.seed_dropout(*position)
        if weights is None:
            embeddings, logits = self.engine.forward(batch, kind.head_name)
        else:  # recomputation would run after `weights` have been swapped out again
            batch = replace(batch, recompute=False)
            embeddings, logits = self.unsharded.forward_with(weights, batch, kind.head_name)
        facts = batch.targets, self.corpus.tasks[examples[places]], places
        return ShardOutputs(kind, embeddings, logits, *map(self.on_device, facts))

    def seed_dropout(self, *position: int) -> None:
        """`forward` does this itself. Call it before running the network in any other way."""
        masks = self.random(Purpose.DROPOUT, *position, self.mesh.shard)
        self.dropout_generator.manual_seed(int(masks.integers(2**62)))

    def log_episode(self, examples: np.ndarray, loss: Tensor) -> None:
        """Log the work and the loss of one task's examples that did not go through `forward`."""
        self._totals.add_work(len(examples), self.corpus.lengths[examples].sum())
        self._totals.add_loss(self.corpus.tasks[examples[0]], loss)

    def mean(
        self, outputs: ShardOutputs, losses: Tensor, counted: Tensor, count: int | Tensor
    ) -> Tensor:
        """This rank's part of the mean loss, which is also logged.

        `counted` marks the examples that count here, and `count` is their number over all ranks.
        """
        losses = losses * counted
        self._totals.add_losses(outputs.tasks, losses, counted)
        return losses.sum() / count

    def step(self, loss: Tensor, lr: float, kind: TaskKind) -> None:
        """Take one clipped AdamW step on a loss from `mean`. Of the heads, only `kind`'s moves."""
        self.engine.step(loss, lr, kind.head_name)

    def expect(self, examples: np.ndarray) -> None:
        """Get ready for a pass on `examples`, while the device is busy with the one before."""
        self.engine.network.backbone.prefetch(self.next_batch(examples))

    def next_batch(self, examples: np.ndarray) -> Batch:
        """The very batch that the next pass on `examples` will run."""
        places, batch = self._expected.get(examples.tobytes()) or self._my_part(examples)
        self._expected = {examples.tobytes(): (places, batch)}
        return batch

    def new_moments(self) -> Moments:
        """Fresh Adam state, which is in use from now on."""
        return self.engine.new_moments()

    def use_moments(self, moments: Moments) -> None:
        self.engine.use_moments(moments)

    # Weights

    def copy_weights(self) -> Flat:
        """A copy of this rank's part of the weights."""
        return [flat.detach().clone() for flat in self.engine.weights]

    def zeros(self) -> Flat:
        """Zeros, shaped like `copy_weights`."""
        return self.engine.zeros()

    def changing(self, *flats: Flat) -> Iterator[list[Tensor]]:
        """Yield matching slices of the weights and of each of `flats`, to be changed in place."""
        return self.engine.changing(*flats)

    def output_layer(self, kind: TaskKind) -> str:
        """The name of the last layer of a label head, as in `Weights`."""
        return self.engine.network.heads.output_layer(kind.head_name)

    # Side by side

    @property
    def can_run_side_by_side(self) -> bool:
        """Whether its steps can share the frozen encoder's matrix products with other learners'.

        A CUDA graph holds one task's pass, and saves more than sharing would.
        """
        network = self.engine.network
        return (
            any(isinstance(module, LoraLinear) for module in network.modules())
            and network.backbone.kernels in ("packed", "varlen")
            and self.mesh.shards == self._micro_batches == 1
        )

    def twin(self) -> Learner:
        """A learner with its own trained weights, which shares the frozen ones and the log."""
        twin = copy.copy(self)
        twin.engine, twin._expected = self.unsharded.twin(), {}
        return twin

    # Ranks

    def my_slots(self, tasks: Sequence[np.ndarray]) -> list[int]:
        """The slots of a queue that this task group runs, given the examples of each slot."""
        tokens = np.array([self.corpus.lengths[examples].sum() for examples in tasks])
        return np.flatnonzero(assign(tokens, self.mesh.groups) == self.mesh.group).tolist()

    def my_fixed_slots(self, queue: int) -> range:
        """Like `my_slots`, but the same at every step, for slots that keep state."""
        return range(self.mesh.group, queue, self.mesh.groups)

    def sum_over_groups(self, flats: Flat) -> None:
        """Add up, in place, what each task group has."""
        self.mesh.sum_over_groups(flats)

    def sum_over_shards(self, tensor: Tensor) -> Tensor:
        """The sum over the ranks that share this batch. Gradients flow back through it."""
        return self.mesh.sum_over_shards(tensor)

    # Gradients with respect to whole weights. These need `parallel.shards=1`.

    def leaf_weights(self) -> Weights:
        """The trained weights by name, as tensors that gradients can be taken for."""
        views = self.unsharded.views(self.engine.weights)
        return {name: view.detach().requires_grad_() for name, view in views.items()}

    def embed(self, batch: Batch, head: str, weights: Mapping[str, Tensor]) -> Tensor:
        """The embeddings of any batch, under `leaf_weights`."""
        return self.unsharded.forward_with(weights, batch, head)[0]

    def gradients(
        self, loss: Tensor, weights: Mapping[str, Tensor], create_graph: bool = False
    ) -> Weights:
        """The gradient of `loss` by name, for an inner step. Unlike autograd's, it suits fp16."""
        return self.engine.scaler.gradients(loss, weights, create_graph)

    def accumulate(self, loss: Tensor, weights: Mapping[str, Tensor]) -> None:
        """Add the gradient of `loss` for `leaf_weights` to that of `apply_gradients`."""
        self.unsharded.accumulate(loss, weights)

    def apply_gradients(self, lr: float, kinds: Collection[TaskKind | Head]) -> None:
        """Take one clipped AdamW step on what all task groups have accumulated.

        Of the heads, only those of `kinds` move.
        """
        heads = {one.name if isinstance(one, Head) else one.head_name for one in kinds}
        self.unsharded.apply_gradients(lr, heads)

    @property
    def unsharded(self) -> PlainEngine:
        return cast(PlainEngine, self.engine)

    def _my_part(self, examples: np.ndarray) -> tuple[np.ndarray, Batch]:
        lengths, shards = self.corpus.lengths[examples], self.mesh.shards
        places = np.flatnonzero(assign(lengths, shards) == self.mesh.shard)
        if not len(places):  # ZeRO needs every rank in every pass
            places = np.array([-1])
        # Decided from the whole batch, because ZeRO 3 needs the same answer on every rank.
        recompute = bool(lengths.sum() / shards > self.most_tokens_kept)
        return places, replace(self.corpus.batch(examples[places]), recompute=recompute)

    def take_totals(self) -> dict[str, float]:
        """For the loop: the losses and the work of all ranks since the last call."""
        return self._totals.take(self.engine.scaler)
