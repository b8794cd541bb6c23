"""What a method works with: the training data, an engine, and this rank's part in each batch."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from metalearn.data.corpus import Corpus
from metalearn.data.sampling import Purpose, deal, generator
from metalearn.engine.base import Engine
from metalearn.tasks.base import TaskKind


@dataclass(frozen=True)
class Share:
    """The model's outputs for this rank's share of a batch."""

    embeddings: Tensor
    logits: Tensor
    labels: Tensor
    tasks: Tensor
    places: Tensor
    """Each example's place in the whole batch, or -1 for a stand-in that must not count."""


class Learner:
    def __init__(self, engine: Engine, corpus: Corpus, kind: TaskKind, seed: int) -> None:
        self.engine, self.mesh, self.corpus, self.kind, self.seed = engine, engine.mesh, corpus, kind, seed
        self._loss_totals = torch.zeros(2, len(corpus.names), device=self.mesh.world.device)
        self._pairs = self._tokens = 0

    def random(self, purpose: Purpose, *position: int) -> np.random.Generator:
        return generator(self.seed, purpose, *position)

    def forward(self, examples: np.ndarray, *position: int) -> Share:
        """Run this rank's share of `examples`. `position` names the batch, and so decides its dropout."""
        places = np.flatnonzero(deal(self.corpus.lengths[examples], self.mesh.shards) == self.mesh.shard)
        self._pairs += len(places)
        self._tokens += int(self.corpus.lengths[examples[places]].sum())
        if not len(places):  # ZeRO needs every rank in every pass
            places = np.array([-1])
        batch = self.corpus.batch(examples[places])
        torch.manual_seed(self.random(Purpose.DROPOUT, *position, self.mesh.shard).integers(2**62))
        embeddings, logits = self.engine.forward(batch)
        facts = torch.from_numpy(np.stack([batch.labels, batch.tasks, places]))
        return Share(embeddings, logits, *facts.to(logits.device, non_blocking=True))

    def descend(self, share: Share, losses: Tensor, counted: Tensor, count: int, lr: float) -> None:
        """Step on the mean loss of the `counted` examples, of which the whole batch has `count`."""
        losses = losses * counted
        self._loss_totals.index_add_(1, share.tasks, torch.stack([losses.detach(), counted.float()]))
        self.engine.step(losses.sum() / count, lr)

    def fit(self, examples: np.ndarray, lr: float, *position: int) -> None:
        """One step on the task kind's own loss."""
        share = self.forward(examples, *position)
        self.descend(share, self.kind.losses(share.logits, share.labels), share.places >= 0, len(examples), lr)

    def take_totals(self) -> dict[str, float]:
        """The losses and the work of all ranks since the last call."""
        mine = torch.cat([self._loss_totals.flatten().cpu().double(), torch.tensor([self._pairs, self._tokens])])
        self._loss_totals.zero_()
        self._pairs = self._tokens = 0
        *totals, pairs, tokens = self.mesh.world.sum(mine).tolist()
        losses, counts = np.reshape(totals, (2, -1)).tolist()
        by_task = zip(self.corpus.names, losses, counts, strict=True)
        return {
            "loss": sum(losses) / sum(counts),
            **{f"loss/{name}": loss / count for name, loss, count in by_task if count},
            "pairs": int(pairs),
            "tokens": int(tokens),
        }
