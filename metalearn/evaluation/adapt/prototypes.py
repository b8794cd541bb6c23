"""Classify by the nearest class mean of the support rows, with no training."""

from collections.abc import Iterator, Mapping

import numpy as np

from metalearn.errors import UserError
from metalearn.evaluation.adapt.base import Adaptation, Outcome
from metalearn.tasks.base import TaskKind
lazy from metalearn.engine.scoring import class_means
lazy from metalearn.evaluation.request import TaskRequest
lazy from metalearn.evaluation.subject import Subject


class Prototypes(Adaptation):
    """Predicts the nearest class mean. Each text is encoded once, for all draws and shots."""

    def check_kind(self, task: str, kind: TaskKind) -> None:
        if kind.head != "classifier":
            raise UserError(
                f"prototypes need classes, and {task} is a {kind.name} task, which has none"
            )

    def run(
        self, subject: Subject, request: TaskRequest, supports: Mapping[str, list[int]]
    ) -> Iterator[Outcome]:
        data, kind, precision = request.data, request.data.kind, request.precision
        train = data.store("train")
        drawn = train.where(np.isin(train.rows, np.concatenate(list(supports.values()))))
        embeddings = subject.frozen(precision).encode(drawn, kind).embeddings
        scored = {
            split: (data.store(split), subject.encoding(data, split, precision).embeddings)
            for split in request.scored_splits
        }
        world = subject.world
        for name, rows in list(supports.items())[world.rank :: world.size]:
            support = np.isin(drawn.rows, rows)
            prototypes = class_means(embeddings[support], drawn.classes[support], len(kind.labels))
            predictions = {
                split: kind.decode(nearness(queries, prototypes), store)
                for split, (store, queries) in scored.items()
            }
            yield Outcome(name, predictions)


def nearness(embeddings: np.ndarray, prototypes: np.ndarray) -> np.ndarray:
    """Logits: the negative squared distances, up to a constant in each row."""
    centre = prototypes.mean(0)  # centring changes no prediction, and keeps precision
    prototypes = prototypes - centre
    return 2 * (embeddings - centre) @ prototypes.T - np.square(prototypes).sum(1)
