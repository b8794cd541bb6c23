"""The model that is being evaluated, with its cached encodings and predictions."""

import functools
from pathlib import Path

from metalearn.config.settings import Runtime
from metalearn.data.store import TokenStore
from metalearn.engine.signals import StopRequest
from metalearn.engine.world import World
from metalearn.errors import Interrupted, UserError
from metalearn.evaluation.frozen import Encoding, FrozenModel
from metalearn.evaluation.records import Predictions
from metalearn.files import digest
from metalearn.model.pretrained import find_model
from metalearn.tasks.prepared import TaskData


class Subject:
    """A model under evaluation. It encodes each split once, however many evaluations read it."""

    def __init__(
        self, folder: Path, model_digest: str, runtime: Runtime, world: World, stop: StopRequest
    ) -> None:
        self.folder, self.digest = folder, model_digest
        self.runtime, self.world, self.stop = runtime, world, stop
        self._task = ""
        self._encodings: dict[str, Encoding] = {}
        self._predictions: dict[str, Predictions] = {}
        self.frozen = functools.cache(
            lambda precision: FrozenModel(folder, world, precision, runtime.kernels)
        )

    def check_for_stop(self) -> None:
        """Call on every rank, between pieces of work."""
        if self.world.any(bool(self.stop)):
            raise Interrupted("Stopped while evaluating. The finished evaluations are kept")

    def require_unchanged(self) -> None:
        """Call before publishing a result: the model is read again for each way to adapt."""
        if find_model(str(self.folder), self.runtime.cache).digest != self.digest:
            raise UserError(f"the files in {self.folder} changed while it was being evaluated")

    def encoding(self, data: TaskData, split: str, precision: str) -> Encoding:
        key, store = self._look_up(data, split, precision)
        if key not in self._encodings:
            self._encodings[key] = self.frozen(precision).encode(store, data.kind)
        return self._encodings[key]

    def predictions(self, data: TaskData, split: str, precision: str) -> Predictions:
        """Predict a split with the model's own head or, if it has none, with a random one."""
        key, store = self._look_up(data, split, precision)
        kind = data.kind
        if key not in self._predictions:
            model, encoding = self.frozen(precision), None
            if not kind.choose_head(model.description.heads):
                kernels = self.runtime.kernels
                model = FrozenModel(self.folder, self.world, precision, kernels, kind.own_head)
            elif kind.head == "classifier":
                encoding = self.encoding(data, split, precision)
            self._predictions[key] = kind.decode(model.outputs(store, kind, encoding), store)
        return self._predictions[key]

    def _look_up(self, data: TaskData, split: str, precision: str) -> tuple[str, TokenStore]:
        if data.name != self._task:  # tasks come one by one, so memory holds only the present one
            self._task, self._encodings, self._predictions = data.name, {}, {}
        identity = [data.only(split).identity(), data.held_out.get(split), precision]
        return digest(identity), data.store(split)
