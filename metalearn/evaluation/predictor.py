"""Predictions for new text, from a trained model."""

import copy
import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np

from metalearn.config.documents import validate
from metalearn.config.settings import Lengths, Runtime, Task
from metalearn.data.corpus import Corpus
from metalearn.data.examples import Example, Examples
from metalearn.data.store import TokenStore
from metalearn.engine.scoring import Scorer
from metalearn.engine.world import World, claim_device, resolve_precision
from metalearn.errors import UserError
from metalearn.model.loading import load_model
from metalearn.model.network import Network, with_prototypes
from metalearn.model.pretrained import find_model, load_tokenizer
from metalearn.paths import exists
from metalearn.runs.folders import StageFolder
from metalearn.tasks import task_kind
from metalearn.tasks.nli import NLI

log = logging.getLogger(__name__)

Source = str | Path | Iterable[Sequence[str]]
"""A file, or the examples themselves: (premise, hypothesis) or (question, passage), with a label where needed."""
_CHUNK = 2048


class Predictor:
    """A model to predict with: a stage's folder, its `model/`, or any NLI or QA model's folder or hub name."""

    def __init__(
        self, model: str | Path, precision: Literal["auto", "bf16", "fp32"] = "auto"
    ) -> None:
        if exists(Path(model, "result.json")):
            model = StageFolder.find(model).model
            if not exists(model):
                raise UserError(f"{model} was deleted, as its grid's keep_models asks")
        pretrained = find_model(str(model), Runtime().cache)
        config = pretrained.config
        answers = any(
            name.endswith("ForQuestionAnswering") for name in config.get("architectures") or []
        )
        self.kind = task_kind(config.get("task_kind") or ("qa" if answers else "nli"))
        labels = sorted(label.lower() for label in config.get("id2label", {}).values())
        self._name, self._language = model, config.get("task_language")
        self._has_head = self.kind.head != "classifier" or labels == sorted(NLI.labels)
        self._tokenizer = load_tokenizer(pretrained.folder, pretrained.tokenizer_digest)
        longest = min(self._tokenizer.model_max_length, pretrained.max_length or 512)
        self._lengths = Lengths.model_validate({self.kind.length_setting: longest})
        hf_model = load_model(
            pretrained.folder, NLI.labels, dropout=0.0, seed=0, heads=[self.kind.head]
        )
        world = World(claim_device(), alone=True)
        network = Network(hf_model)
        self._model = Scorer(network.skeleton(), world, resolve_precision(precision, world)).of(
            network.weights()
        )

    def predict(
        self, source: Source, abstain: bool = False, **reading: Any
    ) -> Iterator[dict[str, Any]]:
        """A record for each example, in order, with its `row` and `prediction`. A file is streamed.

        With `abstain`, a QA model may give an empty answer. `reading` takes a task's columns, quoting and language.
        The language decides how a DROP model reads numbers. By default it is the one that the model was trained for.
        """
        if not self._has_head:
            raise UserError(
                f"{self._name} has no NLI or QA head. Train it, or give it labelled pairs as support"
            )
        examples = (
            example for example in self._examples(source, False, reading) if not example.skip
        )
        language = reading.get("language") or self._language
        if self.kind.head == "reasoning" and not reading.get("language"):
            log.warning(
                "Reading numbers as they are written in %s. For other text, give its language",
                language or "en",
            )
        for chunk in itertools.batched(examples, _CHUNK, strict=False):
            store = self._store(chunk, language)
            yield from self.kind.decode(
                self._model.settled_outputs(Corpus({"input": store}), self.kind), store, abstain
            )

    def with_support(self, support: Source, **reading: Any) -> Self:
        """A predictor that classifies by the nearest prototype of a few labelled pairs, with no training."""
        if not self.kind.labels:
            raise UserError(f"{self._name} answers questions, and prototypes need classes")
        examples = Examples().extend(self._examples(support, True, reading)).usable
        for label in sorted(set(range(len(NLI.labels))) - {example.gold for example in examples}):
            raise UserError(f"the support set has no example of {NLI.labels[label]}")
        corpus, scorer = Corpus({"support": self._store(examples)}), self._model.scorer
        prototypes = self._model.prototypes(corpus, np.arange(len(corpus)), len(NLI.labels))
        adapted = copy.copy(self)
        adapted._model = scorer.of(
            with_prototypes(self._model.weights, scorer.skeleton.output_layer, prototypes)
        )
        adapted._has_head = True
        return adapted

    def _store(self, examples: Sequence[Example], language: str | None = None) -> TokenStore:
        return TokenStore.in_memory(
            self.kind.encode(examples, self._tokenizer, self._lengths, language)
        )

    def _examples(
        self, source: Source, with_gold: bool, reading: dict[str, Any]
    ) -> Iterator[Example]:
        if isinstance(source, str | Path):
            task = validate(Task, reading, str(source))
            examples = self.kind.read(Path(source), task, task.language, with_gold)
        else:
            examples = (_from_tuple(item, with_gold) for item in source)
        for row, example in enumerate(examples, start=1):
            example.row = row
            yield example


def _from_tuple(item: Sequence[str], with_gold: bool) -> Example:
    if isinstance(item, str) or not isinstance(item, Sequence) or len(item) < 2 + with_gold:
        raise UserError(f"expected two texts{' and a label' * with_gold}, and got {item!r:.80}")
    return Example(item[0], item[1], NLI().label_number(item[2]) if with_gold else None)
