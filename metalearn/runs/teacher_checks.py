"""Finding a `distill` stage's teacher at launch, and refusing one that could not do the work."""

from collections.abc import Mapping
from pathlib import Path

from metalearn.errors import UserError
from metalearn.evaluation.fitted import read_fitted
from metalearn.evaluation.teacher import teacher_digest
from metalearn.methods.distill import DistillSettings
from metalearn.model.description import ModelDescription
from metalearn.model.labels import refuse_unnamed_outputs
from metalearn.model.pretrained import Pretrained
from metalearn.paths import is_dir
from metalearn.runs.model_checks import try_evaluating
from metalearn.tasks.classification import NLI_LABELS
from metalearn.tasks.prepared import TaskData
from metalearn.training.stage import Stage, TeacherModel


def teacher_name(settings: DistillSettings | None, out: Path) -> str | None:
    """The teacher's folder or hub name. None if the stage has none, or teaches itself."""
    if settings is None or settings.teacher is None:
        return None
    name = settings.teacher
    return str(out / name) if name.startswith("grids/") or is_dir(out / name) else name


def describe_teacher(
    model: Pretrained,
    description: ModelDescription,
    data: Mapping[str, TaskData],
    held_out: list[Path],
) -> TeacherModel:
    """A teacher from `fit` records no task, and counts as having seen rows of those it teaches."""
    history = description.learned_from
    if fitted := read_fitted(model.folder):
        taught = [task for task in data.values() if "unlabelled" in task.splits]
        history += [task.seen().model_copy(update={"most_rows": fitted.rows}) for task in taught]
    return TeacherModel(
        folder=model.folder, digest=teacher_digest(model), history=history, held_out=held_out
    )


def check_teaching(stage: Stage) -> None:
    """Refuse unlabelled rows of which the stage could make nothing."""
    if not (settings := stage.recipe.distillation()):
        return
    if settings.teacher_labels and not settings.teacher:
        raise UserError("teacher_labels needs a `teacher`. The stage's own `model` takes `labels`")
    for name in stage.unlabelled_tasks:
        task = stage.data[name]
        if task.task.swap_facts and task.kind.labels != NLI_LABELS:
            raise UserError(f"{name}: swap_facts needs NLI's three labels")
        has_no_pairs = all(source.has_no_hypothesis for source in task.task.sources("unlabelled"))
        if has_no_pairs and not (settings.fresh_pairs or settings.swapped_pairs):
            raise UserError(
                f"the unlabelled rows of {name} are single texts. "
                "Set fresh_pairs or swapped_pairs, to make pairs of them"
            )
        if not (settings.teacher or task.kind.choose_head(stage.earlier.heads)):
            raise UserError(
                f"the model that this stage starts from has no head for {name}, and so cannot "
                "teach itself. Train it on such a task first, or name a `teacher`"
            )


def check_teacher(name: str, model: Pretrained, stage: Stage, run_it: bool) -> None:
    """Refuse a teacher that cannot answer one of the stage's tasks."""
    fitted = read_fitted(model.folder)
    heads = [fitted.task_kind.own_head] if fitted else model.description.heads
    for task in stage.unlabelled_tasks:
        kind = stage.data[task].kind
        if kind.labels and not fitted:
            refuse_unnamed_outputs(name, model, kind.labels, setting="teacher_labels")
        # A model with other labels is more likely a mistake than a wish to go by the names.
        goes_by_names = kind.has_telling_names and not any(head.labels for head in heads)
        if not (kind.choose_head(heads) or goes_by_names):
            theirs = "; ".join(", ".join(head.labels) or head.type for head in heads) or "none"
            raise UserError(
                f"the teacher {name} has no head for {task}, which needs "
                f"{', '.join(kind.labels) or kind.head}. Its heads: {theirs}"
            )
        if model.max_length and model.max_length < (length := kind.max_length(stage.recipe)):
            raise UserError(
                f"{kind.length_setting} is {length}, "
                f"but the teacher {name} takes {model.max_length} tokens"
            )
        if run_it:
            try_evaluating(stage.recipe.model_copy(update={"model": name}), model, kind)
