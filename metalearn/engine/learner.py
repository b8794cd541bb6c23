"""What a method works with: the training data, an engine, and this rank's part in each batch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from metalearn.data.corpus import Batch, Corpus
from metalearn.data.sampling import Purpose, assign, generator
from metalearn.engine.base import Engine
from metalearn.model.transfer import to_device
from metalearn.tasks.base import TaskKind

Forward = Callable[[Batch, str], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class ShardOutputs:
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
        self,
        engine: Engine,
        corpus: Corpus,
        kinds: Mapping[str, TaskKind],
        seed: int,
        clusters: np.ndarray | None,
        micro_batches: int,
        most_tokens_kept: float,
    ) -> None:
        self.engine, self.mesh, self.corpus, self.kinds, self.seed = (
            engine,
            engine.mesh,
            corpus,
            kinds,
            seed,
        )
        self.clusters = clusters
        """With DReCa, each example's cluster within its label, or -1 if its task is not clustered."""
        device = self.mesh.world.device
        self._dropout = (
            torch.cuda.default_generators[device.index]
            if device.type == "cuda"
            else torch.default_generator
        )
        self._loss_totals = torch.zeros(2, len(corpus.names), device=device)
        self._pairs = self._tokens = 0
        self._micro_batches, self._most_tokens_kept = micro_batches, most_tokens_kept
        self._expected: dict[bytes, tuple[np.ndarray, Batch]] = {}

    def random(self, purpose: Purpose, *position: int) -> np.random.Generator:
        return generator(self.seed, purpose, *position)

    def on_device(self, array: np.ndarray) -> Tensor:
        return to_device(array, self.mesh.world.device)

    def kind_of(self, example: int) -> TaskKind:
        return self.kinds[self.corpus.names[self.corpus.tasks[example]]]

    def forward(
        self, examples: np.ndarray, *position: int, through: Forward | None = None
    ) -> ShardOutputs:
        """Run this rank's share of `examples`, which are of one kind. `position` decides the batch's dropout."""
        expected = self._expected.pop(examples.tobytes(), None)
        places, batch = expected or self._my_share(examples)
        if places[0] >= 0:
            self._pairs += len(places)
            self._tokens += len(batch.ids)
        kind = self.kind_of(examples[0])
        self._dropout.manual_seed(
            int(self.random(Purpose.DROPOUT, *position, self.mesh.shard).integers(2**62))
        )
        if through:  # a second computation would not have the weights that stood in for the model's
            embeddings, logits = through(replace(batch, recompute=False), kind.head)
        else:
            embeddings, logits = self.engine.forward(batch, kind.head)
        facts = batch.targets, self.corpus.tasks[examples[places]], places
        return ShardOutputs(kind, embeddings, logits, *map(self.on_device, facts))

    def expect(self, examples: np.ndarray) -> None:
        """Make ready for a pass on `examples`, while the device is still busy with the one before."""
        places, batch = self._my_share(examples)
        self._expected = {examples.tobytes(): (places, batch)}
        self.engine.network.expect(batch)

    def _my_share(self, examples: np.ndarray) -> tuple[np.ndarray, Batch]:
        lengths, shards = self.corpus.lengths[examples], self.mesh.shards
        places = np.flatnonzero(assign(lengths, shards) == self.mesh.shard)
        if not len(places):  # ZeRO needs every rank in every pass
            places = np.array([-1])
        recompute = bool(
            lengths.sum() / shards > self._most_tokens_kept
        )  # the same on every rank, for ZeRO 3
        return places, replace(self.corpus.batch(examples[places]), recompute=recompute)

    def mean(self, share: ShardOutputs, losses: Tensor, counted: Tensor, count: int) -> Tensor:
        """This rank's part of the mean loss of the `counted` examples, of which the batch has `count`. It is logged."""
        losses = losses * counted
        self._loss_totals.index_add_(
            1, share.tasks, torch.stack([losses.detach(), counted.float()])
        )
        return losses.sum() / count

    def fit(self, examples: np.ndarray, lr: float, *position: int) -> None:
        """One step on the task kind's own loss."""
        parts = self.micro_batches(examples)
        for number, part in enumerate(parts):
            share = self.forward(part, *position, *[number] * (len(parts) > 1))
            loss = self.mean(share, share.losses(), share.places >= 0, len(examples))
            if part is parts[-1]:
                self.engine.step(loss, lr, share.kind.head)
            else:
                self.engine.accumulate(loss)

    def micro_batches(self, examples: np.ndarray) -> list[np.ndarray]:
        count = min(self._micro_batches, len(examples))
        hands = assign(self.corpus.lengths[examples], count)
        return [examples[hands == hand] for hand in range(count)]

    def my_slots(self, tasks: Sequence[np.ndarray]) -> list[int]:
        """The slots of a queue that this task group takes, given each one's examples: its share of the tokens."""
        tokens = np.array([self.corpus.lengths[examples].sum() for examples in tasks])
        return np.flatnonzero(assign(tokens, self.mesh.groups) == self.mesh.group).tolist()

    def take_totals(self) -> dict[str, float]:
        """The losses and the work of all ranks since the last call."""
        mine = torch.cat(
            [self._loss_totals.flatten().cpu().double(), torch.tensor([self._pairs, self._tokens])]
        )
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
