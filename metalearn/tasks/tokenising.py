"""From a task's files to its splits in the token cache."""

import json
import logging
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from metalearn.config.settings import Lengths, ModelSettings, ReadOptions, Runtime, Task
from metalearn.config.tasks import LABELLED_SPLITS
from metalearn.data import store
from metalearn.data.examples import Example, Examples, Text, reasons_text
from metalearn.data.sources import address, fetch, without_credentials
from metalearn.errors import NotPrepared, UserError
from metalearn.files import digest, file_digest, write_json, write_text
from metalearn.model.pretrained import Pretrained
from metalearn.model.tokenizer import load_tokenizer, separates_pairs
from metalearn.paths import exists
from metalearn.tasks import task_kind
from metalearn.tasks.base import TaskKind
from metalearn.tasks.classification import NLI_LABELS, Classification
from metalearn.tasks.prepared import DataFile, Split, TaskData
from metalearn.tasks.swaps import RULE_VERSION, swapped_facts
from metalearn.user_code import code_digest

log = logging.getLogger(__name__)


class TaskTokeniser:
    """Downloads, reads and tokenises each split once, however many stages share it."""

    def __init__(self, runtime: Runtime, look_only: bool = False) -> None:
        """With `look_only`, what would be downloaded or tokenised raises NotPrepared instead."""
        self._runtime, self._look_only = runtime, look_only
        self._splits: dict[str, Split] = {}
        self._labels: dict[tuple[str, ...], tuple[str, ...]] = {}

    def task_data(
        self,
        name: str,
        task: Task,
        splits: Iterable[str],
        model: Pretrained,
        settings: ModelSettings,
        train_rows: list[int] | None = None,
        with_texts: bool = False,
    ) -> TaskData:
        """The task with those of `splits` that it has, under `model`'s tokenizer.

        With `train_rows`, its training split is made from those rows of the files alone.
        `with_texts` keeps the texts in the cache too, since tokens lose unknown letters.
        """
        task_key, lengths = task.model_dump_json(), settings.lengths()
        splits = [split for split in splits if getattr(task, split)]
        labels = self._labels_of(name, task, splits)
        kind = task_kind(task.kind, labels)
        if model.max_length and model.max_length < (length := kind.max_length(lengths)):
            raise UserError(
                f"{kind.length_setting} is {length}, "
                f"but {settings.model} takes {model.max_length} tokens"
            )
        found = {}
        for split in splits:
            rows = train_rows if split == "train" else None
            key = digest([task_key, split, rows, model.tokenizer_digest, lengths.model_dump()])
            if key not in self._splits:
                self._splits[key] = self._tokenised(name, task, kind, split, model, lengths, rows)
            found[split] = self._splits[key]
            if (with_texts or split == "unlabelled") and not self._look_only:
                _keep_texts(found[split], task, kind, split, rows)
        return TaskData(
            name=name,
            task=without_credentials(task),
            labels=labels,
            splits=found,
            max_rows=settings.max_rows,
            metric_version=kind.metric_version(task.language),
        )

    def _labels_of(self, name: str, task: Task, wanted: list[str]) -> tuple[str, ...]:
        """From the training split or, for a task that has none, from its other splits."""
        kind = task_kind(task.kind)
        if kind.head != "classifier":
            return ()
        labelled = [split for split in LABELLED_SPLITS if getattr(task, split)]
        if wanted == ["unlabelled"] and labelled:
            wanted = labelled[:1]
        if task.unlabelled and not labelled:
            splits = ["unlabelled"] if task.labels else []
            if not (splits or kind.labels):
                raise UserError(f"{name} has no labelled rows, so list its `labels`")
        elif kind.labels:  # any split shows which of its kind's label sets a task has
            splits = [split for split in wanted if split in labelled][-1:]
        else:
            splits = ["train"] if task.train else labelled
        if (key := (task.model_dump_json(), *splits)) not in self._labels:
            self._labels[key] = self._read_labels(task, kind, splits)
        return self._labels[key]

    def _read_labels(self, task: Task, kind: TaskKind, splits: list[str]) -> tuple[str, ...]:
        sources = [source for split in splits for source in task.sources(split)]
        paths = [fetch(source, self._runtime, download=not self._look_only) for source in sources]
        key = digest([self._reading(task, kind, sources, paths), kind.labels])
        memo = self._runtime.cache / "labels" / f"{key[:24]}.json"
        if exists(memo):
            return tuple(json.loads(memo.read_bytes()))
        labels = kind.find_labels(list(zip(paths, sources, strict=True)), task.language)
        if isinstance(kind, Classification) and len(kind.with_labels(labels).labels) < 2:
            raise UserError(
                f"{', '.join(map(str, paths))}: classification needs two labels or more, "
                f"and this has {', '.join(labels) or 'none'}"
            )
        if not self._look_only:
            write_json(memo, labels)
        return labels

    def _reading(
        self, task: Task, kind: TaskKind, sources: Iterable[ReadOptions], paths: list[Path]
    ) -> list[Any]:
        """All that decides which examples these files give."""
        contents = [file_digest(path, self._runtime.cache) for path in paths]
        fields = set(ReadOptions.model_fields)
        options = [source.model_dump(mode="json", include=fields) for source in sources]
        version = code_digest(type(kind)) or kind.version
        return [task.kind, version, task.language, contents, options]

    def _tokenised(
        self,
        name: str,
        task: Task,
        kind: TaskKind,
        split: str,
        model: Pretrained,
        lengths: Lengths,
        rows: list[int] | None,
    ) -> Split:
        sources, cache = task.sources(split), self._runtime.cache
        paths = [fetch(source, self._runtime, download=not self._look_only) for source in sources]
        reading = self._reading(task, kind, sources, paths)
        if split == "train":
            reading.append({"swap_facts": task.swap_facts and RULE_VERSION, "rows": rows})
        if split == "unlabelled":
            reading.append(split)  # the same file may be another split too, with its labels
        if kind.labels not in ((), NLI_LABELS):
            reading.append(kind.labels)
        key = digest([store.FORMAT, reading, model.tokenizer_digest, lengths.model_dump()])
        folder = cache / "tokens" / key[:24]
        if not exists(folder):
            if self._look_only:
                raise NotPrepared(f"{name} {split} is not tokenised")
            examples = read_split(task, kind, split, paths, rows)
            skipped = f" (skipped: {reasons_text(examples.skipped)})" if examples.skipped else ""
            if not examples:
                files = ", ".join(map(str, paths))
                raise UserError(f"{files}: no usable rows for {name} {split}{skipped}")
            log.info("Tokenising %s %s: %s rows%s", name, split, f"{len(examples):,}", skipped)
            encoded = encode_examples(examples.usable, kind, model, lengths, task.language)
            store.write_store(folder, encoded, examples.skipped)
        read_from = [
            DataFile(source=address(source), sha256=sha256, path=path)
            for source, sha256, path in zip(sources, reading[3], paths, strict=True)
        ]
        return Split(store=folder, digest=store.store_facts(folder)["digest"], files=read_from)


def _keep_texts(
    prepared: Split, task: Task, kind: TaskKind, split: str, rows: list[int] | None
) -> None:
    if not exists(path := prepared.store / store.TEXTS_FILE):
        examples = read_split(task, kind, split, [file.path for file in prepared.files], rows)
        write_text(path, json.dumps({one.row: one.text for one in examples.usable}))


def store_of_texts(folder: Path, lengths: Lengths, texts: Sequence[Text]) -> store.TokenStore:
    """Texts that belong to no task, like labels' names, under the tokenizer in `folder`."""
    examples = [Example(*text, row=row) for row, text in enumerate(texts)]
    encoded = Classification().encode(examples, load_tokenizer(folder), lengths)
    return store.TokenStore.in_memory(encoded)


def encode_examples(
    examples: Sequence[Example],
    kind: TaskKind,
    model: Pretrained,
    lengths: Lengths,
    language: str | None,
) -> store.Encoded:
    """The examples under the model's tokenizer, or a UserError if that does not suit them."""
    tokenizer, whose = load_tokenizer(model.folder), f"the tokenizer in {model.folder}"
    if kind.head != "classifier" and not tokenizer.is_fast:
        raise UserError(
            f"{whose} ({type(tokenizer).__name__}) does not say where in a text each token is, "
            f"which a {kind.name} task needs"
        )
    has_pairs = any(example.second for example in examples)
    is_new_task = not kind.choose_head(model.description.heads)
    if has_pairs and is_new_task and not separates_pairs(tokenizer):
        raise UserError(
            f"{whose} puts nothing between the two texts of a pair. One that has an end-of-text "
            "token is given a separator, unless the model has a trained head"
        )
    encoded = kind.encode(examples, tokenizer, lengths, language)
    largest, size = encoded.arrays["ids"].max(), model.config.get("vocab_size")
    if size and largest >= size:
        raise UserError(f"{whose} gives token {largest}, which the model has no embedding for")
    return encoded


def read_split(
    task: Task, kind: TaskKind, split: str, paths: list[Path], rows: list[int] | None = None
) -> Examples:
    """The examples of a split whose files are at `paths`, or of only some of its `rows`."""
    examples = Examples()
    for source, path in zip(task.sources(split), paths, strict=True):
        reader = kind.read_unlabelled if split == "unlabelled" else kind.read
        read = reader(path, source, task.language)
        examples.extend(map(kind.for_training, read) if split == "train" else read)
    if rows is not None:
        examples.keep(set(rows))
    if task.swap_facts and split == "train":
        if kind.labels != NLI_LABELS:
            raise UserError(f"{paths[0]}: swap_facts needs NLI's three labels")
        examples.extend(list(swapped_facts(examples.usable)))
    return examples
