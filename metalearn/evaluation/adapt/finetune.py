"""Train a copy of the model on the support rows, as a small stage that is not stored."""

import itertools
import logging
import math
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from metalearn.config.documents import validate
from metalearn.config.overrides import merge
from metalearn.config.settings import Evaluate, ModelSettings, Parallel
from metalearn.errors import NotANumber, UserError
from metalearn.evaluation.adapt.base import Adaptation, Outcome
from metalearn.methods.supervised import SupervisedSettings
from metalearn.training.recipe import Recipe
from metalearn.training.stage import Stage
lazy from metalearn.engine.world import World
lazy from metalearn.evaluation.request import TaskRequest
lazy from metalearn.evaluation.subject import Subject
lazy from metalearn.model.pretrained import read_description
lazy from metalearn.training.assemble import assemble
lazy from metalearn.training.train import export

log = logging.getLogger(__name__)

_DEFAULTS = {"steps": 100, "batch_size": 16}
_DECIDED_HERE = ("method", "tasks", "add_target", "score", "examples_per_class", "eval_every")


class FineTune(Adaptation):
    """Fine-tunes a copy of the model on each draw of support rows.

    The last step's model is scored, because choosing on dev would use more labels than the shots.
    Each rank trains a draw of its own, so the number of ranks changes no result.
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
        for names in itertools.batched(supports, world.size, strict=False):
            subject.check_for_stop()
            if world.rank < len(names):
                name = names[world.rank]
                yield _train_and_predict(subject, request, name, supports[name])


def _train_and_predict(
    subject: Subject, request: TaskRequest, name: str, rows: list[int]
) -> Outcome:
    log.info("%s: fine-tuning", name)
    stage = _as_stage(subject, request, name, rows)
    data, kind = request.data, request.data.kind
    if not len(stage.data[data.name].store("train")):
        raise UserError(f"{name}: the model can give the answer to none of the drawn rows")
    alone = World(subject.world.device, alone=True)
    one_rank = subject.runtime.model_copy(update={"parallel": Parallel()})
    with assemble(stage, one_rank, alone) as training:
        method, scorer = training.method, training.scorer
        for step in range(method.steps):
            if not math.isfinite(method.take_step(step)["loss"]):
                raise UserError(
                    f"{name} diverged at step {step + 1}. Try a lower evaluate.finetune.lr"
                )
        weights = method.model(scorer)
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
    save_model = partial(export, stage, subject.folder, scorer.skeleton, weights)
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
