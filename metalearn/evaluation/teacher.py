"""A teacher's predictions for unlabelled texts, each made once and kept in the cache."""

import functools
import itertools
import json
import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from metalearn.config.settings import ModelSettings, Runtime
from metalearn.data.examples import Example, Text
from metalearn.data.store import TokenStore
from metalearn.engine.signals import StopRequest
from metalearn.errors import Interrupted
from metalearn.evaluation.fitted import HEAD_FILE, RECORD_FILE, fitted_logits, load_fitted
from metalearn.evaluation.records import Predictions
from metalearn.files import digest, file_digest, write_text
from metalearn.model.hub import files_like
from metalearn.model.pretrained import Pretrained
from metalearn.paths import exists
from metalearn.tasks.base import TaskKind
from metalearn.tasks.prepared import TaskData, open_store
from metalearn.tasks.qa.kind import has_unanswerable
from metalearn.tasks.tokenising import encode_examples
from metalearn.user_code import code_digest
lazy from metalearn.engine.world import World
lazy from metalearn.evaluation.feature_maker import FeatureMaker
lazy from metalearn.evaluation.frozen import FrozenModel
lazy from metalearn.ridge.head import logits_from_names

log = logging.getLogger(__name__)

# Raise this when a change in the code gives other predictions for the same teacher and texts.
_VERSION = 1
_CHUNK = 2048


def teacher_digest(model: Pretrained) -> str:
    """Names a teacher by its content, with the head that `fit` may have given it."""
    added = [file_digest(path) for path in files_like(model.folder, (RECORD_FILE, HEAD_FILE))]
    return digest([model.digest, model.tokenizer_digest, added])


class Teacher:
    """Runs on all ranks. Its model is loaded only for texts that the cache does not have."""

    def __init__(
        self,
        model: Pretrained,
        settings: ModelSettings,
        runtime: Runtime,
        world: World,
        stop: StopRequest,
    ) -> None:
        self._pretrained, self._settings = model, settings
        self._runtime, self._world, self._stop = runtime, world, stop
        self.digest = world.on_leader(lambda: teacher_digest(model))
        self.folder = runtime.cache / "teachers" / self.digest[:24]
        """Where its predictions are kept."""

    def predict(self, task: TaskData, texts: Sequence[Text]) -> Predictions:
        """A record for each text. Each chunk is a file, so that a stopped job carries on."""
        records: Predictions = []
        # It may find no answer only if the task's labelled rows show that some questions have none.
        abstain = any(has_unanswerable(open_store(one.store)) for one in task.splits.values())
        for chunk in itertools.batched(texts, _CHUNK, strict=False):
            path = self._path(task, chunk, abstain)
            if not self._world.on_leader(functools.partial(exists, path)):
                if self._world.any(bool(self._stop)):
                    raise Interrupted("Stopped while the teacher was labelling. Its work is kept")
                first, last = len(records) + 1, len(records) + len(chunk)
                log.info(f"{task.name}: labelling rows {first:,} to {last:,} of {len(texts):,}")
                text = json.dumps(self._records(task, chunk, abstain))
                self._world.on_leader(functools.partial(write_text, path, text))
            records += json.loads(self._world.on_leader(path.read_bytes))
        return records

    def _path(self, task: TaskData, texts: Sequence[Text], abstain: bool) -> Path:
        kind, settings = task.kind, self._settings
        reading = [kind.name, code_digest(type(kind)) or kind.version, kind.labels, task.language]
        running = [settings.lengths().model_dump(), settings.precision, abstain]
        return self.folder / f"{digest([_VERSION, reading, running, texts])[:24]}.json"

    @functools.cached_property
    def _model(self) -> FrozenModel:
        runtime, world = self._runtime, self._world
        return FrozenModel(
            self._pretrained.folder,
            world,
            self._settings.precision,
            runtime.kernels,
            sharded=runtime.parallel.zero == 3 and world.size > 1,
        )

    def _records(self, task: TaskData, texts: Sequence[Text], abstain: bool) -> Predictions:
        examples = [Example(*text, row=row) for row, text in enumerate(texts, start=1)]
        kind, lengths = task.kind, self._settings.lengths()
        encoded = encode_examples(examples, kind, self._pretrained, lengths, task.language)
        store = TokenStore.in_memory(encoded)
        return kind.decode(self._outputs(kind, store, texts), store, abstain)

    def _outputs(self, kind: TaskKind, store: TokenStore, texts: Sequence[Text]) -> np.ndarray:
        """From the head that `fit` made, or else the model's own, or else the labels' names."""
        model, lengths = self._model, self._settings.lengths()
        fitted, ridge_head = load_fitted(model.folder)
        if fitted:
            maker = FeatureMaker(model, fitted.task_kind, lengths)
            logits = fitted_logits(fitted, ridge_head, maker, store, texts)
            return kind.outputs_of_head(logits, fitted.task_kind.own_head)
        if kind.choose_head(model.description.heads):
            return model.outputs(store, kind)
        maker = FeatureMaker(model, kind, lengths)
        from_names = functools.partial(logits_from_names, names=maker.names())
        return maker.classify(from_names, False, store, texts)
