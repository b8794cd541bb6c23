"""How much a stage trains: its steps, and the rows and tokens in each. It needs no torch."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from metalearn.config.settings import ModelSettings, StageSettings, Task
from metalearn.methods import method_class, varied
from metalearn.methods.distill import labelled_repeats
from metalearn.methods.episodic import EpisodicSettings
from metalearn.methods.maml import MamlSettings
from metalearn.methods.protonet import ProtoNetSettings
from metalearn.methods.reptile import ReptileSettings
from metalearn.methods.ridge import RidgeSettings
from metalearn.paths import is_file
from metalearn.tasks import task_kind
from metalearn.tasks.prepared import TaskData, open_store, vocabulary
from metalearn.training.recipe import Recipe
from metalearn.training.stage import Stage

_ROWS_OF_A_DOWNLOAD = 5_000
_USUAL_BATCH, _USUAL_LABELS, _LARGEST_VARIED_EPISODE = 32, 3, 192
_LONG_ROWS = 95  # the percentile of length that a batch's memory is planned for


@dataclass(frozen=True)
class SplitSize:
    """The size of one split of a task."""

    rows: int
    tokens: int
    long_row: int
    """The tokens of one of its longer rows."""
    classes: int
    """How many times `shot` rows an episode takes."""

    def at_most(self, rows: int) -> SplitSize:
        if rows >= self.rows:
            return self
        return replace(self, rows=rows, tokens=self.tokens * rows // self.rows)

    def times(self, factor: float) -> SplitSize:
        return replace(self, rows=math.ceil(self.rows * factor), tokens=round(self.tokens * factor))

    @classmethod
    def of(cls, data: TaskData, split: str) -> SplitSize:
        rows, mean, long_row = _lengths(data.splits[split].store)
        rows = min(rows, getattr(data.max_rows, split) or rows)
        return cls(rows, round(rows * mean), long_row, len(data.kind.labels) or 2)

    @classmethod
    def guessed(cls, task: Task, split: str, settings: ModelSettings) -> SplitSize:
        """For data that has not been read."""
        kind = task_kind(task.kind)
        rows = sum(_lines(source.path) for source in task.sources(split))
        rows = min(rows, getattr(settings.max_rows, split) or rows)
        longest = kind.max_length(settings)
        classes = len(kind.labels) or (_USUAL_LABELS if kind.head == "classifier" else 2)
        return cls(rows, rows * longest // 2, longest, classes)


@dataclass(frozen=True)
class Workload:
    """What a stage's training comes to, over all ranks."""

    settings: StageSettings
    steps: int
    passes: int
    """The forward and backward passes in a step."""
    step_tokens: int
    pass_tokens: int
    """The tokens of a large pass."""
    tasks: int = 1
    """The tasks of a step that groups of ranks can run side by side."""
    vocabulary: int | None = None
    """The rows of the word table that it keeps, if not all."""

    @property
    def in_groups(self) -> bool:
        """Whether ranks form task groups. If not, they all share each batch."""
        return method_class(self.settings.method).runs_tasks_in_parallel(self.settings)

    @classmethod
    def of(
        cls, settings: StageSettings, splits: Sequence[SplitSize], vocabulary: int | None = None
    ) -> Workload:
        """`splits` are the training splits of its tasks."""
        rows = max(1, sum(split.rows for split in splits))
        passes, step_rows, pass_rows = _batches(settings, splits)
        steps = settings.steps
        if steps is None:
            steps = max(math.ceil((settings.epochs or 0) * rows / step_rows), settings.min_steps)
        in_groups = method_class(settings.method).runs_tasks_in_parallel(settings)
        return cls(
            settings,
            steps,
            passes,
            step_tokens=round(step_rows * sum(split.tokens for split in splits) / rows),
            pass_tokens=pass_rows * max(split.long_row for split in splits),
            tasks=getattr(settings, "queue", 1) if in_groups else 1,
            vocabulary=vocabulary,
        )

    @classmethod
    def of_stage(cls, stage: Stage) -> Workload:
        recipe = stage.recipe
        sizes = _training_sizes(recipe, lambda name, split: SplitSize.of(stage.data[name], split))
        stores = tuple(one.store for task in stage.data.values() for one in task.splits.values())
        # Two more rows: the padding token's, and the one that stands in for all the others.
        used = None if method_class(recipe.method).reads_texts else _tokens_used(stores) + 2
        return cls.of(recipe.method_settings(), sizes, used)

    @classmethod
    def of_recipe(cls, recipe: Recipe) -> Workload:
        """A guess, for a stage whose data has not been read."""
        sizes = _training_sizes(
            recipe, lambda name, split: SplitSize.guessed(recipe.tasks[name], split, recipe)
        )
        return cls.of(recipe.method_settings(), sizes)


def _batches(settings: StageSettings, splits: Sequence[SplitSize]) -> tuple[int, float, int]:
    """Return the passes in a step, the usual rows in a step, and the most rows in a pass."""
    if isinstance(settings, RidgeSettings):
        return settings.queue, settings.queue * varied.USUAL_SIZE, _LARGEST_VARIED_EPISODE
    if not isinstance(settings, EpisodicSettings):
        size = getattr(settings, "batch_size", _USUAL_BATCH)
        return 1, size, size
    ways = [min(settings.way or split.classes, split.classes) for split in splits]
    way = float(np.average(ways, weights=[split.rows or 1 for split in splits]))
    usual, most = way * settings.examples_needed, max(ways) * settings.examples_needed
    if isinstance(settings, ReptileSettings):
        passes = settings.queue * settings.inner_steps
        return passes, passes * usual, most
    if isinstance(settings, MamlSettings):
        again = (settings.inner_steps - 1) * settings.shot  # the support set, at each inner step
        passes = settings.queue * (settings.inner_steps + 1)
        return passes, settings.queue * (usual + way * again), most + max(ways) * again
    if isinstance(settings, ProtoNetSettings) and settings.episodes == "varied":
        return 1, varied.USUAL_SIZE, _LARGEST_VARIED_EPISODE
    pooled = isinstance(settings, ProtoNetSettings) and settings.episodes == "pooled"
    tasks = len(splits) if pooled and not settings.dreca else 1
    return 1, tasks * usual, tasks * most


def _training_sizes(recipe: Recipe, size_of: Callable[[str, str], SplitSize]) -> list[SplitSize]:
    """What an epoch takes of each split. For unlabelled rows it is an estimate."""
    sizes = {name: size_of(name, "train") for name in recipe.trained_on if recipe.tasks[name].train}
    if task := recipe.few_shot_task:
        sizes[task] = sizes[task].at_most(
            recipe.settings["examples_per_class"] * sizes[task].classes
        )
    if not (settings := recipe.distillation()):
        return list(sizes.values())
    taught = []
    for name in (name for name in recipe.trained_on if recipe.tasks[name].unlabelled):
        share = settings.asked_per_row * settings.kept_share(task_kind(recipe.tasks[name].kind))
        if recipe.tasks[name].swap_facts:
            share *= 2  # about a third of the rows are entailments, and each gives three pairs
        taught.append(size_of(name, "unlabelled").times(share))
    rows = [sum(size.rows for size in some) for some in (sizes.values(), taught)]
    repeats = labelled_repeats(rows[0], rows[1], settings.labelled_share)
    return [*(size.times(repeats) for size in sizes.values()), *taught]


# A store in the cache is named by its content, so these never go stale.
@functools.cache
def _lengths(store: Path) -> tuple[int, float, int]:
    lengths = open_store(store).lengths
    if not len(lengths):
        return 0, 0, 0
    return len(lengths), float(lengths.mean()), math.ceil(np.percentile(lengths, _LONG_ROWS))


@functools.cache
def _tokens_used(stores: tuple[Path, ...]) -> int:
    return len(vocabulary(list(stores)))


def _lines(path: Path | None) -> int:
    if path is None or not is_file(path):
        return _ROWS_OF_A_DOWNLOAD
    return _count_lines(path, path.stat().st_mtime_ns)


@functools.cache
def _count_lines(path: Path, _modified: int) -> int:
    with path.open("rb") as file:
        return sum(1 for _ in file)
