"""Fetching, tokenising and checking all that a stage needs, before any rank starts."""

import logging

from metalearn.config.settings import Layout, Runtime, Task
from metalearn.data import store
from metalearn.data.examples import Examples
from metalearn.data.sources import address, fetch
from metalearn.errors import NotPrepared, UserError, describe
from metalearn.experiments.recipe import Recipe
from metalearn.experiments.stage import Split, Stage
from metalearn.files import digest, file_digest
from metalearn.methods import method_class
from metalearn.model.pretrained import Pretrained, find_model, load_tokenizer
from metalearn.tasks import task_kind

log = logging.getLogger(__name__)


class Preparer:
    """Looks at each model and each split once, however many recipes share it."""

    def __init__(self, runtime: Runtime, look_only: bool = False) -> None:
        """With `look_only`, what would be downloaded or tokenised raises NotPrepared instead."""
        self._runtime, self._look_only = runtime, look_only
        self._models: dict[str, Pretrained] = {}
        self._splits: dict[str, Split] = {}

    def stage(self, recipe: Recipe) -> Stage:
        model = self._model(recipe)
        data: dict[str, dict[str, Split]] = {}
        for name, split in recipe.splits:
            task = recipe.tasks[name]
            key = digest([task.model_dump_json(), split, model.tokenizer_digest, recipe.max_length])
            if key not in self._splits:
                self._splits[key] = self._split(name, task, split, model, recipe.max_length)
            data.setdefault(name, {})[split] = self._splits[key]
        parent = self.stage(recipe.parent).name if recipe.parent else None
        stage = Stage(
            recipe=recipe.without_credentials(),
            parent=parent,
            pretrained=model.folder,
            pretrained_digest=model.digest,
            data=data,
        )
        kind = task_kind(recipe.kind)
        sizes = {name: kind.class_sizes(stage.store(name, "train").labels) for name in recipe.trained_on}
        method_class(recipe.method).check(recipe.method_settings(), sizes)
        return stage

    def _model(self, recipe: Recipe) -> Pretrained:
        if recipe.model not in self._models:
            self._models[recipe.model] = find_model(recipe.model, self._runtime.cache, download=not self._look_only)
        model = self._models[recipe.model]
        if model.max_length and 0 < model.max_length < recipe.max_length:
            raise UserError(f"max_length is {recipe.max_length}, but {recipe.model} takes {model.max_length} tokens")
        return model

    def _split(self, name: str, task: Task, split: str, model: Pretrained, max_length: int) -> Split:
        kind, sources, cache = task_kind(task.kind), task.sources(split), self._runtime.cache
        paths = [fetch(source, self._runtime, download=not self._look_only) for source in sources]
        contents = [file_digest(path, cache) for path in paths]
        layouts = [source.model_dump(mode="json", include=set(Layout.model_fields)) for source in sources]
        reading = [task.kind, kind.version, task.language, contents, layouts]
        folder = cache / "tokens" / digest([store.FORMAT, reading, model.tokenizer_digest, max_length])[:24]
        if not folder.exists():
            if self._look_only:
                raise NotPrepared(f"{name} {split} is not tokenised")
            examples = Examples()
            for source, path in zip(sources, paths, strict=True):
                kind.read(path, source, task.language, examples)
            skipped = f" (skipped: {examples.skipped_summary()})" if examples.skipped else ""
            if not examples:
                raise UserError(f"{', '.join(map(str, paths))}: no usable rows for {name} {split}{skipped}")
            log.info("Tokenising %s %s: %s rows%s", name, split, f"{len(examples):,}", skipped)
            store.write_store(folder, examples, _tokenizer(model, max_length))
        files = [{"source": address(source), "sha256": sha} for source, sha in zip(sources, contents, strict=True)]
        return Split(store=folder, digest=store.TokenStore(folder).digest, files=files)


def _tokenizer(model: Pretrained, max_length: int) -> store.Tokenize:
    try:
        tokenizer = load_tokenizer(model.folder, model.tokenizer_digest)
    except Exception as error:  # the tokenizers library raises bare Exceptions
        raise UserError(f"cannot load the tokenizer in {model.folder} ({describe(error)})") from None
    return lambda first, second: tokenizer(
        first, second, truncation=True, max_length=max_length, return_attention_mask=False
    )
