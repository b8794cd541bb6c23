"""Less padding for any model: a batch runs as a few groups of sequences of similar length."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from metalearn.data.corpus import Batch
from metalearn.model.transfer import to_device

# A further pass reads every weight and adds to its gradient, which costs about this many tokens.
_TOKENS_FOR_A_PASS = 96


def in_length_groups(run: Callable[[Batch], Sequence[Tensor]], batch: Batch) -> Sequence[Tensor]:
    """What `run` gives for `batch`: tensors with a row for each token, or for each sequence."""
    groups = _cut(np.argsort(batch.lengths, kind="stable"), batch.lengths)
    if len(groups) == 1:
        return run(batch)
    of_each = np.split(np.arange(len(batch.ids)), batch.starts[1:])
    tokens = [np.concatenate([of_each[sequence] for sequence in group]) for group in groups]
    results = [
        run(
            replace(
                batch,
                ids=batch.ids[places],
                types=batch.types[places],
                lengths=batch.lengths[group],
                targets=batch.targets[group],
            )
        )
        for group, places in zip(groups, tokens, strict=True)
    ]

    def in_order(rows: Tensor) -> Tensor:
        order = np.concatenate(tokens if len(rows) == len(batch.ids) else groups)
        return rows.index_select(0, to_device(order.argsort(), rows.device))

    return [in_order(torch.cat(parts)) for parts in zip(*results, strict=True)]


def _cut(shortest_first: np.ndarray, lengths: np.ndarray) -> list[np.ndarray]:
    """Cut where that saves the most padding, for as long as the saving pays for a pass."""
    ordered = lengths[shortest_first]
    saved = np.arange(1, len(ordered) + 1) * (ordered[-1] - ordered)
    if saved.max() <= _TOKENS_FOR_A_PASS:
        return [shortest_first]
    return [*_cut(part, lengths) for part in np.split(shortest_first, [saved.argmax() + 1])]
