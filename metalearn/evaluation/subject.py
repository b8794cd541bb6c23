"""The model that is being evaluated, with its cached encodings and predictions."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from metalearn.config.settings import Runtime
from metalearn.data.store import TokenStore
from metalearn.engine.signals import StopRequest
from metalearn.engine.world import World
from metalearn.errors import Interrupted, UserError
from metalearn.evaluation.frozen import Encoding, FrozenModel
from metalearn.evaluation.records import Predictions
from metalearn.evaluation.request import TaskRequest
from metalearn.files import digest
from metalearn.model.pretrained import find_model
lazy from metalearn.evaluation.feature_maker import FeatureMaker
lazy from metalearn.ridge.features import Features
lazy from metalearn.ridge.head import logits_from_names


class Subject:
    """A model under evaluation. It encodes each split once, however many evaluations read it."""

    def __init__(
        self, folder: Path, model_digest: str, runtime: Runtime, world: World, stop: StopRequest
    ) -> None:
        self.folder, self.digest = folder, model_digest
        self.runtime, self.world, self.stop = runtime, world, stop
        self._task = ""
        self._made: dict[str, Any] = {}
        sharded = runtime.parallel.zero == 3 and world.size > 1
        self._load = functools.partial(
            FrozenModel, folder, world, kernels=runtime.kernels, sharded=sharded
        )
        self.frozen = functools.cache(self._load)

    def check_for_stop(self) -> None:
        """Call on every rank, between pieces of work."""
        if self.world.any(bool(self.stop)):
            raise Interrupted("Stopped while evaluating. The finished evaluations are kept")

    def require_unchanged(self) -> None:
        """Call before publishing a result: the model is read again for each way to adapt."""
        if find_model(str(self.folder), self.runtime.cache).digest != self.digest:
            raise UserError(f"the files in {self.folder} changed while it was being evaluated")

    def encoding(self, request: TaskRequest, split: str, store: TokenStore) -> Encoding:
        """Encode `store`, which is a split or some of its rows."""
        model = self.frozen(request.precision)
        with_layers = _has_shots(request)
        encode = functools.partial(model.encode, store, request.data.kind, with_layers=with_layers)
        return self._once(request, ["encoding", store.rows.tolist(), with_layers], split, encode)

    def feature_maker(self, request: TaskRequest) -> FeatureMaker:
        return FeatureMaker(self.frozen(request.precision), request.data.kind, request.lengths)

    def features(
        self, request: TaskRequest, split: str, store: TokenStore, are_pairs: bool
    ) -> Features:
        """What the ridge head knows of `store`, which is a split or some of its rows."""

        def make() -> Features:
            texts, encoding = request.data.texts(split, store), self.encoding(request, split, store)
            return self.feature_maker(request).features(store, texts, are_pairs, encoding)

        return self._once(request, ["features", store.rows.tolist(), are_pairs], split, make)

    def predictions(self, request: TaskRequest, split: str) -> Predictions:
        """Predict a split with the model's head, or else the labels' names, or a random head."""
        kind, store = request.data.kind, request.data.store(split)

        def outputs() -> np.ndarray:
            model = self.frozen(request.precision)
            if kind.choose_head(model.description.heads):
                is_encoded = kind.head == "classifier" and _has_shots(request)
                encoding = self.encoding(request, split, store) if is_encoded else None
                return model.outputs(store, kind, encoding)
            if kind.has_telling_names:
                features = self.features(request, split, store, are_pairs=False)
                return logits_from_names(features, self.feature_maker(request).names()).numpy()
            return self._load(request.precision, new_head=kind.own_head).outputs(store, kind)

        return self._once(request, ["predictions"], split, lambda: kind.decode(outputs(), store))

    def _once[T](
        self, request: TaskRequest, what: list[Any], split: str, make: Callable[[], T]
    ) -> T:
        data = request.data
        if data.name != self._task:  # tasks come one by one, so memory holds only the present one
            self._task, self._made = data.name, {}
        key = digest(
            [what, data.only(split).identity(), data.held_out.get(split), request.precision]
        )
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]


def _has_shots(request: TaskRequest) -> bool:
    return any(one.shots for one in request.evaluations.values())
