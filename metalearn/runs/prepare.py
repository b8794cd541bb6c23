"""Fetching, tokenising and checking all that a stage needs, before any rank starts."""

import logging
from contextlib import suppress
from functools import partial
from pathlib import Path

from metalearn.config.settings import ReadOptions, Lengths, Runtime, Task
from metalearn.data import store
from metalearn.data.examples import Examples, reasons_text
from metalearn.data.sources import address, fetch
from metalearn.errors import NotPrepared, UserError
from metalearn.runs.leaks import Leaks
from metalearn.training.recipe import Recipe
from metalearn.training.stage import Embedder, Split, Stage
from metalearn.files import digest, file_digest
from metalearn.methods import method_class
from metalearn.model.pretrained import Pretrained, find_model, load_tokenizer
from metalearn.paths import exists
from metalearn.tasks import task_kind
from metalearn.tasks.swaps import swapped_facts

log = logging.getLogger(__name__)


class Preparer:
    """Looks at each model and each split once, however many recipes share it."""

    def __init__(self, runtime: Runtime, look_only: bool = False) -> None:
        """With `look_only`, what would be downloaded or tokenised raises NotPrepared instead."""
        self._runtime, self._look_only = runtime, look_only
        self._models: dict[str, Pretrained] = {}
        self._splits: dict[str, Split] = {}
        self._stages: dict[str, Stage] = {}
        self._leaks = Leaks()

    def stage(self, recipe: Recipe) -> Stage:
        if (key := recipe.key) not in self._stages:
            self._stages[key] = self._prepared(recipe)
        return self._stages[key]

    def _prepared(self, recipe: Recipe) -> Stage:
        model, parent = self._model(recipe.model, recipe), self.stage(recipe.parent) if recipe.parent else None
        _check_layers(recipe, model)
        data: dict[str, dict[str, Split]] = {}
        for name, split in recipe.splits:
            data.setdefault(name, {})[split] = self._split(recipe, name, split, model)
        stage = Stage(
            recipe=recipe.without_credentials(),
            parent=parent.name if parent else None,
            pretrained=model.folder,
            pretrained_digest=model.digest,
            data=data,
            embedder=self._embedder(recipe) if recipe.dreca else None,
        )
        _check_sizes(stage)
        leaks = {
            "overlap": self._leaks.test_rows_in_training(stage, parent),
            "seen": self._leaks.targets_in_training(stage, parent, partial(self._on_disk, recipe, model)),
        }
        return stage.model_copy(update=leaks)

    def _on_disk(self, recipe: Recipe, model: Pretrained, task: str, split: str) -> Split | None:
        """A split that the stage does not need, so that it is neither downloaded nor an error."""
        with suppress(UserError):
            if [fetch(source, self._runtime, download=False) for source in recipe.tasks[task].sources(split)]:
                return self._split(recipe, task, split, model)
        return None

    def _embedder(self, recipe: Recipe) -> Embedder:
        model = self._model(recipe.settings["dreca"]["model"] or recipe.model, recipe)
        data = {name: self._split(recipe, name, "train", model) for name in recipe.settings["tasks"]}
        return Embedder(pretrained=model.folder, digest=model.digest, data=data)

    def _model(self, name: str, recipe: Recipe) -> Pretrained:
        if name not in self._models:
            self._models[name] = find_model(name, self._runtime.cache, download=not self._look_only)
        model = self._models[name]
        for kind in recipe.kinds.values():
            if model.max_length and 0 < model.max_length < (length := kind.max_length(recipe)):
                raise UserError(f"{kind.length_setting} is {length}, but {name} takes {model.max_length} tokens")
        return model

    def _split(self, recipe: Recipe, name: str, split: str, model: Pretrained) -> Split:
        task, lengths = recipe.tasks[name], Lengths(**recipe.model_dump(include=set(Lengths.model_fields)))
        key = digest([task.model_dump_json(), split, model.tokenizer_digest, lengths.model_dump()])
        if key not in self._splits:
            self._splits[key] = self._tokenised(name, task, split, model, lengths)
        return self._splits[key]

    def _tokenised(self, name: str, task: Task, split: str, model: Pretrained, lengths: Lengths) -> Split:
        kind, sources, cache = task_kind(task.kind), task.sources(split), self._runtime.cache
        paths = [fetch(source, self._runtime, download=not self._look_only) for source in sources]
        contents = [file_digest(path, cache) for path in paths]
        layouts = [source.model_dump(mode="json", include=set(ReadOptions.model_fields)) for source in sources]
        reading = [task.kind, kind.version, task.language, contents, layouts, *["swapped"] * _swaps(task, split)]
        folder = cache / "tokens" / digest([store.FORMAT, reading, model.tokenizer_digest, lengths.model_dump()])[:24]
        if not exists(folder):
            if self._look_only:
                raise NotPrepared(f"{name} {split} is not tokenised")
            examples = read_split(task, split, paths)
            skipped = f" (skipped: {reasons_text(examples.skipped)})" if examples.skipped else ""
            if not examples:
                raise UserError(f"{', '.join(map(str, paths))}: no usable rows for {name} {split}{skipped}")
            log.info("Tokenising %s %s: %s rows%s", name, split, f"{len(examples):,}", skipped)
            tokenizer = load_tokenizer(model.folder, model.tokenizer_digest)
            store.write_store(folder, kind.encode(examples.usable, tokenizer, lengths, task.language), examples.skipped)
        files = [
            {"source": address(source), "sha256": sha, "path": str(path)}
            for source, sha, path in zip(sources, contents, paths, strict=True)
        ]
        return Split(store=folder, digest=store.store_facts(folder)["digest"], files=files)


def read_split(task: Task, split: str, paths: list[Path]) -> Examples:
    examples = Examples()
    for source, path in zip(task.sources(split), paths, strict=True):
        examples.extend(task_kind(task.kind).read(path, source, task.language))
    if _swaps(task, split):
        examples.extend(list(swapped_facts(examples.usable)))
    return examples


def _swaps(task: Task, split: str) -> bool:
    return task.swap_facts and split == "train"


def _check_layers(recipe: Recipe, model: Pretrained) -> None:
    frozen = recipe.settings.get("frozen_layers", 0)
    if model.layers is not None and frozen > model.layers:
        raise UserError(f"{recipe.role}.frozen_layers is {frozen}, but {recipe.model} has {model.layers} layers")


def _check_sizes(stage: Stage) -> None:
    recipe = stage.recipe
    for name, split in recipe.splits:
        if not len(stage.store(name, split)):
            raise UserError(f"{name} has no {split} rows left: {reasons_text(stage.left_out(name, split))}")
    sizes = {name: recipe.kinds[name].class_sizes(stage.store(name, "train").classes) for name in recipe.trained_on}
    if wanted := recipe.settings["examples_per_class"]:
        for label, count in sizes[str(recipe.target)].items():
            if count < wanted:
                raise UserError(f"examples_per_class is {wanted}, but {recipe.target} has {count} of {label}")
    method_class(recipe.method).check_sizes(recipe.method_settings(), sizes)
