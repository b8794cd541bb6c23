"""The sizes of what one stage or evaluation writes, in bytes."""

from collections import Counter
from collections.abc import Collection

from metalearn.methods.supervised import SupervisedSettings
from metalearn.runs.plan import PlannedModel
from metalearn.tasks import task_kind

_FP32 = 4
# Typical sizes, in bytes.
_TENSOR_HEADER, _MODEL_RECORDS, _STAGE_RECORDS, _EVALUATION_RECORDS = 110, 4_000, 25_000, 2_000
_STEP, _LABEL_ROW, _PROBABILITY, _ANSWER_ROW = 170, 66, 25, 150


def model_bytes(planned: PlannedModel, evaluation: str | None = None) -> int:
    """A stage's model, or one that an `evaluation` saves. It is always in fp32."""
    encoder, parameters = planned.encoder, planned.encoder.width**2 * _heads(planned)
    if evaluation:
        lora = SupervisedSettings.model_validate(planned.tuning[evaluation]).lora
    else:
        lora = planned.workload.settings.lora
    parameters += lora.rank * encoder.matrix_sides if lora else encoder.parameters
    rest = encoder.tensors * _TENSOR_HEADER + encoder.tokenizer_bytes + _MODEL_RECORDS
    return parameters * _FP32 + rest


def checkpoint_bytes(planned: PlannedModel) -> int:
    """It has only the tokens that the data uses. Until the data is read, all count."""
    assert planned.recipe
    encoder, settings = planned.encoder, planned.workload.settings
    parameters = encoder.width**2 * _heads(planned)
    if settings.lora and not settings.freezes_encoder:
        parameters += settings.lora.rank * encoder.matrix_sides
    elif not settings.freezes_encoder:
        parameters += encoder.body + encoder.table_for(planned.workload.vocabulary)
    # The weights, the best so far, their average, and the optimiser's state.
    copies = 1 + bool(planned.recipe.chosen_on) + bool(settings.ema_decay)
    copies += settings.optimiser_copies
    return copies * (parameters * _FP32 + encoder.tensors * _TENSOR_HEADER)


def stage_results_bytes(planned: PlannedModel) -> int:
    """A stage's folder without its model: its records, its log and its predictions."""
    assert planned.recipe
    recipe = planned.recipe
    splits = {(task, "dev") for task in recipe.chosen_on}
    splits |= {(task, split) for task in recipe.scored_on for split in ("dev", "test")}
    predictions = sum(_predictions(planned, task, split, 0) for task, split in splits)
    return _STAGE_RECORDS + planned.workload.steps * _STEP + predictions


def evaluations_bytes(planned: PlannedModel, names: Collection[str]) -> int:
    """Evaluations' folders, without any model that they save."""
    asked = map(planned.evaluations.__getitem__, names)
    counts = Counter((one.task, bool(one.shots)) for one in asked)
    return len(names) * _EVALUATION_RECORDS + sum(
        count * _predictions(planned, task, split, shots)
        for (task, shots), count in counts.items()
        for split in ("dev", "test")
    )


def _predictions(planned: PlannedModel, task: str, split: str, shots: int) -> int:
    size, row = planned.split_size(task, split), _ANSWER_ROW
    if task_kind(planned.tasks[task].kind).head == "classifier":
        row = _LABEL_ROW + (0 if shots else _PROBABILITY * size.classes)
    return row * size.rows


def _heads(planned: PlannedModel) -> int:
    """How many heads have a hidden layer."""
    if planned.stage is None:
        return 1
    return sum(head.type != "span" for head in planned.stage.describe().heads)
