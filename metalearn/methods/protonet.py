"""Prototypical networks: classify each query by its distance to the mean of each class's support examples.

loss = dce_weight * DCE + ce_weight * CE        (Eq. 11)
"""

import math
from typing import Annotated, Literal, Self

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from metalearn.config.settings import StageSettings, TaskNames
from metalearn.data.sampling import Purpose, draw_classes, draw_tasks
from metalearn.engine.base import Flat
from metalearn.engine.learner import Learner
from metalearn.engine.method import ClassSizes, Method, require_examples
from metalearn.engine.scoring import Scorer
from metalearn.model.network import Weights


class ProtoNetSettings(StageSettings):
    shot: PositiveInt = 8
    """Support examples of each class, from each task in the episode."""
    queries: PositiveInt = 4
    """Query examples of each class, from each task in the episode."""
    way: Annotated[int, Field(ge=2)] | None = None
    """Classes in an episode. The default is all."""
    query_tasks: TaskNames = []
    """Tasks that give queries and no support. The target here is the paper's second scenario."""
    episodes: Literal["pooled", "single"] = "pooled"
    """pooled takes every task into each episode, with common prototypes; single takes one task."""
    temperature: PositiveFloat = 1.0
    """For single episodes, tasks are drawn in proportion to size ** (1 / temperature)."""
    dce_weight: NonNegativeFloat = 1.0
    """The weight of the cross entropy over distances to the prototypes."""
    ce_weight: NonNegativeFloat = 1.0
    """The weight of the linear head's cross entropy on the queries."""
    predict: Literal["head", "prototypes"] = "head"
    """Predict with the linear head, or by the nearest prototype of the training examples."""
    prototype_shot: PositiveInt = 64
    """The most examples of each class and task that those prototypes are made from."""

    @model_validator(mode="after")
    def _trains_what_predicts(self) -> Self:
        if self.ce_weight == 0 and (self.predict == "head" or self.dce_weight == 0):
            raise ValueError("ce_weight 0 leaves the head untrained: it needs predict=prototypes and a dce_weight")
        return self

    def training_tasks(self) -> list[str]:
        return sorted({*self.tasks, *self.query_tasks})


class ProtoNet(Method[ProtoNetSettings]):
    Settings = ProtoNetSettings

    def __init__(self, settings: ProtoNetSettings, learner: Learner) -> None:
        super().__init__(settings, learner)
        self._classes = len(learner.kind.labels)
        self._pools = {task: learner.corpus.by_class(task, self._classes) for task in settings.training_tasks()}
        self._moments = self.engine.new_moments()

    @classmethod
    def check(cls, settings: ProtoNetSettings, sizes: ClassSizes) -> None:
        require_examples(sizes, settings.tasks, settings.shot + settings.queries, settings.way)
        require_examples(sizes, settings.query_tasks, settings.queries, settings.way)

    def steps_per_epoch(self) -> int:
        settings = self.settings
        per_task = (settings.way or len(self.learner.kind.labels)) * (settings.shot + settings.queries)
        tasks = len(settings.tasks) if settings.episodes == "pooled" else 1
        return math.ceil(sum(self._support_sizes().values()) / (tasks * per_task))

    def shared_state(self) -> dict[str, Flat]:
        return self._moments.named("adam")

    def step(self, step: int) -> None:
        settings, learner = self.settings, self.learner
        classes, support, queries = self.episode(step)
        share = learner.forward(np.concatenate([support, queries]), step)
        is_query = share.places >= len(support)
        in_class = share.labels[:, None] == torch.from_numpy(classes).to(share.labels.device, non_blocking=True)
        supports_class = in_class & ((share.places >= 0) & ~is_query)[:, None]

        class_sums = learner.mesh.sum_over_shards(supports_class.float().T @ share.embeddings)
        prototypes = class_sums / (len(support) / len(classes))  # Eq. 4
        distances = (share.embeddings[:, None] - prototypes).square().sum(-1)
        dce = -((-distances).log_softmax(-1) * in_class).sum(-1)  # Eq. 5 and 6
        ce = learner.kind.losses(share.logits, share.labels)

        self.engine.use_moments(self._moments, steps_taken=step)
        losses = settings.dce_weight * dce + settings.ce_weight * ce
        learner.descend(share, losses, is_query, len(queries), self.lr(step))

    def episode(self, step: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The episode's classes, its support examples and its queries, which never overlap."""
        settings, tasks = self.settings, self.settings.tasks
        if settings.episodes == "single":
            tasks = draw_tasks(self.learner.random(Purpose.TASKS, step), self._support_sizes(), 1, settings.temperature)
        random = self.learner.random(Purpose.EXAMPLES, step)
        classes = draw_classes(random, self._classes, settings.way)
        support, queries = [], []
        for task, shot in (dict.fromkeys(settings.query_tasks, 0) | dict.fromkeys(tasks, settings.shot)).items():
            for label in classes:
                drawn = random.choice(self._pools[task][label], shot + settings.queries, replace=False)
                support.append(drawn[:shot])
                queries.append(drawn[shot:])
        return classes, np.concatenate(support), np.concatenate(queries)

    def model(self, scorer: Scorer) -> Weights:
        weights = super().model(scorer)
        if self.settings.predict == "head":
            return weights
        # The nearest prototype is a linear rule, 2 mu . x - |mu|^2, so it can replace the output layer.
        prototypes = torch.from_numpy(self._prototypes(scorer, weights))
        matrix, bias = 2 * prototypes, -prototypes.square().sum(-1)
        layer = scorer.skeleton.output_layer
        # What all classes share decides nothing, and would cost bf16 its precision.
        return weights | {f"{layer}.weight": matrix - matrix.mean(0), f"{layer}.bias": bias - bias.mean()}

    def _prototypes(self, scorer: Scorer, weights: Weights) -> np.ndarray:
        random, corpus = self.learner.random(Purpose.PROTOTYPES), self.learner.corpus
        pools = [pool for task in self.settings.tasks for pool in self._pools[task]]
        examples = np.concatenate([random.permutation(pool)[: self.settings.prototype_shot] for pool in pools])
        embeddings = scorer.embeddings(weights, corpus, examples)
        return np.stack([embeddings[corpus.labels[examples] == label].mean(0) for label in range(self._classes)])

    def _support_sizes(self) -> dict[str, int]:
        return {task: self.learner.corpus.sizes[task] for task in self.settings.tasks}
