"""Refusing a stage whose model or data would make its training or its dev score meaningless."""

from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from metalearn.data.examples import reasons_text
from metalearn.data.holdout import rows_also_in
from metalearn.errors import UserError
from metalearn.methods import method_class
from metalearn.model.pretrained import Pretrained
from metalearn.tasks.prepared import TaskData, open_store
from metalearn.training.few_shot import require_labelled_rows
from metalearn.training.recipe import Recipe
from metalearn.training.stage import Stage

Warn = Callable[[str], None]


def check_layers(recipe: Recipe, model: Pretrained) -> None:
    frozen = recipe.settings["frozen_layers"] or 0
    if model.layers is not None and frozen > model.layers:
        raise UserError(
            f"{recipe.label}.frozen_layers is {frozen}, "
            f"but {recipe.model} has {model.layers} layers"
        )


def check_sizes(stage: Stage, warn: Warn) -> None:
    recipe, sizes = stage.recipe, {}
    for name, task in stage.data.items():
        for split in task.splits:
            if not len(task.store(split)):
                raise UserError(
                    f"{name} has no {split} rows left: {reasons_text(task.left_out(split))}"
                )
        if "train" in task.splits:
            sizes[name] = task.kind.class_sizes(stage.store(task, "train").classes)
    _check_classes(stage, sizes, warn)
    if recipe.few_shot_task:
        require_labelled_rows(recipe, sizes[recipe.few_shot_task])
    method_class(recipe.method).check_sizes(recipe.method_settings(), sizes)


def _check_classes(stage: Stage, sizes: dict[str, dict[str, int]], warn: Warn) -> None:
    """A head needs rows of two labels or more, from the tasks that share it taken together."""
    taught = {stage.data[name].kind.head_name for name in stage.unlabelled_tasks}
    labelled = {
        name: task
        for name, task in stage.data.items()
        if task.kind.labels and task.kind.head_name not in taught
    }
    by_head: dict[str, Counter[str]] = {}
    for name, task in labelled.items():
        counts = {label.casefold(): count for label, count in sizes[name].items()}
        by_head.setdefault(task.kind.head_name, Counter()).update(counts)
    for name, task in labelled.items():
        missing = [label for label, count in sizes[name].items() if not count]
        if len(+by_head[task.kind.head_name]) == 1:
            (label,) = sizes[name].keys() - missing
            raise UserError(
                f"{_files(task, 'train')}: every training row of {name} has the label {label}, "
                "and a classifier needs rows of two labels or more"
            )
        if missing:
            warn(f"{_files(task, 'train')}: {name} has no training row of {', '.join(missing)}")


def check_dev_is_unseen(chain: Sequence[Stage], warn: Warn) -> None:
    """Refuse to choose the last stage's model on rows that it or an earlier stage trains on.

    Whole files are compared, whatever `max_rows` takes of them. Public data sets repeat a few rows
    across their splits, so a dev set is refused only if most of it is training data, or if it
    holds a whole training set.
    """
    trained = [stage.data[name] for stage in chain for name in stage.labelled_tasks]
    stores = [open_store(task.splits["train"].store) for task in trained]
    for name in chain[-1].recipe.chosen_on:
        task = chain[-1].data[name]
        dev = open_store(task.splits["dev"].store)
        if not (seen := rows_also_in(dev, stores)):
            continue
        total = len(np.unique(dev.rows))
        holders = dict.fromkeys(
            _files(other, "train")
            for other, store in zip(trained, stores, strict=True)
            if rows_also_in(dev, [store])
        )
        problem = (
            f"{_files(task, 'dev')}: {seen:,} of {name}'s {total:,} dev rows are also training "
            f"rows, in {', '.join(holders)}"
        )
        holds_one = any(
            rows_also_in(one, [dev]) == len(np.unique(one.rows))
            for one in stores
            if len(one) <= len(dev)
        )
        if 2 * seen > total or holds_one:
            raise UserError(
                f"{problem}. The dev score would reward memorising them. "
                "Give dev rows of its own, or leave `dev` out"
            )
        warn(problem)


def _files(task: TaskData, split: str) -> str:
    return ", ".join(file.source for file in task.splits[split].files)
