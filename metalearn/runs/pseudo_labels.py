"""Before a `distill` stage trains: from its unlabelled rows to the rows that it learns from."""

import functools
import logging
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from metalearn.config.settings import Runtime
from metalearn.data import store
from metalearn.data.examples import Example, Examples, Text, reasons_text
from metalearn.data.holdout import example_key
from metalearn.engine.signals import StopRequest
from metalearn.errors import UserError
from metalearn.evaluation.records import Predictions
from metalearn.evaluation.teacher import Teacher
from metalearn.files import digest
from metalearn.methods.distill import DistillSettings
from metalearn.model.pretrained import Pretrained, find_model
from metalearn.paths import exists
from metalearn.runs.locks import holding
from metalearn.tasks.base import TaskKind
from metalearn.tasks.more_pairs import fresh_pairs, swapped_pairs
from metalearn.tasks.prepared import TaskData, open_store
from metalearn.tasks.swaps import RULE_VERSION, swapped_facts
from metalearn.tasks.tokenising import encode_examples
from metalearn.training.stage import Stage
lazy from metalearn.engine.world import World

log = logging.getLogger(__name__)


def with_teacher_labels(
    stage: Stage, start: Path, runtime: Runtime, world: World, stop: StopRequest
) -> Stage:
    """Return the stage with its `taught` rows, which are made unless the cache has them."""
    settings = stage.recipe.distillation()
    assert settings and stage.teacher
    student = find_model(str(start), runtime.cache)
    model = find_model(str(stage.teacher.folder or start), runtime.cache)
    teacher, taught = Teacher(model, stage.recipe, runtime, world, stop), {}
    if stage.teacher.digest not in (None, teacher.digest):
        raise UserError(f"the files in {model.folder} have changed since the launch. Launch again")
    held_out = [store.store_facts(folder)["digest"] for folder in stage.teacher.held_out]
    for name in stage.unlabelled_tasks:
        key = digest([store.FORMAT, RULE_VERSION, stage.name, name, teacher.digest, held_out])
        taught[name] = runtime.cache / "tokens" / key[:24]
        if not world.on_leader(functools.partial(exists, taught[name])):
            labels = _PseudoLabels(stage, stage.data[name], settings)
            groups = world.on_leader(labels.texts)
            # The seeds of a grid may start together, and only one of them need run the teacher.
            lock = teacher.folder / "locks" / digest(groups[0])[:24]
            with holding(lock, f"the teacher of {name}", world, stop):
                records = [one for texts in groups for one in teacher.predict(labels.task, texts)]
            texts = [text for texts in groups for text in texts]
            world.on_leader(functools.partial(labels.write, texts, records, student, taught[name]))
    return stage.model_copy(update={"taught": taught})


class _PseudoLabels:
    """What a teacher is asked about one task, and what the student is shown of its answers."""

    def __init__(self, stage: Stage, task: TaskData, settings: DistillSettings) -> None:
        self.task, self._kind, self._settings, self._stage = task, task.kind, settings, stage
        assert stage.teacher
        stores = map(open_store, stage.teacher.held_out)
        self._held_out = {
            key for one in stores if one.keys is not None for key in one.keys.tolist()
        }

    def texts(self) -> list[list[Text]]:
        """The files' rows and each sort of new pair, apart, so that each is cached by itself."""
        task, kind, settings = self.task, self._kind, self._settings
        rows = list(dict.fromkeys(task.texts("unlabelled", task.store("unlabelled"))))
        takes_one_text = bool(kind.labels) and not kind.needs_pairs
        groups = [[text for text in rows if takes_one_text or all(map(str.strip, text))]]
        known = set(rows)
        has_pairs = kind.needs_pairs or (takes_one_text and any(second for _, second in rows))
        ways = {fresh_pairs: settings.fresh_pairs, swapped_pairs: settings.swapped_pairs}
        for make, per_row in ways.items():
            if per_row:
                made = make(rows, per_row) if has_pairs else []
                groups.append([one for one in made if one not in known and self._is_allowed(one)])
                known.update(made)
                log.info(f"{task.name}: {make.__name__} made {len(groups[-1]):,} more rows")
        return groups

    def write(
        self, texts: Sequence[Text], records: Predictions, student: Pretrained, folder: Path
    ) -> None:
        """Tokenise the rows that the teacher is confident of, with its labels, into `folder`."""
        kind, task, recipe = self._kind, self.task, self._stage.recipe
        labelled = [
            Example(*text, kind.as_gold(record))
            for text, record in zip(texts, records, strict=True)
        ]
        classes = list(map(kind.gold_class, labelled))
        share = self._settings.kept_share(kind)
        kept = most_confident(classes, list(map(_confidence, records)), share)
        examples = Examples().extend(labelled[number] for number in kept)
        if task.task.swap_facts:
            swapped = swapped_facts(list(examples.usable))
            examples.extend(one for one in swapped if self._is_allowed(one.text))
        if not examples:
            raise UserError(f"the unlabelled rows of {task.name} give no pair of texts")
        encoded = encode_examples(examples.usable, kind, student, recipe.lengths(), task.language)
        if encoded.arrays["classes"].max() < 0:
            raise UserError(f"the model can give none of the teacher's answers for {task.name}")
        if kind.takes_soft_labels:
            targets = encoded.arrays["classes"][:, None] == np.arange(len(kind.labels))
            encoded.arrays["targets"] = targets = targets.astype(np.float32)
            temperature = self._settings.chosen_temperature
            targets[: len(kept)] = soft_labels([records[one] for one in kept], kind, temperature)
        by_rule = (
            f", and {len(examples) - len(kept):,} swapped pairs" if task.task.swap_facts else ""
        )
        log.info(
            f"{task.name}: the teacher gave {reasons_text(Counter(classes))}. "
            f"The student learns from {len(kept):,} of those{by_rule}"
        )
        store.write_store(folder, encoded, {})

    def _is_allowed(self, text: Text) -> bool:
        """A new pair can happen to be a dev or test row."""
        return example_key(*text) not in self._held_out


def most_confident(classes: Sequence[str], confidences: Sequence[float], share: float) -> list[int]:
    """The numbers of the most confident `share` of each class's rows, in order.

    The classes keep the proportions that the teacher found. One cut-off for all would favour the
    easy classes, and equal quotas would assume that they are balanced.
    """
    by_class = defaultdict[str, list[int]](list)
    for number in sorted(range(len(classes)), key=lambda number: -confidences[number]):
        by_class[classes[number]].append(number)
    return sorted(one for rows in by_class.values() for one in rows[: math.ceil(share * len(rows))])


def soft_labels(records: Predictions, kind: TaskKind, temperature: float) -> np.ndarray:
    """softmax(logits / temperature), from the records' probabilities."""
    chances = np.array([[one["probabilities"][label] for label in kind.labels] for one in records])
    odds = (chances / chances.max(1, keepdims=True)) ** (1 / temperature)
    return odds / odds.sum(1, keepdims=True)


def _confidence(record: dict[str, Any]) -> float:
    if "probabilities" in record:
        return float(max(record["probabilities"].values()))
    return float(record["confidence"])
