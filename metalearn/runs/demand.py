"""What one job asks of its ranks: the memory under a given layout, and a rough time."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

from metalearn.config.settings import Parallel, Runtime
from metalearn.errors import UserError
from metalearn.methods import method_class
from metalearn.methods.supervised import SupervisedSettings
from metalearn.runs.job_tree import EvaluationBatch
from metalearn.runs.manifest import JobSize
from metalearn.runs.memory import Device, MemoryEstimate, evaluation_memory, training_memory
from metalearn.runs.plan import Plan, PlannedModel
from metalearn.runs.workload import Workload

# The seconds that XLM-R base takes for a training pass, and for each token in it: twice what an
# H100 took, and about what two CPU cores take. Other models are scaled by their parameters.
_PASS_SECONDS, _TOKEN_SECONDS = {True: 12e-3, False: 0.3}, {True: 8e-6, False: 4e-3}
_BASE_PARAMETERS, _USUAL_VOCABULARY = 85e6, 30_000
_SCORINGS_ON_DEV, _SCORING_SHARE = 6, 1 / 3


@dataclass(frozen=True)
class Demand:
    """A job's work on one model."""

    name: str
    model: PlannedModel
    training: Workload | None
    """That of the stage, if the job trains it."""
    tuning: list[Workload]
    """Those of the evaluations that fine-tune, each of which takes one whole rank."""
    reads: bool
    """Whether it runs the finished model as it is."""
    scored_tokens: int

    @classmethod
    def of(cls, name: str, model: PlannedModel, evaluations: Collection[str] | None) -> Demand:
        """The job that makes these `evaluations` or, with None, the one that trains the stage."""
        names = model.with_stage if evaluations is None else evaluations
        tuned = [model.evaluations[one].task for one in names if one in model.tuning]
        read = {model.evaluations[one].task for one in names if one not in model.tuning}
        scored = [(task, split) for task in [*tuned, *read] for split in ("dev", "test")]
        if evaluations is None:
            assert model.recipe
            scored += [(task, "dev") for task in model.recipe.chosen_on] * _SCORINGS_ON_DEV
        tokens = {one: model.split_size(*one).tokens for one in set(scored)}
        labelling = _teacher_tokens(model) if evaluations is None else 0
        return cls(
            name,
            model,
            training=model.workload if evaluations is None else None,
            tuning=[_fine_tuning(model, one) for one in names if one in model.tuning],
            reads=evaluations is None or bool(read),
            scored_tokens=sum(map(tokens.__getitem__, scored)) + labelling,
        )

    @classmethod
    def of_job(cls, job: str, plan: Plan, batch: EvaluationBatch | None) -> Demand:
        if batch:
            return cls.of(job, plan.models[batch.model], batch.evaluations)
        return cls.of(job, plan.models[job], None)

    def with_settings(self, changes: dict[str, Any]) -> Demand:
        """This job, with changes to the settings of all that it trains."""

        def changed(workload: Workload) -> Workload:
            return replace(workload, settings=workload.settings.model_copy(update=changes))

        training = self.training and changed(self.training)
        return replace(self, training=training, tuning=list(map(changed, self.tuning)))

    def with_usual_data(self) -> Demand:
        """This job, with short rows and few distinct tokens if its data has not been read."""
        if self.training is None or self.model.stage:
            return self
        tokens = self.training.pass_tokens // 2
        usual = replace(self.training, pass_tokens=tokens, vocabulary=_USUAL_VOCABULARY)
        return replace(self, training=usual)

    def can_run_on(self, runtime: Runtime) -> bool:
        if self.training:
            settings = self.training.settings
            try:
                method_class(settings.method).check_layout(settings, runtime)
            except UserError:
                return False
        return True

    def memory(self, runtime: Runtime, device: Device) -> MemoryEstimate:
        encoder, precision = self.model.encoder, self.model.settings.precision
        estimate = MemoryEstimate({})
        if self.reads:
            estimate |= evaluation_memory(encoder, precision, runtime.parallel, device)
        if self.training and self.model.teacher:
            teacher = self.model.read_encoder(self.model.teacher)
            labelling = evaluation_memory(teacher, precision, runtime.parallel, device)
            estimate |= MemoryEstimate({"teacher": labelling.phases["evaluation"]})
        largest = max(self.tuning, key=lambda one: one.pass_tokens, default=None)
        if workload := self.training or largest:
            parallel = runtime.parallel if self.training else Parallel()
            estimate |= training_memory(
                encoder, workload, precision, parallel, runtime.memory, device
            )
        return estimate

    def rough_seconds(self, passes: float, tokens: float, on_gpu: bool) -> float:
        """A guess at the time that one rank takes to train on `tokens`, in this many passes."""
        scale = self.model.encoder.body / _BASE_PARAMETERS
        return scale * (passes * _PASS_SECONDS[on_gpu] + tokens * _TOKEN_SECONDS[on_gpu])

    def size(self, parallel: Parallel, on_gpu: bool) -> JobSize:
        """What a forecast needs to know of the job, when it has these ranks."""
        model, ranks, work = self.model, parallel.ranks, self.training
        if work:
            groups = ranks // parallel.shards if work.in_groups else 1
            share = math.ceil(work.tasks / groups) / work.tasks  # that of the busiest group
            steps, passes, tokens = work.steps, share * work.passes, work.step_tokens
            share_of_tokens = share * groups / ranks
        else:
            steps, passes, share_of_tokens = (
                sum(one.steps for one in self.tuning),
                1 / ranks,
                1 / ranks,
            )
            tokens = max((one.step_tokens for one in self.tuning), default=1)
        scored = _SCORING_SHARE * self.scored_tokens / ranks
        return JobSize(
            model=str(model.folder or ""),
            method=work.settings.method if work else "supervised",
            ranks=ranks,
            on_gpu=on_gpu,
            steps=steps,
            step_tokens=max(1, tokens),
            pass_seconds=self.rough_seconds(passes, 0, on_gpu),
            token_seconds=self.rough_seconds(0, share_of_tokens, on_gpu),
            scoring_seconds=self.rough_seconds(0, scored, on_gpu),
            is_unread=bool(work and work.settings.steps is None and model.stage is None),
        )


def _teacher_tokens(model: PlannedModel) -> int:
    """What a stage's teacher reads, as the tokens that would take its own model as long."""
    if not (model.recipe and (settings := model.recipe.distillation())):
        return 0
    tokens = sum(model.split_size(task, "unlabelled").tokens for task in model.recipe.trained_on)
    larger = model.read_encoder(model.teacher).body / model.encoder.body if model.teacher else 1
    return round(tokens * settings.asked_per_row * larger)


def _fine_tuning(model: PlannedModel, evaluation: str) -> Workload:
    settings = SupervisedSettings.model_validate(model.tuning[evaluation])
    asked = model.evaluations[evaluation]
    split = model.split_size(asked.task, "train")
    return Workload.of(settings, [split.at_most(asked.shots * split.classes)])
