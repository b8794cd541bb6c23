"""What the methods that draw few-shot episodes have in common."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import numpy as np
from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt

from metalearn.config.settings import StageSettings
from metalearn.data.sampling import Purpose, draw_classes, draw_tasks
from metalearn.engine.method import ClassSizes, Method
from metalearn.errors import UserError
from metalearn.methods.dreca import DrecaSettings, dreca_tasks
from metalearn.tasks.base import TaskKind
lazy from metalearn.engine.learner import Learner
lazy from metalearn.engine.scoring import Scorer
lazy from metalearn.model.network import Weights, with_prototypes

_WAY_WITHOUT_LABELS = 2  # a QA batch is 2 x shot windows, as in the authors' code


def _on_or_off(value: Any) -> Any:
    return {} if value is True else None if value is False else value


class EpisodicSettings(StageSettings):
    shot: PositiveInt = 8
    """Support examples of each class. A QA task gives twice this many windows."""
    way: Annotated[int, Field(ge=2)] | None = None
    """Classes in an episode, drawn once for each task. The default is all."""
    temperature: PositiveFloat = 1.0
    """Tasks are drawn in proportion to size ** (1 / temperature)."""
    dreca: Annotated[DrecaSettings | None, BeforeValidator(_on_or_off)] = None
    """true, or DReCa's settings, to train on its tasks in place of `tasks` themselves."""

    @property
    def examples_needed(self) -> int:
        """Of each class, for one episode."""
        return self.shot


class Episodic[E: EpisodicSettings](Method[E]):
    def __init__(self, settings: E, learner: Learner) -> None:
        corpus, kinds = learner.corpus, learner.kinds
        self.pools = {
            task: corpus.by_class(task, len(kinds[task].labels))
            for task in settings.training_tasks()
        }
        """Each task's examples, by class."""
        self.tasks = list(settings.tasks)
        """Those that episodes are drawn from."""
        if settings.dreca and learner.clusters is not None:
            labels = kinds[self.tasks[0]].labels
            made = dreca_tasks(
                corpus.classes, learner.clusters, len(labels), settings.dreca.clusters
            )
            sizes = {
                name: dict(zip(labels, map(len, pools), strict=True))
                for name, pools in made.items()
            }
            require_examples(sizes, list(made), settings.examples_needed, settings.way)
            self.pools, self.tasks = self.pools | made, list(made)
        super().__init__(settings, learner)

    @classmethod
    def check_kinds(cls, settings: E, kinds: Mapping[str, TaskKind]) -> None:
        if settings.dreca:
            require_labels(kinds, "DReCa")

    @classmethod
    def check_sizes(cls, settings: E, sizes: ClassSizes) -> None:
        require_examples(sizes, settings.tasks, settings.examples_needed, settings.way)

    def draw_tasks(self, step: int, count: int) -> list[str]:
        sizes = {task: sum(map(len, self.pools[task])) for task in self.tasks}
        return draw_tasks(
            self.learner.random(Purpose.TASKS, step), sizes, count, self.settings.temperature
        )

    def draw_pools(self, random: np.random.Generator, task: str) -> tuple[list[np.ndarray], int]:
        """The pools that an episode of the task takes examples from, and how many shares it takes from each."""
        pools = self.pools[task]
        if len(pools) == 1:
            return pools, _WAY_WITHOUT_LABELS
        return [pools[label] for label in draw_classes(random, len(pools), self.settings.way)], 1

    def episodes_per_epoch(self, per_class: int) -> float:
        """The episodes, of `per_class` examples of each class, that draw as many examples as the tasks hold."""
        ways = {task: len(self.pools[task]) for task in self.settings.tasks}
        return sum(
            self.learner.corpus.sizes[task]
            / (per_class * (_WAY_WITHOUT_LABELS if way == 1 else self.settings.way or way))
            for task, way in ways.items()
        )

    def with_prototypes(
        self, weights: Weights, scorer: Scorer, shot: int, scale: float = 1.0
    ) -> Weights:
        """`weights`, predicting by the nearest prototype of up to `shot` training examples of each class and task."""
        random, tasks = self.learner.random(Purpose.PROTOTYPES), self.settings.tasks
        examples = np.concatenate(
            [random.permutation(pool)[:shot] for task in tasks for pool in self.pools[task]]
        )
        prototypes = scorer.of(weights).prototypes(
            self.learner.corpus, examples, len(self.pools[tasks[0]])
        )
        return with_prototypes(weights, scorer.skeleton.output_layer, prototypes, scale)


def require_labels(kinds: Mapping[str, TaskKind], needed_by: str) -> None:
    for task, kind in kinds.items():
        if not kind.labels:
            raise UserError(
                f"{needed_by} needs classes, and {task} is a {kind.name} task, which has none"
            )


def require_examples(
    sizes: ClassSizes, tasks: Sequence[str], per_class: int, way: int | None
) -> None:
    for task in tasks:
        labelled = len(sizes[task]) > 1
        if labelled and way is not None and way > len(sizes[task]):
            raise UserError(f"way is {way}, but {task} has {len(sizes[task])} labels")
        needed = per_class if labelled else _WAY_WITHOUT_LABELS * per_class
        for label, count in sizes[task].items():
            if count < needed:
                raise UserError(
                    f"{task} has {count} training examples of {label}, and an episode needs {needed}"
                )
