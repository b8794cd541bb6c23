"""AdamW on flat buffers, one chunk at a time.

Most of a word embedding gets no gradient from a few-shot batch. On a CPU, AdamW leaves out the
blocks of weights that it would not move, and only their decay is applied.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.optim.functional import adamw

from metalearn.engine.base import Piece
from metalearn.engine.optimizer import BLOCK, Flat, Moments, ParameterGroup

# With more than this share of its blocks moving, a chunk is faster to update whole.
_FEW_BLOCKS = 0.25


@dataclass(frozen=True)
class Chunk:
    """A stretch of one flat tensor, and the parts of parameters that lie in it."""

    flat: int
    in_flat: slice
    parts: list[tuple[str, slice, slice]]
    """Each one's name, its place in the parameter, and its place in the chunk."""
    is_last: bool

    def of(self, flats: Flat) -> Tensor:
        return flats[self.flat][self.in_flat]

    def of_parameters(self, flattened: Mapping[str, Tensor]) -> Tensor:
        """The chunk's values, given a flattened tensor for each parameter."""
        parts = [flattened[name][in_parameter] for name, in_parameter, _ in self.parts]
        size = self.in_flat.stop - self.in_flat.start
        if len(parts[0]) == size:
            return parts[0]
        has_gaps = sum(map(len, parts)) < size
        joined = torch.zeros(size) if has_gaps else torch.empty(size)
        torch.foreach.copy_([joined[in_chunk] for _, _, in_chunk in self.parts], parts)
        return joined

    def few_of(self, marked: list[np.ndarray]) -> Tensor | None:
        """The numbers of the chunk's marked blocks, or None if they are many."""
        own = marked[self.flat][self.in_flat.start // BLOCK : self.in_flat.stop // BLOCK]
        is_few = np.count_nonzero(own) <= _FEW_BLOCKS * len(own)
        return torch.from_numpy(np.flatnonzero(own)) if is_few else None


def cut_into_chunks(flats: Flat, pieces: Mapping[str, Piece], size: int) -> Iterator[Chunk]:
    for index, flat in enumerate(flats):
        places = {name: piece.in_flat for name, piece in pieces.items() if piece.flat == index}
        for low in range(0, len(flat), size):
            high, parts = min(low + size, len(flat)), []
            for name, place in places.items():
                if (start := max(place.start, low)) < (end := min(place.stop, high)):
                    in_parameter = slice(start - place.start, end - place.start)
                    parts.append((name, in_parameter, slice(start - low, end - low)))
            yield Chunk(index, slice(low, high), parts, is_last=high == len(flat))


def block_norms(vectors: list[Tensor]) -> Tensor:
    """The norm of each block, with every vector starting a new one.

    On a CPU this is also the fast way to the whole norm: torch takes a vector's norm on one
    thread, and would copy it to fp32 first.
    """
    blocks = []
    for vector in vectors:
        rest = len(vector) % BLOCK
        blocks.append(vector[: len(vector) - rest].view(-1, BLOCK))
        if rest:
            blocks.append(vector[None, -rest:])
    return torch.cat([torch.linalg.vector_norm(one, dim=1) for one in blocks]).float()


@dataclass(frozen=True)
class Update:
    """One AdamW step, to be taken on each chunk of a parameter group in turn."""

    moments: Moments
    group: ParameterGroup
    lr: float
    divisor: Tensor | None
    """What unscales and clips the gradient."""
    overflow: Tensor | None
    """1 if the step must be skipped."""

    def apply(self, chunk: Chunk, weights: Flat, gradient: Tensor) -> None:
        """`gradient` is the chunk's own, and is used up."""
        self._adamw(chunk, gradient.float(), *self._state(chunk, weights))

    def apply_to_blocks(
        self, chunk: Chunk, weights: Flat, gradient: Tensor, blocks: Tensor
    ) -> None:
        """`apply`, where only `blocks` have a gradient or a first moment."""
        state = [one.view(-1, BLOCK) for one in self._state(chunk, weights)]
        gathered = [one.index_select(0, blocks) for one in state]
        self._adamw(chunk, gradient.view(-1, BLOCK).index_select(0, blocks).float(), *gathered)
        if self.group["weight_decay"]:
            chunk.of(weights).mul_(1 - self.lr * self.group["weight_decay"])
        if not self.moments.touched:  # or else it is still zero in the other blocks
            chunk.of(self.moments.second).mul_(self.group["betas"][1])
        for whole, part in zip(state, gathered, strict=True):
            whole.index_copy_(0, blocks, part)

    def _state(self, chunk: Chunk, weights: Flat) -> list[Tensor]:
        return [chunk.of(one) for one in (weights, self.moments.second, self.moments.first) if one]

    def _adamw(
        self,
        chunk: Chunk,
        gradient: Tensor,
        weights: Tensor,
        second: Tensor,
        first: Tensor | None = None,
    ) -> None:
        # Each call adds 1 to the count that it is given, so only a flat tensor's last chunk gets
        # the real one.
        count = self.moments.steps[chunk.flat]
        adamw(
            [weights],
            [gradient],
            [gradient if first is None else first],
            [second],
            [],
            [count if chunk.is_last else count.clone()],
            fused=True,
            lr=self.lr,
            beta1=self.group["betas"][0],
            beta2=self.group["betas"][1],
            weight_decay=self.group["weight_decay"],
            eps=self.group["eps"],
            amsgrad=False,
            maximize=False,
            grad_scale=self.divisor,
            found_inf=self.overflow,
        )
