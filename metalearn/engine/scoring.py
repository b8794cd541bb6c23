"""Running a model over whole splits, shared between all ranks."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from metalearn.data.corpus import Batch, Corpus
from metalearn.engine.world import World
from metalearn.model.network import Network, Weights
from metalearn.model.transfer import to_device
from metalearn.tasks.base import TaskKind

_BATCH_TOKENS = {"cpu": 2048, "cuda": 32768}
_FIRST_CLOSE_CALLS = 32
_SAFETY_FACTOR = 1.5


def batches(corpus: Corpus, examples: np.ndarray, device: torch.device) -> list[np.ndarray]:
    """Places in `examples`, cut into batches of similar lengths."""
    longest_first = np.argsort(-corpus.lengths[examples], kind="stable")
    batch_of = corpus.lengths[examples[longest_first]].cumsum() // _BATCH_TOKENS[device.type]
    return np.split(longest_first, np.flatnonzero(np.diff(batch_of)) + 1)


@torch.no_grad()
def over_batches(
    function: Callable[[Batch], Tensor], corpus: Corpus, examples: np.ndarray, world: World
) -> np.ndarray:
    """A row for each example. Batches are cut before they are dealt, so no result depends on the number of ranks."""
    mine = batches(corpus, examples, world.device)[world.rank :: world.size]
    results = [function(corpus.batch(examples[places])) for places in mine]
    outputs = torch.zeros(len(examples), world.on_leader(lambda: results[0].shape[1]))
    if mine:
        outputs[np.concatenate(mine)] = torch.cat(results).float().cpu()
    return world.sum(outputs).numpy()


@dataclass(frozen=True)
class Scorer:
    """Scores with plain copies of the model, so that scoring is the same under every engine."""

    skeleton: Network
    world: World
    dtype: torch.dtype

    def of(self, weights: Weights) -> ScoredModel:
        return ScoredModel(self, weights)


class ScoredModel:
    def __init__(self, scorer: Scorer, weights: Weights) -> None:
        self.scorer, self.weights = scorer, weights
        self._copy = functools.cache(
            lambda dtype: scorer.skeleton.with_weights(weights, dtype, scorer.world.device)
        )

    def prototypes(self, corpus: Corpus, examples: np.ndarray, classes: int) -> Tensor:
        """Eq. 4: the mean embedding of each class. In fp32, because every prediction rests on these few."""
        embeddings = over_batches(
            lambda batch: self._copy(torch.float32)(batch)[0], corpus, examples, self.scorer.world
        )
        return torch.from_numpy(
            np.stack([embeddings[corpus.classes[examples] == c].mean(0) for c in range(classes)])
        )

    def outputs(self, corpus: Corpus, kind: TaskKind) -> np.ndarray:
        return self._outputs(self._copy(self.scorer.dtype), corpus, np.arange(len(corpus)), kind)

    def settled_outputs(self, corpus: Corpus, kind: TaskKind) -> np.ndarray:
        """For a classifier, logits that give fp32's predictions while most rows run in bf16 alone.

        The closest calls are run again in fp32, until every call left has a margin well above the largest
        error that this has shown.
        """
        logits = self.outputs(corpus, kind)
        if self.scorer.dtype == torch.float32 or not kind.labels:
            return logits
        margins = np.ptp(np.sort(logits)[:, -2:], axis=1)
        closest = np.argsort(margins, kind="stable")
        settled, doubtful, largest_error = 0, min(_FIRST_CLOSE_CALLS, len(corpus)), 0.0
        while settled < doubtful:
            examples = closest[settled:doubtful]
            corrected = self._outputs(self._copy(torch.float32), corpus, examples, kind)
            largest_error = max(largest_error, np.ptp(corrected - logits[examples], axis=1).max())
            logits[examples] = corrected
            settled, doubtful = doubtful, int(np.sum(margins <= _SAFETY_FACTOR * largest_error))
        return logits

    def _outputs(
        self, network: Network, corpus: Corpus, examples: np.ndarray, kind: TaskKind
    ) -> np.ndarray:
        def summarise(batch: Batch) -> Tensor:
            _, logits = network(batch, kind.head)
            return kind.summarise(logits, to_device(batch.targets, logits.device))

        return over_batches(summarise, corpus, examples, self.scorer.world)
