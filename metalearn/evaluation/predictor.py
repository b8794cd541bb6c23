"""Predictions for new text, from a trained model."""

import copy
import itertools
import json
import logging
from collections.abc import Iterable, Iterator, Sequence, Sized
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np

from metalearn.config.documents import validate
from metalearn.config.settings import Lengths, ReadOptions, Runtime, Task
from metalearn.data.examples import Example, Examples
from metalearn.data.store import TokenStore
from metalearn.engine.scoring import class_means
from metalearn.engine.world import World, claim_device
from metalearn.errors import UserError, suggestion
from metalearn.evaluation.adapt.prototypes import nearness
from metalearn.evaluation.frozen import FrozenModel
from metalearn.model.check import Use, check_model
from metalearn.model.description import Head, ModelDescription
from metalearn.model.labels import refuse_unnamed_outputs, with_labels
from metalearn.model.pretrained import Pretrained, find_model, is_exported
from metalearn.model.tokenizer import load_tokenizer
from metalearn.paths import exists
from metalearn.tasks import task_for_file, task_kind
from metalearn.tasks.base import TaskKind
from metalearn.tasks.classification import Classification, plain
from metalearn.tasks.nli import LABEL_OF, NLI, TWO_LABELS
from metalearn.tasks.tokenising import encode_examples

log = logging.getLogger(__name__)

Source = str | Path | Iterable[str | Sequence[str]]
"""A file, or the examples themselves: texts, (premise, hypothesis) or (question, passage)."""
_CHUNK = 2048
_USUAL_LENGTH = 512


class Predictor:
    """A model to predict with: a stage's folder, its `model/`, or any model's folder or hub name.

    A model that was trained on several label sets answers with its first, unless `task` names the
    training task whose head to use. `labels` names the outputs of a classifier from elsewhere, in
    order. The precision `auto` is that of the model's stage, if it set one.
    """

    def __init__(
        self,
        model: str | Path,
        precision: Literal["auto", "bf16", "fp32"] = "auto",
        task: str | None = None,
        labels: Sequence[str] | None = None,
    ) -> None:
        self._name, self._precision = str(model), precision
        found = find_model(self._name, Runtime().cache)
        self._pretrained = pretrained = with_labels(self._name, found, _names(labels))
        self.kind, self._language = _kind_and_language(pretrained, task)
        trained = _as_trained(pretrained)
        self._lengths = trained.lengths or _longest(pretrained, self.kind)
        if not is_exported(found.config):  # a stage's model was checked at its launch
            longest = min(self.kind.max_length(self._lengths), _USUAL_LENGTH)
            check_model(self._name, pretrained, Use([self.kind.own_head], longest))
        self._model = FrozenModel(
            pretrained.folder,
            World(claim_device(), alone=True),
            trained.precision if precision == "auto" else precision,
        )
        self._prototypes: np.ndarray | None = None

    def predict(
        self, source: Source, abstain: bool = False, **reading: Any
    ) -> Iterator[dict[str, Any]]:
        """A record for each example, in order, with its `row` and `prediction`.

        A file is streamed, and `reading` takes a task's columns, quoting and language for it. The
        language decides how a DROP model reads numbers, and is by default the one that it was
        trained on. With `abstain`, a QA model may give an empty answer.
        """
        if self._prototypes is None and not self.kind.choose_head(self._model.description.heads):
            if self._pretrained.unnamed_outputs and (labels := reading.pop("labels", None)):
                named = Predictor(self._name, self._precision, labels=labels)
                yield from named.predict(source, abstain, **reading)
                return
            refuse_unnamed_outputs(self._name, self._pretrained)
            raise UserError(
                f"{self._name} has no trained head. Train it, or give it labelled rows as support"
            )
        language = reading.get("language") or self._language
        if self.kind.head == "reasoning" and not reading.get("language"):
            log.warning(
                "Reading numbers as they are written in %s. For other text, give its language",
                language or "en",
            )
        examples = (one for one in self._examples(source, False, reading) if not one.skip)
        for chunk in itertools.batched(examples, _CHUNK, strict=False):
            store = self._store(chunk, language)
            yield from self.kind.decode(self._outputs(store), store, abstain)

    def with_support(self, support: Source, **reading: Any) -> Self:
        """A predictor that classifies by the nearest prototype of a few rows, with no training.

        `support` is a file, or tuples of one or two texts and a label. They may have any labels.
        """
        if self.kind.head != "classifier":
            raise UserError(f"{self._name} answers questions, and prototypes need classes")
        if not isinstance(support, str | Path):
            support = list(support)
        adapted = copy.copy(self)
        if type(self.kind) in (NLI, Classification):  # a registered kind keeps its own labels
            adapted.kind = _kind_of_support(support, reading)
        examples = Examples().extend(adapted._examples(support, True, reading)).usable
        labels = adapted.kind.labels
        if missing := set(range(len(labels))) - {example.gold for example in examples}:
            raise UserError(f"the support set has no example of {labels[min(missing)]}")
        if len(labels) < 2:
            raise UserError("the support set needs two labels or more")
        store = adapted._store(examples)
        embeddings = self._model.encode(store, adapted.kind, exact=True).embeddings
        adapted._prototypes = class_means(embeddings, store.classes, len(labels))
        return adapted

    def _outputs(self, store: TokenStore) -> np.ndarray:
        if (prototypes := self._prototypes) is None:
            return self._model.outputs(store, self.kind)
        return self._model.classify(
            store, self.kind, lambda one: nearness(one.embeddings, prototypes)
        )

    def _store(self, examples: Sequence[Example], language: str | None = None) -> TokenStore:
        encoded = encode_examples(examples, self.kind, self._pretrained, self._lengths, language)
        return TokenStore.in_memory(encoded)

    def _examples(
        self, source: Source, with_gold: bool, reading: dict[str, Any]
    ) -> Iterator[Example]:
        if isinstance(source, str | Path):
            task = validate(Task, reading, str(source))
            examples = self.kind.read(Path(source), task, task.language, with_gold)
        else:
            examples = (_from_item(item, self.kind, with_gold) for item in source)
        for row, example in enumerate(examples, start=1):
            example.row = row
            yield example


def _names(labels: Any) -> list[str] | None:
    """`labels` as a list, from any of the ways in which a task may write it."""
    names = validate(ReadOptions, {"labels": labels}, "predict").labels
    if isinstance(names, dict):
        raise UserError("`labels` must list the names of the model's outputs, in their order")
    return names


def _as_trained(model: Pretrained) -> ModelDescription:
    """The model's description. Version 0.1.0 kept lengths and precision only in stage.json."""
    description, path = model.description, model.folder.resolve().parent / "stage.json"
    if description.lengths or not is_exported(model.config) or not exists(path):
        return description
    record = json.loads(path.read_bytes())
    recipe = record.get("stage", record)["recipe"]
    lengths = Lengths(**{name: recipe[name] for name in Lengths.model_fields})
    return description.model_copy(update={"lengths": lengths, "precision": recipe["precision"]})


def _longest(model: Pretrained, kind: TaskKind) -> Lengths:
    stated = load_tokenizer(model.folder).model_max_length
    longest = min(stated, model.max_length or _USUAL_LENGTH)
    return Lengths.model_validate({kind.length_setting: longest})


def _kind_and_language(model: Pretrained, task: str | None) -> tuple[TaskKind, str | None]:
    description = model.description
    if task is not None:
        seen = {one.name: one for one in description.history}
        if task not in seen:
            advice = suggestion(task, seen) if seen else "and it records no tasks"
            raise UserError(f"{model.folder} was not trained on '{task}', {advice}")
        return task_kind(seen[task].kind, seen[task].head.labels), seen[task].language
    language, heads = model.config.get("task_language"), description.heads
    if name := model.config.get("task_kind"):
        kind = task_kind(name)
        own_labels = heads and heads[0].type == kind.head and heads[0].name != kind.head_name
        return kind.with_labels(heads[0].labels if own_labels else ()), language
    if heads and heads[0].type == "span":
        return task_kind("qa"), language
    return _kind_with_labels(heads[0].labels if heads else NLI.labels), language


def _kind_with_labels(labels: Sequence[str]) -> TaskKind:
    head = Head(type="classifier", labels=tuple(labels)).name
    for nli_labels in (NLI.labels, TWO_LABELS):
        if head == Head(type="classifier", labels=nli_labels).name:
            return NLI().with_labels(nli_labels)
    return Classification().with_labels(labels)


def _kind_of_support(support: Source, reading: dict[str, Any]) -> TaskKind:
    if isinstance(support, str | Path):
        return task_for_file(Path(support), reading)[1]
    items = [list(item) for item in support if isinstance(item, Sized) and len(item) > 1]
    labels = {plain(item[-1]): str(item[-1]) for item in items}
    if all(len(item) == 3 for item in items) and labels.keys() <= LABEL_OF.keys():
        two = any(LABEL_OF[label] == "not_entailment" for label in labels)
        return NLI().with_labels(TWO_LABELS if two else ())
    return Classification().with_labels([labels[label] for label in sorted(labels)])


def _from_item(item: str | Sequence[str], kind: TaskKind, with_gold: bool) -> Example:
    takes_one_text = isinstance(kind, Classification) and not isinstance(kind, NLI)
    parts = list(item) if isinstance(item, Iterable) and not isinstance(item, str) else [item]
    texts = (parts[:-1] if with_gold else parts)[:2]
    if len(texts) < (1 if takes_one_text else 2) or not all(isinstance(x, str) for x in texts):
        expected = "one or two texts" if takes_one_text else "two texts"
        if with_gold:
            expected += " and a label"
        raise UserError(f"expected {expected}, and got {item!r:.80}")
    if isinstance(kind, Classification):  # as its reader does
        texts = [text.strip() for text in texts]
    example = Example(texts[0], texts[1] if len(texts) > 1 else "")
    if with_gold:
        labelled = (
            kind if isinstance(kind, Classification) else Classification().with_labels(kind.labels)
        )
        example.gold = labelled.label_number(parts[-1])
    return example
