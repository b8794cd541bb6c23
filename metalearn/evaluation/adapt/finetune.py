"""Train a copy of the model on the support rows, as a small stage that is not stored."""

import itertools
import logging
import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, cast

from metalearn.config.documents import validate
from metalearn.config.overrides import merge
from metalearn.config.settings import Evaluate, ModelSettings, Parallel
from metalearn.errors import NotANumber, UserError
from metalearn.evaluation.adapt.base import Adaptation, Outcome
from metalearn.methods.supervised import Supervised, SupervisedSettings
from metalearn.training.recipe import Recipe
from metalearn.training.stage import Stage
lazy from metalearn.engine.side_by_side import SideBySide, worth_sharing
lazy from metalearn.engine.world import World
lazy from metalearn.evaluation.request import TaskRequest
lazy from metalearn.evaluation.subject import Subject
lazy from metalearn.model.pretrained import read_description
lazy from metalearn.training.assemble import Training, assemble
lazy from metalearn.training.train import export

log = logging.getLogger(__name__)

_DEFAULTS = {"steps": 100, "batch_size": 16}
_DECIDED_HERE = ("method", "tasks", "add_target", "score", "examples_per_class", "eval_every")


class FineTune(Adaptation):
    """Fine-tunes a copy of the model on each draw of support rows.

    The last step's model is scored, because choosing on dev would use more labels than the shots.
    Each rank trains draws of its own, so the number of ranks changes no result.
    """

    trains = True

    def settings(self, asked: Evaluate, common: ModelSettings) -> dict[str, Any]:
        if refused := [key for key in _DECIDED_HERE if key in asked.finetune]:
            raise UserError(
                f"evaluate.finetune.{refused[0]} cannot be set: an evaluation decides it"
            )
        given = merge(_DEFAULTS, asked.finetune)
        training = validate(SupervisedSettings, given, "evaluate", under="evaluate.finetune")
        return {
            "training": training.identity(),
            "dropout": common.dropout,
            "save_model": asked.save_models,
        }

    def run(
        self, subject: Subject, request: TaskRequest, supports: Mapping[str, list[int]]
    ) -> Iterator[Outcome]:
        world = subject.world
        stages = {name: _as_stage(subject, request, name, rows) for name, rows in supports.items()}
        for groups in itertools.batched(_groups(stages, world), world.size, strict=False):
            subject.check_for_stop()
            if world.rank < len(groups):
                waiting = [stages[name] for name in groups[world.rank]]
                while waiting:
                    yield from _train_and_predict(subject, request, waiting)


def _groups(stages: Mapping[str, Stage], world: World) -> Iterator[list[str]]:
    """The draws that a rank takes at once. Only those with LoRA can share their passes."""
    settings = cast(SupervisedSettings, next(iter(stages.values())).recipe.method_settings())
    tokens = {}
    for name, stage in stages.items():
        lengths = stage.corpus(stage.recipe.trained_on, "train").lengths
        if not len(lengths):
            raise UserError(f"{name}: the model can give the answer to none of the drawn rows")
        tokens[name] = round(lengths.mean() * min(len(lengths), settings.batch_size))
    for_each_rank = math.ceil(len(stages) / world.size)
    return worth_sharing(tokens, world.device, for_each_rank if settings.lora else 1)


def _train_and_predict(
    subject: Subject, request: TaskRequest, waiting: list[Stage]
) -> Iterator[Outcome]:
    """Take the first of the `waiting` draws, and the others too if they can run beside it."""
    alone = World(subject.world.device, alone=True)
    one_rank = subject.runtime.model_copy(update={"parallel": Parallel()})
    with ExitStack() as assembled:

        def take_next() -> tuple[Stage, Training]:
            stage = waiting.pop(0)
            log.info("%s: fine-tuning", stage.name)
            return stage, assembled.enter_context(assemble(stage, one_rank, alone))

        draws = [take_next()]
        first = draws[0][1].method.learner
        while waiting and first.can_run_side_by_side:
            draws.append(take_next())
            draws[-1][1].method.learner.unsharded.share_frozen_weights(first.unsharded)
        _train({stage.name: cast(Supervised, training.method) for stage, training in draws})
        for stage, training in draws:
            yield _outcome(subject, request, stage, training)


def _train(methods: Mapping[str, Supervised]) -> None:
    side_by_side = SideBySide([method.learner for method in methods.values()])
    for step in range(max(method.steps for method in methods.values())):
        unfinished = {name: method for name, method in methods.items() if step < method.steps}
        side_by_side.fit([method.fit_of(step) for method in unfinished.values()])
        for name, method in unfinished.items():
            if not math.isfinite(method.finish_step(step)["loss"]):
                raise UserError(
                    f"{name} diverged at step {step + 1}. Try a lower evaluate.finetune.lr"
                )


def _outcome(subject: Subject, request: TaskRequest, stage: Stage, training: Training) -> Outcome:
    name, data, kind, scorer = stage.name, request.data, request.data.kind, training.scorer
    weights = training.method.model(scorer)
    model, predictions = scorer.of(weights), {}
    for split in request.scored_splits:
        try:
            outputs = model.outputs(stage.corpus([data.name], split), kind)
        except NotANumber:
            raise UserError(
                f"{name} diverged at its last step. Try a lower evaluate.finetune.lr"
            ) from None
        predictions[split] = kind.decode(outputs, data.store(split))
    if not request.settings[request.evaluations[name].adapt]["save_model"]:
        return Outcome(name, predictions)
    cache = subject.runtime.cache
    save_model = partial(export, stage, subject.folder, scorer.skeleton, weights, cache=cache)
    return Outcome(name, predictions, save_model)


def _as_stage(subject: Subject, request: TaskRequest, name: str, rows: list[int]) -> Stage:
    evaluation, task = request.evaluations[name], request.data
    settings = request.settings[evaluation.adapt]
    recipe = Recipe(
        **request.lengths.model_dump(),
        seed=evaluation.draw,
        precision=request.precision,
        dropout=settings["dropout"],
        label=evaluation.adapt,
        for_target=True,
        parent=None,
        settings=settings["training"] | {"tasks": [task.name]},
        tasks={task.name: task.task},
        target=task.name,
        trained_on=[task.name],
        chosen_on=[],
        scored_on=[task.name],
    )
    return Stage(
        name=name,
        recipe=recipe,
        parent=None,
        pretrained=subject.folder,
        identity={"exported": task.name},
        data={task.name: task.model_copy(update={"train_rows": rows})},
        earlier=read_description(subject.folder),
    )
