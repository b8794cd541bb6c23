"""What a method works with: the training data, an engine, and this rank's part in each batch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from metalearn.data.corpus import Batch, Corpus
from metalearn.data.sampling import Purpose, deal, generator
from metalearn.engine.base import Engine
from metalearn.tasks.base import TaskKind

Forward = Callable[[Batch, str], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Share:
    """The model's outputs for this rank's share of a batch."""

    kind: TaskKind
    embeddings: Tensor
    logits: Tensor
    targets: Tensor
    tasks: Tensor
    places: Tensor
    """Each example's place in the whole batch, or -1 for a stand-in that must not count."""

    def losses(self) -> Tensor:
        return self.kind.losses(self.logits, self.targets)


class Learner:
    def __init__(
        self, engine: Engine, corpus: Corpus, kinds: Mapping[str, TaskKind], seed: int, clusters: np.ndarray | None
    ) -> None:
        self.engine, self.mesh, self.corpus, self.kinds, self.seed = engine, engine.mesh, corpus, kinds, seed
        self.clusters = clusters
        """With DReCa, each example's cluster within its label, or -1 if its task is not clustered."""
        self._loss_totals = torch.zeros(2, len(corpus.names), device=self.mesh.world.device)
        self._pairs = self._tokens = 0

    def random(self, purpose: Purpose, *position: int) -> np.random.Generator:
        return generator(self.seed, purpose, *position)

    def kind_of(self, example: int) -> TaskKind:
        return self.kinds[self.corpus.names[self.corpus.tasks[example]]]

    def forward(self, examples: np.ndarray, *position: int, through: Forward | None = None) -> Share:
        """Run this rank's share of `examples`, which are of one kind. `position` decides the batch's dropout."""
        places = np.flatnonzero(deal(self.corpus.lengths[examples], self.mesh.shards) == self.mesh.shard)
        self._pairs += len(places)
        self._tokens += int(self.corpus.lengths[examples[places]].sum())
        if not len(places):  # ZeRO needs every rank in every pass
            places = np.array([-1])
        kind, batch = self.kind_of(examples[0]), self.corpus.batch(examples[places])
        torch.manual_seed(self.random(Purpose.DROPOUT, *position, self.mesh.shard).integers(2**62))
        embeddings, logits = (through or self.engine.forward)(batch, kind.head)
        facts = batch.targets, self.corpus.tasks[examples[places]], places
        return Share(
            kind, embeddings, logits, *(torch.from_numpy(a).to(logits.device, non_blocking=True) for a in facts)
        )

    def mean(self, share: Share, losses: Tensor, counted: Tensor, count: int) -> Tensor:
        """This rank's part of the mean loss of the `counted` examples, of which the batch has `count`. It is logged."""
        losses = losses * counted
        self._loss_totals.index_add_(1, share.tasks, torch.stack([losses.detach(), counted.float()]))
        return losses.sum() / count

    def fit(self, examples: np.ndarray, lr: float, *position: int) -> None:
        """One step on the task kind's own loss."""
        share = self.forward(examples, *position)
        self.engine.step(self.mean(share, share.losses(), share.places >= 0, len(examples)), lr, share.kind.head)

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
