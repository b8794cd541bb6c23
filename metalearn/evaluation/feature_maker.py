"""Running a frozen model for the ridge head."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from metalearn.config.settings import Lengths
from metalearn.data.examples import Text
from metalearn.data.store import TokenStore
from metalearn.evaluation.frozen import Encoding, FrozenModel
from metalearn.ridge.features import Features, LabelNames
from metalearn.tasks.base import TaskKind
from metalearn.tasks.tokenising import store_of_texts


@dataclass(frozen=True)
class FeatureMaker:
    """Makes the features of one task's texts and labels."""

    model: FrozenModel
    kind: TaskKind
    lengths: Lengths

    def embed(self, texts: Sequence[Text]) -> Tensor:
        store = store_of_texts(self.model.folder, self.lengths, texts)
        return torch.from_numpy(self.model.pool_layers(store))

    def names(self) -> LabelNames:
        return LabelNames.of(self.kind.labels, self.embed)

    def features(
        self,
        store: TokenStore,
        texts: Sequence[Text],
        are_pairs: bool,
        encoding: Encoding | None = None,
    ) -> Features:
        """`store` holds `texts` as tokens. It reuses an earlier `encoding` of them, with layers."""
        encoding = encoding or self.model.encode(store, self.kind, with_layers=True)
        pooled, own_head = encoding.pooled, None
        if encoding.logits is not None:
            own_head = torch.tensor(encoding.embeddings), torch.tensor(encoding.logits)
        return Features.of(texts, torch.from_numpy(pooled), self.embed, are_pairs, own_head)

    @torch.no_grad()
    def classify(
        self,
        logits_of: Callable[[Features], Tensor],
        are_pairs: bool,
        store: TokenStore,
        texts: Sequence[Text],
    ) -> np.ndarray:
        """The logits that `logits_of` makes of the texts' features, with close calls settled."""

        def of_rows(model: FrozenModel, examples: np.ndarray) -> np.ndarray:
            rows, maker = np.sort(examples), replace(self, model=model)
            part = store.where(np.isin(np.arange(len(store)), rows))
            features = maker.features(part, [texts[n] for n in rows], are_pairs)
            return logits_of(features).numpy()[rows.searchsorted(examples)]

        return self.model.settled(store, of_rows)
