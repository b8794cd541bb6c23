"""Reading and checking the rows that `fit` is given."""

import itertools
import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
lazy import pandas

from metalearn.config.documents import validate
from metalearn.config.settings import Task
from metalearn.data.examples import Example, Examples, reasons_text
from metalearn.data.holdout import example_key
from metalearn.errors import UserError
from metalearn.evaluation.given_rows import Source, kind_of_support, read_examples
from metalearn.ridge.shipped import MOST_UNLABELLED
from metalearn.tasks.base import TaskKind
from metalearn.tasks.classification import Classification, plain
from metalearn.tasks.guess import kind_of_file

log = logging.getLogger(__name__)

_SHOWN = 5


@dataclass(frozen=True)
class Rows:
    """Labelled examples, each once."""

    kind: TaskKind
    examples: list[Example]
    given: int
    """How many there were with their repeats."""

    @property
    def labels(self) -> np.ndarray:
        return np.array([example.gold for example in self.examples])

    @property
    def are_pairs(self) -> bool:
        return any(example.second for example in self.examples)


def rows_of_file(path: Path, reading: dict[str, Any]) -> Rows:
    kind = kind_of_support(path, {"kind": _kind_name(path, reading)} | reading)
    if kind.head != "classifier":
        raise UserError(f"{path} holds questions to answer, and `fit` needs texts with labels")
    return _checked(str(path), kind, Examples().extend(read_examples(path, kind, True, reading)))


def rows_of_values(texts: Iterable[str | Sequence[str]], labels: Iterable[Any]) -> Rows:
    listed, golds = list(texts), list(labels)
    if len(listed) != len(golds):
        raise UserError(f"there are {len(listed):,} texts, and {len(golds):,} labels")
    items = []
    for row, (text, label) in enumerate(zip(listed, golds, strict=True), start=1):
        parts = list(text) if pandas.api.types.is_list_like(text) else [text]
        if len(parts) not in (1, 2) or not all(isinstance(part, str) for part in parts):
            raise UserError(f"row {row}: expected a text or a pair of texts, and got {text!r:.80}")
        if pandas.api.types.is_list_like(label) or pandas.isna(label) or not plain(label):
            raise UserError(f"row {row}: expected one label, and got {label!r:.80}")
        items.append([*parts, label])
    kind = kind_of_support(items, {}) if items else Classification()
    examples = list(read_examples(items, kind, True, {}))
    for example in examples:
        example.skip = None if example.first else "with an empty sentence"
    return _checked("the rows", kind, Examples().extend(examples))


def unlabelled_examples(source: Source, rows: Rows, reading: dict[str, Any]) -> list[Example]:
    """The texts that are not among the labelled ones, each once, and at most some thousands."""
    if isinstance(source, str | Path) and not rows.are_pairs:
        task = validate(Task, reading, str(source))
        read = (
            Examples().extend(rows.kind.read_unlabelled(Path(source), task, task.language)).usable
        )
    else:
        read = list(read_examples(source, rows.kind, False, reading))
    found = {example_key(*one.text): one for one in read if one.first and not one.skip}
    if found and rows.are_pairs != any(one.second for one in found.values()):
        name = source if isinstance(source, str | Path) else "the unlabelled rows"
        raise UserError(f"{name}: labelled and unlabelled rows must both be pairs, or both not")
    labelled = {example_key(*one.text) for one in rows.examples}
    new = [one for key, one in found.items() if key not in labelled]
    if not new:
        log.warning("No unlabelled text is used: there is none besides the labelled rows")
    return [
        new[n] for n in np.sort(np.random.default_rng(0).permutation(len(new))[:MOST_UNLABELLED])
    ]


def _kind_name(path: Path, reading: dict[str, Any]) -> str:
    """As other commands guess it, but here pairs with numbers for labels are not taken for NLI."""
    task = validate(Task, reading, str(path))
    name = kind_of_file(path, task)
    if name == "nli":
        try:
            labels = set(Classification().label_names([(path, task)], task.language))
        except UserError:  # NLI's reader knows more layouts, and says what is wrong
            return name
        if all(label.removeprefix("-").isdecimal() for label in labels):
            return "classification"
    return name


def _checked(origin: str, kind: TaskKind, read: Examples) -> Rows:
    if read.skipped:
        log.warning("%s: left out %s", origin, reasons_text(read.skipped))
    # A repeat would be held out while its twin is not, and flatter the estimate.
    by_text: dict[int, dict[int, Example]] = {}
    for example in read.usable:
        by_text.setdefault(example_key(*example.text), {}).setdefault(example.gold, example)
    examples = [*by_label.values() for by_label in by_text.values()]
    sizes = Counter(kind.labels[example.gold] for example in examples)
    if len(sizes) < 2:
        held = f"every row has the label '{next(iter(sizes))}'" if sizes else "no row has both"
        raise UserError(f"{origin}: a classifier needs texts with two labels or more, and {held}")
    if missing := [label for label in kind.labels if label not in sizes]:
        raise UserError(f"{origin}: no row with a text has the label {_some(missing)}")
    if len(by_text) < 2:
        raise UserError(f"{origin}: every row has the same text")
    if disputed := [
        " and ".join(str(one.row) for one in by_label.values())
        for by_label in by_text.values()
        if len(by_label) > 1
    ]:
        log.warning(
            "%s: one text has two labels, and counts for both, in rows %s", origin, _some(disputed)
        )
    lone = [label for label, size in sizes.items() if size == 1]
    if lone and len(lone) < len(sizes):
        log.warning("%s: only one row, which no estimate covers, has %s", origin, _some(lone))
    return Rows(kind, examples, len(read))


def _some(values: list[str]) -> str:
    rest = f", and {len(values) - _SHOWN:,} more" if len(values) > _SHOWN else ""
    return ", ".join(value[:60] for value in itertools.islice(values, _SHOWN)) + rest
