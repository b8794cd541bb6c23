"""What the methods that draw few-shot episodes have in common."""

from collections.abc import Sequence
from typing import Annotated, ClassVar

import numpy as np
from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveFloat, PositiveInt
lazy import torch

from metalearn.config.base import on_or_off
from metalearn.config.settings import Runtime, StageSettings
from metalearn.data.sampling import Purpose, draw_classes, draw_tasks
from metalearn.engine.method import ClassSizes, Method
from metalearn.engine.task_source import Pools, TaskSource
from metalearn.errors import UserError
from metalearn.methods.dreca import Dreca, DrecaSettings
from metalearn.tasks.base import TaskKind
lazy from metalearn.engine.learner import Learner
lazy from metalearn.engine.scoring import Scorer, class_means
lazy from metalearn.model.heads import with_prototypes
lazy from metalearn.model.network import Weights

_WAY_WITHOUT_LABELS = 2  # a QA batch is 2 x shot windows, as in the authors' code


class EpisodicSettings(StageSettings):
    """What every episodic method takes."""

    shot: PositiveInt = 8
    """Support examples of each class. A QA task gives twice this many windows."""
    way: Annotated[int, Field(ge=2)] | None = None
    """Classes in an episode, drawn once for each task. The default is all."""
    temperature: PositiveFloat = 1.0
    """Tasks are drawn in proportion to size ** (1 / temperature)."""
    dreca: Annotated[DrecaSettings | None, BeforeValidator(on_or_off)] = None
    """true, or DReCa's settings, to train on its tasks in place of `tasks` themselves."""

    @property
    def examples_needed(self) -> int:
        """The examples of each class that one episode takes."""
        return self.shot


class QuerySettings(EpisodicSettings):
    """What the methods take whose episodes have a support set, and a loss on further queries."""

    shot: PositiveInt = 4
    """Support examples of each class, from each task in the episode."""
    queries: PositiveInt = 8
    """Query examples of each class, from each task in the episode."""
    clip: NonNegativeFloat = 1.0
    """The largest gradient norm. 0 turns clipping off."""

    @property
    def examples_needed(self) -> int:
        return self.shot + self.queries


class PrototypeSettings(QuerySettings):
    """What the methods that classify by the distance to prototypes take."""

    NEUTRAL: ClassVar = EpisodicSettings.NEUTRAL | {"distance_scale": 1}

    distance_scale: PositiveFloat | None = None
    """What squared distances are multiplied by before the softmax. The default is 1 / the square
    root of the encoder's width, and the paper's is 1."""
    prototype_shot: PositiveInt = 64
    """The most examples of each class and task that the final model's prototypes are made from."""

    def defaults_for_width(self, width: int) -> dict[str, float]:
        return super().defaults_for_width(width) | {"distance_scale": width**-0.5}

    @property
    def scale(self) -> float:
        assert self.distance_scale is not None, "the settings have been through for_width"
        return self.distance_scale


class Episodic[E: EpisodicSettings](Method[E]):
    """A method that draws tasks, and then a few examples of each of their classes."""

    def __init__(self, settings: E, learner: Learner) -> None:
        corpus, kinds = learner.corpus, learner.kinds
        self.pools = {
            task: corpus.by_class(task, len(kinds[task].labels))
            for task in settings.training_tasks()
        }
        """Each task's examples, by class."""
        self.tasks = list(learner.made_tasks or settings.tasks)
        """The tasks that episodes are drawn from."""
        if made := learner.made_tasks:
            labels = kinds[settings.tasks[0]].labels
            sizes = {name: dict(zip(labels, map(len, made[name]), strict=True)) for name in made}
            require_examples(sizes, self.tasks, settings.examples_needed, settings.way)
            self.pools |= made
        super().__init__(settings, learner)

    @classmethod
    def task_source(cls, settings: E) -> TaskSource | None:
        return Dreca(settings.dreca) if settings.dreca else None

    @classmethod
    def check_sizes(cls, settings: E, sizes: ClassSizes) -> None:
        # With no steps, no episode is drawn, and prototypes need one example of each class.
        per_class = 1 if settings.steps == 0 else settings.examples_needed
        require_examples(sizes, settings.tasks, per_class, settings.way)

    def kind_of(self, task: str) -> TaskKind:
        return self.learner.kind_of(next(pool[0] for pool in self.pools[task] if len(pool)))

    def draw_tasks(self, step: int, count: int) -> list[str]:
        sizes = {task: sum(map(len, self.pools[task])) for task in self.tasks}
        random = self.learner.random(Purpose.TASKS, step)
        return draw_tasks(random, sizes, count, self.settings.temperature)

    def draw_pools(self, random: np.random.Generator, task: str) -> tuple[Pools, int]:
        """The pools that an episode takes examples from, and how many times `shot` from each."""
        pools = self.pools[task]
        if len(pools) == 1:
            return pools, _WAY_WITHOUT_LABELS
        return [pools[label] for label in draw_classes(random, len(pools), self.settings.way)], 1

    def episodes_per_epoch(self, per_class: int) -> float:
        """How many episodes of `per_class` examples draw as many examples as the tasks hold."""
        total = 0.0
        for task in self.settings.tasks:
            classes = len(self.pools[task])
            way = _WAY_WITHOUT_LABELS if classes == 1 else self.settings.way or classes
            total += self.learner.corpus.sizes[task] / (per_class * way)
        return total

    def with_prototypes(
        self, weights: Weights, scorer: Scorer, settings: PrototypeSettings
    ) -> Weights:
        """`weights`, with each head set to predict by the nearest prototype.

        A prototype is the mean of up to `prototype_shot` examples from each task, in fp32.
        """
        random, corpus = self.learner.random(Purpose.PROTOTYPES), self.learner.corpus
        model = scorer.of(weights)
        for tasks in self.by_head(self.settings.tasks).values():
            pools = [pool for task in tasks for pool in self.pools[task]]
            drawn = [random.permutation(pool)[: settings.prototype_shot] for pool in pools]
            examples = np.concatenate(drawn)
            embeddings = model.run(lambda net, batch: net(batch)[0], corpus, examples, exact=True)
            kind = self.kind_of(tasks[0])
            means = class_means(embeddings, corpus.classes[examples], len(kind.labels))
            layer = self.learner.output_layer(kind)
            weights = with_prototypes(weights, layer, torch.from_numpy(means), settings.scale)
        return weights

    def by_head(self, tasks: Sequence[str]) -> dict[str, list[str]]:
        """The tasks, grouped by the head that they share."""
        groups: dict[str, list[str]] = {}
        for task in tasks:
            groups.setdefault(self.kind_of(task).head_name, []).append(task)
        return groups


def require_examples(
    sizes: ClassSizes, tasks: Sequence[str], per_class: int, way: int | None
) -> None:
    """Raise a UserError unless each task can fill an episode."""
    for task in tasks:
        labelled = len(sizes[task]) > 1
        if labelled and way is not None and way > len(sizes[task]):
            raise UserError(f"way is {way}, but {task} has {len(sizes[task])} labels")
        needed = per_class if labelled else _WAY_WITHOUT_LABELS * per_class
        for label, count in sizes[task].items():
            if count < needed:
                raise UserError(
                    f"{task} has {count} training examples of {label}, "
                    f"and an episode needs {needed}"
                )


def require_whole_weights(settings: StageSettings, runtime: Runtime) -> None:
    """For the methods that take gradients through `leaf_weights`."""
    if runtime.parallel.shards > 1:
        raise UserError(
            f"{settings.method} adapts whole weights on each rank, which ZeRO cannot shard. "
            "Set parallel.shards=1"
        )
