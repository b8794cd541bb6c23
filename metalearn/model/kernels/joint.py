"""One pass through a frozen encoder for several tasks, each with its own batch and adapters.

The tasks' tokens are laid end to end, so that each frozen matrix is multiplied once. Whatever
belongs to one task runs on that task's rows alone: its adapters, attention and dropout. Each task
has its own random state, so it gets the dropout masks that it would get in a pass of its own.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from metalearn.data.corpus import Batch
from metalearn.model.kernels.attention import Attention
from metalearn.model.kernels.packed import PackedInputs, run_layers, take_inputs
from metalearn.model.lora import LoraLinear
from metalearn.model.transfer import to_device


@dataclass
class TaskPass:
    """One task's part in a joint pass."""

    task: int
    """Its encoder's place among those that the `JointEncoder` was made from."""
    batch: Batch
    first_only: bool
    """Whether it needs only each sequence's first token."""
    random_state: Tensor
    """Of the generator that draws dropout masks. The pass moves it on."""

    @property
    def output_rows(self) -> np.ndarray:
        return self.batch.starts if self.first_only else np.arange(len(self.batch.ids))


class _Passes:
    """The tasks of the pass that is running. All the modules of a joint encoder share one."""

    def __init__(self, generator: torch.Generator) -> None:
        self._generator = generator
        self.tasks: Sequence[TaskPass] = []
        self.current: int | None = None
        """The task whose function `apart` is running, if it is running one."""

    def split(self, rows: Tensor) -> tuple[Tensor, ...]:
        """Each task's part of a tensor that has a row for every token, or for every output."""
        axis = _row_axis(rows)
        sizes = [len(one.batch.ids) for one in self.tasks]
        if sum(sizes) != rows.shape[axis]:
            sizes = [len(one.output_rows) for one in self.tasks]
        return rows.split(sizes, axis)

    def apart(self, functions: Sequence[Callable[..., Tensor]], *inputs: Tensor) -> Tensor:
        """Call each task's function on its rows, with its random state, and join the results."""
        results = []
        for one, function, *own in zip(
            self.tasks, functions, *map(self.split, inputs), strict=True
        ):
            self._generator.set_state(one.random_state)
            self.current = one.task
            try:
                results.append(function(*own))
            finally:
                self.current = None
            one.random_state = self._generator.get_state()
        return torch.cat(results, _row_axis(inputs[0]))


class _Apart(nn.Module):
    """Stands in for a module that each task runs for itself."""

    def __init__(self, modules: Sequence[nn.Module], passes: _Passes) -> None:
        super().__init__()
        self._of_all_tasks, self._passes = tuple(modules), passes

    def in_pass(self) -> list[Any]:
        return [self._of_all_tasks[one.task] for one in self._passes.tasks]

    @property
    def p(self) -> float:
        """A dropout's rate, which attention reads."""
        return self.in_pass()[0].p

    def forward(self, input: Tensor) -> Tensor:
        if self._passes.current is None:
            return self._for_all(input)
        return self._of_all_tasks[self._passes.current](input)  # inside one task's attention

    def _for_all(self, input: Tensor) -> Tensor:
        return self._passes.apart(self.in_pass(), input)


class _SharedLinear(_Apart):
    """One product with the frozen matrix, to which each task adds its own low-rank update."""

    def _for_all(self, input: Tensor) -> Tensor:
        linears: list[LoraLinear] = self.in_pass()
        output = linears[0].frozen_output(input)
        return self._passes.apart([linear.add_update for linear in linears], input, output)


class JointEncoder:
    """Runs packed encoders together that differ only in their adapters and word embeddings."""

    def __init__(self, encoders: Sequence[Any], generator: torch.Generator) -> None:
        """`generator` is the one that dropout draws from."""
        self._encoders, self._passes = encoders, _Passes(generator)
        first = encoders[0]
        substitutes: dict[int, Any] = {id(weight): weight for weight in first.parameters()}
        for name, module in first.named_modules():
            of_each = [encoder.get_submodule(name) for encoder in encoders]
            if isinstance(module, LoraLinear):
                substitutes[id(module)] = _SharedLinear(of_each, self._passes)
            elif isinstance(module, nn.Dropout) or module is first.get_input_embeddings():
                substitutes[id(module)] = _Apart(of_each, self._passes)
        self._joint = copy.deepcopy(first, substitutes)

    def __call__(self, tasks: Sequence[TaskPass], varlen: bool) -> tuple[Tensor, ...]:
        """The last layer's states, for each of two or more tasks."""
        self._passes.tasks = tasks
        packed = [take_inputs(self._encoders[one.task], one.batch, varlen) for one in tasks]
        offsets = np.cumsum([0, *(len(one.batch.ids) for one in tasks[:-1])])
        outputs = [one.output_rows + offset for one, offset in zip(tasks, offsets, strict=True)]
        from_outputs = [
            own.from_first if one.first_only else own.from_all
            for one, own in zip(tasks, packed, strict=True)
        ]
        joined = PackedInputs(
            tuple(map(torch.cat, zip(*(own.inputs for own in packed), strict=True))),
            to_device(np.concatenate(outputs), self._encoders[0].device),
            partial(self._attend, [own.from_all for own in packed]),
            partial(self._attend, from_outputs),
        )
        return self._passes.split(run_layers(self._joint, joined, first_only=True)[-1])

    def _attend(
        self, plans: list[Attention], query: Tensor, key: Tensor, value: Tensor, *settings: Any
    ) -> Tensor:
        def bound(plan: Attention) -> Callable[..., Tensor]:
            return lambda query, key, value: plan(query, key, value, *settings)

        return self._passes.apart(list(map(bound, plans)), query, key, value)


def _row_axis(rows: Tensor) -> int:
    """transformers' own modules see the tokens as a batch of one sequence."""
    return 1 if len(rows) == 1 else 0
