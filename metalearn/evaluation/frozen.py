"""Inference with a fixed model: its predictions, and its embeddings of texts."""

import copy
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from metalearn.config.settings import Kernels
from metalearn.data.corpus import Batch, Corpus
from metalearn.data.store import TokenStore
from metalearn.engine.scoring import ScoredModel, Scorer
from metalearn.engine.sharded import ShardedWeights
from metalearn.engine.world import World, resolve_precision
from metalearn.errors import UserError
from metalearn.model.copies import without_weights
from metalearn.model.description import HEAD_MODULES, RIDGE_HEAD, Head
from metalearn.model.kernels.choice import choose_kernels
from metalearn.model.loading import load_model
from metalearn.model.network import Network, Weights
from metalearn.model.pooling import POOLED_VIEWS, pool_layers
from metalearn.model.pretrained import read_description
from metalearn.model.starting import StartingWeights
from metalearn.model.tuner import Tuner
from metalearn.tasks.base import TaskKind


@dataclass(frozen=True)
class Encoding:
    """What one pass of a model gives for texts that have labels."""

    embeddings: np.ndarray
    logits: np.ndarray | None
    """None if the model has no head for those labels."""
    pooled: np.ndarray | None = None
    """What `pool_layers` gives, where the same pass made it."""


class FrozenModel:
    """Runs a model's folder over token stores, on all the ranks of `world`."""

    def __init__(
        self,
        folder: Path,
        world: World,
        precision: str,
        kernels: Kernels = "auto",
        new_head: Head | None = None,
        sharded: bool = False,
    ) -> None:
        """A `new_head` is added with random weights, which are the same every time.

        If it is `sharded`, each rank holds only its part of the weights.
        """
        self.folder, self.description = folder, read_description(folder)
        if new_head:
            added = {"heads": [*self.description.heads, new_head]}
            self.description = self.description.model_copy(update=added)
        heads = self.description.heads
        network = Network(load_model(folder, heads), heads)
        dtype = resolve_precision(precision, world)
        network.backbone.kernels = choose_kernels(
            kernels, network.hf_model.config, world.device, dtype, world.any
        )
        self.tuner: Tuner | None = getattr(network.hf_model, HEAD_MODULES[RIDGE_HEAD.type], None)
        """The ridge head's tuner, if the model was trained with one."""
        self._width = network.hf_model.config.hidden_size
        weights: Weights = network.weights()
        if sharded:
            start = StartingWeights(network.hf_model, folder)
            network, weights = (
                without_weights(network),
                ShardedWeights(world, start.shapes, start.part),
            )
        self._model = Scorer(network, world, dtype, precision == "auto").of(weights)

    @property
    def rows_run(self) -> Counter[torch.dtype]:
        """How many sequences have run in each precision."""
        return self._model.rows_run

    def encode(
        self,
        store: TokenStore,
        kind: TaskKind,
        examples: np.ndarray | None = None,
        exact: bool = False,
        with_layers: bool = False,
    ) -> Encoding:
        """Embed the store's sequences, or those numbered in `examples`. `exact` runs in fp32.

        The embedding is the classifier's hidden layer, if that was trained on these labels. It
        keeps little else, so for other labels it is the mean of the last layer's tokens, scaled to
        length 1. `with_layers` makes sure that the encoding has `pooled`.
        """
        corpus, head = Corpus({"input": store}), kind.choose_head(self.description.heads)
        if head:
            function = _layers_hidden_and_logits if with_layers else _hidden_and_logits
            rows = self._model.run(partial(function, head), corpus, examples, exact)
            ends = [POOLED_VIEWS * self._width if with_layers else 0, -len(head.labels)]
            layers, embeddings, logits = np.split(rows, ends, axis=1)
            by_view = layers.reshape(len(rows), POOLED_VIEWS, -1) if with_layers else None
            return Encoding(embeddings, kind.outputs_of_head(logits, head), by_view)
        pooled = self.pool_layers(store, examples, exact)
        return Encoding(normalize(torch.from_numpy(pooled[:, 0])).numpy(), None, pooled)

    def pool_layers(
        self, store: TokenStore, examples: np.ndarray | None = None, exact: bool = False
    ) -> np.ndarray:
        """The views that the ridge head takes, as [sequence, view, width]."""
        rows = self._model.run(_pooled_layers, Corpus({"input": store}), examples, exact)
        return rows.reshape(len(rows), POOLED_VIEWS, -1)

    def outputs(
        self, store: TokenStore, kind: TaskKind, encoding: Encoding | None = None
    ) -> np.ndarray:
        """What `kind.decode` takes, from the model's own head. It reuses an earlier `encoding`."""
        if not kind.choose_head(self.description.heads):
            raise UserError(f"{self.folder} has no head for this {kind.name} task")
        if kind.head != "classifier":
            return self._model.outputs(Corpus({"input": store}), kind)
        return self.classify(store, kind, lambda encoded: np.array(encoded.logits), encoding)

    def classify(
        self,
        store: TokenStore,
        kind: TaskKind,
        logits_of: Callable[[Encoding], np.ndarray],
        encoding: Encoding | None = None,
    ) -> np.ndarray:
        """The logits that `logits_of` makes of the store's encoding, with close calls settled."""
        rough = logits_of(encoding) if encoding else None
        return self.settled(
            store, lambda model, rows: logits_of(model.encode(store, kind, rows)), rough
        )

    def settled(
        self,
        store: TokenStore,
        logits_of: Callable[[Self, np.ndarray], np.ndarray],
        rough: np.ndarray | None = None,
    ) -> np.ndarray:
        """`ScoredModel.classify`, for a `logits_of` that takes a frozen model."""

        def of_scored(scored: ScoredModel, rows: np.ndarray) -> np.ndarray:
            model = copy.copy(self)
            model._model = scored
            return logits_of(model, rows)

        return self._model.classify(Corpus({"input": store}), of_scored, rough)


def _hidden_and_logits(head: Head, network: Network, batch: Batch) -> Tensor:
    return torch.cat(network(batch, head.name), dim=1)


def _layers_hidden_and_logits(head: Head, network: Network, batch: Batch) -> Tensor:
    states = network.backbone.all_states(batch)
    pooled = pool_layers(states, batch.lengths).flatten(1)
    return torch.cat([pooled, *network.classify(batch, head.name, states[-1])], dim=1)


def _pooled_layers(network: Network, batch: Batch) -> Tensor:
    return network(batch, RIDGE_HEAD.name)[0]
