"""The number-aware heads for DROP. Their meaning is in `tasks/drop/likelihood.py`."""

from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from metalearn.model.kernels.padded import pad_tokens

# Logits for a sequence: ways of answering, counts, whether negative, the two constants as operands.
_OF_A_SEQUENCE = (10, 10, 2, 4)
# For a token: passage start and end, question start and end, begin and inside tags, two operands.
_OF_A_TOKEN = (2, 2, 2, 4)


class ReasoningLogits(NamedTuple):
    """The flat output of `ReasoningHead`, split into one tensor for each head."""

    way: Tensor
    count: Tensor  # type: ignore[assignment]
    negative: Tensor
    passage: Tensor
    question: Tensor
    tags: Tensor
    operands: Tensor
    """[sequence, slot, role]: the constants, and then two slots for each token."""

    @classmethod
    def split(cls, logits: Tensor) -> Self:
        width = sum(_OF_A_SEQUENCE)
        *of_sequence, constants = logits[:, :width].split(list(_OF_A_SEQUENCE), 1)
        *of_tokens, numbers = (
            logits[:, width:].unflatten(1, (-1, sum(_OF_A_TOKEN))).split(list(_OF_A_TOKEN), 2)
        )
        operands = torch.cat([constants, numbers.flatten(1)], 1).unflatten(1, (-1, 2))
        return cls._make([*of_sequence, *of_tokens, operands])


class ReasoningHead(nn.Module):
    """Two MLPs over the encoder's states: one for each sequence, and one for each token."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.sequence = nn.Sequential(
            nn.Linear(2 * size, size), nn.GELU(), nn.Linear(size, sum(_OF_A_SEQUENCE))
        )
        self.token = nn.Sequential(
            nn.Linear(size, size), nn.GELU(), nn.Linear(size, sum(_OF_A_TOKEN))
        )

    def forward(self, states: Tensor, lengths: np.ndarray) -> Tensor:
        """Return one row for each sequence: its own logits, followed by those of each token.

        A sequence's own logits come from its first token and the mean of its tokens.
        """
        summaries = torch.stack(
            [torch.cat([own[0], own.mean(0)]) for own in states.split(lengths.tolist())]
        )
        tokens = pad_tokens(self.token(states).float(), lengths, 0.0)
        return torch.cat([self.sequence(summaries).float(), tokens.flatten(1)], 1)
