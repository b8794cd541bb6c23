"""The encoder, run by the fastest kernels that give its results."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from metalearn.config.settings import Kernels
from metalearn.data.corpus import Batch
from metalearn.model.kernels.families import can_pack, has_position_bias
from metalearn.model.kernels.graphs import GraphedEncoder
from metalearn.model.kernels.length_groups import in_length_groups
from metalearn.model.kernels.packed import packed_states, prefetch_inputs, trained_weights
from metalearn.model.kernels.padded import padded_last_states, padded_states
from metalearn.model.pooling import classifier_pooling, pool_for_classifier


class Backbone:
    """Turns a batch into token states, laid end to end. It holds no weights of its own."""

    def __init__(self, encoder: Any) -> None:
        self._encoder = encoder
        self.packs = can_pack(encoder.config)
        """Whether it runs without padding. Other encoders take their own forward pass."""
        self._kernels: Kernels = "packed"
        self.run_ahead: dict[Batch, Callable[[], Tensor]] = {}
        """What gives the last states of a batch that has already run, beside other tasks'."""
        self.splits_batches = False
        """Whether a padded batch may train in several passes. Under ZeRO, ranks keep in step."""

    @property
    def kernels(self) -> Kernels:
        """Once `padded`, always so: the other kernels cannot run this encoder, or got it wrong."""
        return self._kernels if self.packs else "padded"

    @kernels.setter
    def kernels(self, kernels: Kernels) -> None:
        self._kernels = "packed" if has_position_bias(self._encoder.config) else kernels
        self.packs = self.packs and kernels != "padded"

    def all_states(self, batch: Batch) -> list[Tensor]:
        """Every token's state, after the embeddings and after each layer."""
        if self.packs:
            return packed_states(self._encoder, batch, varlen=self.kernels in ("varlen", "graphs"))
        return list(self.run_padded(functools.partial(padded_states, self._encoder), batch))

    def last_states(self, batch: Batch, first_only: bool = False) -> Tensor:
        """With `first_only`, a packed encoder returns each sequence's first token alone."""
        encoder = self._encoder
        if batch in self.run_ahead:
            return self.run_ahead.pop(batch)()
        if not self.packs:
            return self.run_padded(lambda part: [padded_last_states(encoder, part)], batch)[0]
        whole_training_pass = encoder.training and torch.is_grad_enabled() and not batch.recompute
        if (
            self.kernels == "graphs"
            and whole_training_pass
            and any(True for _ in trained_weights(encoder))
        ):
            return self._graphed(batch, first_only)
        return packed_states(encoder, batch, first_only, self.kernels in ("varlen", "graphs"))[-1]

    def pooled_states(self, batch: Batch, last_states: Tensor | None = None) -> Tensor:
        """The state of each sequence that a packed model's classifier reads."""
        if last_states is None:
            if classifier_pooling(self._encoder.config) == "first":
                return self.last_states(batch, first_only=True)
            last_states = self.last_states(batch)
        return pool_for_classifier(self._encoder.config, last_states, batch)

    def run_padded(
        self, run: Callable[[Batch], Sequence[Tensor]], batch: Batch
    ) -> Sequence[Tensor]:
        """Scoring sorts its batches already. On a GPU, the host would pay for each pass."""
        encoder = self._encoder
        if self.splits_batches and encoder.training and encoder.device.type == "cpu":
            return in_length_groups(run, batch)
        return run(batch)

    def prefetch(self, batch: Batch) -> None:
        """Send a batch to the device ahead of its pass."""
        if self.packs and self.kernels in ("packed", "varlen"):
            prefetch_inputs(self._encoder, batch, self.kernels == "varlen")

    @functools.cached_property
    def _graphed(self) -> GraphedEncoder:
        """Made at the first pass, when an engine has moved the weights to their final place."""
        return GraphedEncoder(self._encoder)
