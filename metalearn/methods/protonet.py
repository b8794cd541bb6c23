"""Prototypical networks: classify a query by its distance to each class's mean support example.

loss = dce_weight * DCE + ce_weight * CE        (Eq. 11)
"""

import math
from collections.abc import Mapping
from typing import ClassVar, Literal, Self

import numpy as np
from pydantic import NonNegativeFloat, model_validator
lazy from torch import Tensor

from metalearn.config.settings import TaskNames
from metalearn.data.sampling import Purpose, draw_classes
from metalearn.engine.method import ClassSizes
from metalearn.errors import UserError
from metalearn.methods import varied
from metalearn.methods.episodic import Episodic, PrototypeSettings, require_examples
from metalearn.tasks.base import TaskKind, require_labels
lazy from metalearn.engine.learner import Learner, ShardOutputs
lazy from metalearn.engine.optimizer import State
lazy from metalearn.engine.scoring import Scorer
lazy from metalearn.model.network import Weights


class ProtoNetSettings(PrototypeSettings):
    """What `method: protonet` takes."""

    NEUTRAL: ClassVar = PrototypeSettings.NEUTRAL | {"embedding": "hidden"}

    query_tasks: TaskNames = []
    """Tasks that give queries and no support. The target here is the paper's second scenario."""
    episodes: Literal["pooled", "single", "varied"] = "pooled"
    """pooled takes all tasks with the same labels into an episode; single takes one task; varied
    draws the episodes of `method: ridge`, where `way` and `shot` are the most."""
    embedding: Literal["hidden", "mean"] = "hidden"
    """The classifier's hidden layer, or the mean token at length 1, which is what serves new
    labels. With mean, the default `distance_scale` is 10."""
    dce_weight: NonNegativeFloat = 1.0
    """The weight of the cross entropy over distances to the prototypes."""
    ce_weight: NonNegativeFloat = 1.0
    """The weight of the linear head's cross entropy on the queries."""
    predict: Literal["head", "prototypes"] = "head"
    """Predict with the linear head, or by the nearest prototype of the training examples."""

    @model_validator(mode="after")
    def _trains_what_predicts(self) -> Self:
        if self.ce_weight == 0 and (self.predict == "head" or self.dce_weight == 0):
            raise ValueError(
                "ce_weight 0 leaves the head untrained: "
                "it needs predict=prototypes and a dce_weight"
            )
        if self.embedding == "mean" and self.predict == "prototypes":
            raise ValueError("an exported head cannot hold prototypes of the mean token")
        if self.episodes == "varied" and self.query_tasks:
            raise ValueError("varied episodes take one task, and so no query_tasks")
        return self

    def defaults_for_width(self, width: int) -> dict[str, float]:
        for_mean = {"distance_scale": 10.0} if self.embedding == "mean" else {}
        return super().defaults_for_width(width) | for_mean

    def training_tasks(self) -> list[str]:
        return sorted({*self.tasks, *self.query_tasks})


class ProtoNet(Episodic[ProtoNetSettings]):
    """All ranks share each episode, and add up their parts of its prototypes."""

    Settings = ProtoNetSettings
    learns_prototypes = True

    def __init__(self, settings: ProtoNetSettings, learner: Learner) -> None:
        # Made tasks overlap, so pooling them would only give the original tasks back.
        self._pooled = settings.episodes == "pooled" and not learner.made_tasks
        super().__init__(settings, learner)
        self._moments = learner.new_moments()
        learner.engine.network.embeds_by_mean = settings.embedding == "mean"

    @classmethod
    def check_kinds(cls, settings: ProtoNetSettings, kinds: Mapping[str, TaskKind]) -> None:
        require_labels(kinds, "ProtoNet")
        supported = {kinds[task].head_name for task in settings.tasks}
        for task in settings.query_tasks:
            if kinds[task].head_name not in supported:
                raise UserError(
                    f"{task} is in query_tasks, and no task with its labels gives support"
                )

    @classmethod
    def check_sizes(cls, settings: ProtoNetSettings, sizes: ClassSizes) -> None:
        if settings.episodes == "varied":
            varied.require_examples(sizes, settings.tasks)
            return
        super().check_sizes(settings, sizes)
        if settings.steps != 0:
            require_examples(sizes, settings.query_tasks, settings.queries, settings.way)

    def steps_per_epoch(self) -> int:
        if self.settings.episodes == "varied":
            return math.ceil(len(self.learner.corpus) / varied.USUAL_SIZE)
        tasks_in_episode = len(self.tasks) / len(self.by_head(self.tasks)) if self._pooled else 1
        return math.ceil(self.episodes_per_epoch(self.settings.examples_needed) / tasks_in_episode)

    def shared_state(self) -> State:
        return self._moments.named("adam")

    def step(self, step: int) -> None:
        classes, support, queries = self.episode(step)
        class_sizes = np.bincount(self.learner.corpus.classes[support])[classes]
        arrays = classes, class_sizes, np.array(len(queries))
        examples = np.concatenate([support, queries])
        self.learner.fit_loss(self.loss, arrays, examples, self.lr(step), step)

    def loss(
        self, outputs: ShardOutputs, classes: Tensor, class_sizes: Tensor, query_count: Tensor
    ) -> Tensor:
        """The support examples come first in the batch, and `class_sizes` counts them."""
        settings, learner = self.settings, self.learner
        is_query = outputs.places >= class_sizes.sum()
        in_class = outputs.targets[:, None] == classes
        supports_class = in_class & ((outputs.places >= 0) & ~is_query)[:, None]

        class_sums = learner.sum_over_shards(supports_class.float().T @ outputs.embeddings)
        prototypes = class_sums / class_sizes[:, None]  # Eq. 4
        offsets = outputs.embeddings[:, None] - prototypes
        distances = settings.scale * offsets.square().sum(-1)
        dce = -((-distances).log_softmax(-1) * in_class).sum(-1)  # Eq. 5 and 6

        losses = settings.dce_weight * dce + settings.ce_weight * outputs.losses()
        return learner.mean(outputs, losses, is_query, query_count)

    def look_ahead(self, step: int) -> None:
        self.learner.expect(np.concatenate(self.episode(step)[1:]))

    def episode(self, step: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The episode's classes, its support examples and its queries, which never overlap."""
        settings, tasks = self.settings, self.draw_tasks(step, 1)
        random = self.learner.random(Purpose.EXAMPLES, step)
        if settings.episodes == "varied":
            return varied.draw_episode(random, self.pools[tasks[0]], settings)
        head = self.kind_of(tasks[0]).head_name
        if self._pooled:
            tasks = self.by_head(self.tasks)[head]
        query_tasks = self.by_head(settings.query_tasks).get(head, [])
        shots = dict.fromkeys(query_tasks, 0) | dict.fromkeys(tasks, settings.shot)
        classes = draw_classes(random, len(self.pools[tasks[0]]), settings.way)
        support, queries = [], []
        for task, shot in shots.items():
            for label in classes:
                drawn = random.choice(
                    self.pools[task][label], shot + settings.queries, replace=False
                )
                support.append(drawn[:shot])
                queries.append(drawn[shot:])
        return classes, np.concatenate(support), np.concatenate(queries)

    def model(self, scorer: Scorer) -> Weights:
        weights, settings = super().model(scorer), self.settings
        if settings.predict == "head":
            return weights
        return self.with_prototypes(weights, scorer, settings)
