"""Running a model over whole splits, with the batches divided between all ranks."""

import copy
import functools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from metalearn.data.corpus import Batch, Corpus
from metalearn.engine.close_calls import settle, try_int8
from metalearn.engine.sharded import ShardedWeights
from metalearn.engine.world import World
from metalearn.errors import NotANumber
from metalearn.model.copies import for_scoring
from metalearn.model.kernels.int8 import has_fast_int8, quantise, time_saved
from metalearn.model.network import Network, Weights
from metalearn.model.transfer import to_device
from metalearn.tasks.base import TaskKind

_BATCH_TOKENS = {"cpu": 2048, "cuda": 32768}
_CALIBRATION_TOKENS = 1024
# int8 must save the time of this many rows and tokens: twice what its calibration and trial cost.
_ROWS_TO_SAVE, _TOKENS_TO_SAVE = 160, 3000


def batches(corpus: Corpus, examples: np.ndarray, device: torch.device) -> list[np.ndarray]:
    """Places in `examples`, cut into batches of similar lengths."""
    longest_first = np.argsort(-corpus.lengths[examples], kind="stable")
    batch_of = corpus.lengths[examples[longest_first]].cumsum() // _BATCH_TOKENS[device.type]
    return np.split(longest_first, np.flatnonzero(np.diff(batch_of)) + 1)


@torch.no_grad()
def over_batches(
    function: Callable[[Batch], Tensor],
    corpus: Corpus,
    examples: np.ndarray,
    world: World,
    in_lockstep: bool = False,
) -> np.ndarray:
    """The row that `function` gives for each example.

    Batches are cut before they go to ranks, so no result depends on the number of ranks. With
    `in_lockstep`, every rank calls `function` equally often, as sharded weights need.
    """
    cut = batches(corpus, examples, world.device)
    mine = cut[world.rank :: world.size]
    results = [function(corpus.batch(examples[places])) for places in mine]
    if in_lockstep and len(mine) * world.size < len(cut):
        function(corpus.batch(examples[cut[-1][-1:]]))
    outputs = torch.zeros(len(examples), world.on_leader(lambda: results[0].shape[1]))
    if mine:
        outputs[np.concatenate(mine)] = torch.cat(results).float().cpu()
    world.sum(outputs)
    if not (outputs < torch.inf).all():  # minus infinity marks an impossible answer
        raise NotANumber("the model's outputs are not numbers: its weights are broken")
    return outputs.numpy()


@dataclass(frozen=True)
class Scorer:
    """Scores with copies of the model that no engine has touched, and so alike under every one."""

    skeleton: Network
    """The network, without its weights."""
    world: World
    dtype: torch.dtype
    allows_int8: bool = False
    """Whether int8 may stand in for fp32. It may not if the user chose the precision."""

    def of(self, weights: Weights) -> ScoredModel:
        return ScoredModel(self, weights)


class ScoredModel:
    """One set of weights, ready to run in the scorer's precision, in fp32 or in int8."""

    def __init__(self, scorer: Scorer, weights: Weights) -> None:
        self.scorer, self.weights = scorer, weights
        self.rows_run = Counter[torch.dtype]()
        """How many sequences have run in each precision."""
        self._is_sharded = isinstance(weights, ShardedWeights)
        if isinstance(weights, ShardedWeights):
            self._new_copy = functools.partial(weights.for_scoring, scorer.skeleton)
        else:
            device = scorer.world.device
            self._new_copy = functools.partial(for_scoring, scorer.skeleton, weights, device=device)
        self._copy: Callable[[torch.dtype], Network] = functools.cache(self._new_copy)
        self._dtype = scorer.dtype

    def run(
        self,
        function: Callable[[Network, Batch], Tensor],
        corpus: Corpus,
        examples: np.ndarray | None = None,
        exact: bool = False,
    ) -> np.ndarray:
        """The row that `function` gives for each example, or for all. `exact` runs in fp32."""
        dtype = torch.float32 if exact else self._dtype
        examples = np.arange(len(corpus)) if examples is None else examples
        self.rows_run[dtype] += len(examples)
        of_batch = functools.partial(function, self._copy(dtype))
        try:
            return over_batches(of_batch, corpus, examples, self.scorer.world, self._is_sharded)
        except NotANumber:
            if dtype != torch.float16:
                raise
        return self.run(function, corpus, examples, exact=True)  # some models overflow fp16

    def outputs(
        self, corpus: Corpus, kind: TaskKind, examples: np.ndarray | None = None
    ) -> np.ndarray:
        """What `kind.decode` takes, for these sequences or for all.

        Close calls are settled where a classifier runs in int8, and not where it runs in 16 bits.
        """

        def summarise(network: Network, batch: Batch) -> Tensor:
            _, logits = network(batch, kind.head_name)
            return kind.summarise(logits, to_device(batch.targets, logits.device))

        if kind.head == "classifier" and examples is None and self._dtype == torch.float32:
            return self.classify(corpus, lambda model, rows: model.run(summarise, corpus, rows))
        return self.run(summarise, corpus, examples)

    def classify(
        self,
        corpus: Corpus,
        logits_of: Callable[[Self, np.ndarray], np.ndarray],
        rough: np.ndarray | None = None,
    ) -> np.ndarray:
        """Logits for the whole corpus that predict as fp32 would, in the quickest way.

        `logits_of` takes this model in some precision, and the numbers of the rows to run. `rough`
        is what it gives for all rows in the scorer's precision, if the caller has that already.
        """
        in_fp32 = functools.partial(logits_of, self._running_in(torch.float32))
        if rough is None and (saving := self._int8_saving(corpus)):
            shuffled = np.random.default_rng(0).permutation(len(corpus))
            int8 = self._in_int8(corpus, shuffled[::-1])  # calibrated on other rows than it tries
            return try_int8(shuffled, functools.partial(logits_of, int8), in_fp32, saving)
        logits = logits_of(self, np.arange(len(corpus))) if rough is None else rough
        return logits if self._dtype == torch.float32 else settle(logits, in_fp32)

    def _int8_saving(self, corpus: Corpus) -> float:
        """The share of fp32's time that int8 saves on a row, or 0 if it is not to be tried."""
        scorer = self.scorer
        stands_in = (scorer.world.device.type, self._dtype) == ("cpu", torch.float32)
        # Under ZeRO 3 no rank may hold all the weights, as an int8 copy would.
        if not (scorer.allows_int8 and stands_in) or self._is_sharded:
            return 0.0
        saving = time_saved(scorer.skeleton.hf_model.base_model)
        if saving * len(corpus) < _ROWS_TO_SAVE or saving * corpus.lengths.sum() < _TOKENS_TO_SAVE:
            return 0.0
        return 0.0 if scorer.world.any(not has_fast_int8()) else saving

    @torch.no_grad()
    def _in_int8(self, corpus: Corpus, examples: np.ndarray) -> Self:
        """Every rank calibrates its own copy, on the same first few of `examples`."""
        network = self._new_copy(torch.float32)
        quantise(network.hf_model.base_model)
        count = 1 + corpus.lengths[examples].cumsum().searchsorted(_CALIBRATION_TOKENS)
        network.backbone.last_states(corpus.batch(examples[:count]))
        model = self._running_in(torch.int8)
        model._copy = lambda dtype: network if dtype == torch.int8 else self._copy(dtype)
        return model

    def _running_in(self, dtype: torch.dtype) -> Self:
        model = copy.copy(self)
        model._dtype = dtype
        return model


def class_means(embeddings: np.ndarray, classes: np.ndarray, count: int) -> np.ndarray:
    """Eq. 4: the prototype of each of `count` classes."""
    return np.stack([embeddings[classes == label].mean(0) for label in range(count)])
