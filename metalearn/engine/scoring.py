"""Running a model over whole splits, shared between all ranks."""

import numpy as np
import torch

from metalearn.data.corpus import Corpus
from metalearn.engine.world import World
from metalearn.model.network import Network, Weights

_BATCH_TOKENS = {"cpu": 2048, "cuda": 32768}
_FIRST_CLOSE_CALLS = 32
_SAFETY_FACTOR = 3


class Scorer:
    """Works on a plain copy of the model, so that scoring is the same under every engine."""

    def __init__(self, skeleton: Network, world: World, dtype: torch.dtype) -> None:
        self.skeleton, self._world, self._dtype = skeleton, world, dtype

    def logits(self, weights: Weights, corpus: Corpus) -> np.ndarray:
        return self._run(self._network(weights, self._dtype), corpus, np.arange(len(corpus)))

    def embeddings(self, weights: Weights, corpus: Corpus, examples: np.ndarray) -> np.ndarray:
        return self._run(self._network(weights, self._dtype), corpus, examples, embed=True)

    def settled_logits(self, weights: Weights, corpus: Corpus) -> np.ndarray:
        """Logits that give fp32's predictions at close to bf16's cost.

        The closest calls are run again in fp32, until every call left has a margin several times the largest
        error that this has shown.
        """
        logits = self.logits(weights, corpus)
        if self._dtype == torch.float32:
            return logits
        exact = self._network(weights, torch.float32)
        margins = np.ptp(np.sort(logits)[:, -2:], axis=1)
        closest = np.argsort(margins, kind="stable")
        settled, doubtful, largest_error = 0, min(_FIRST_CLOSE_CALLS, len(corpus)), 0.0
        while settled < doubtful:
            examples = closest[settled:doubtful]
            corrected = self._run(exact, corpus, examples)
            largest_error = max(largest_error, np.ptp(corrected - logits[examples], axis=1).max())
            logits[examples] = corrected
            settled, doubtful = doubtful, int(np.sum(margins <= _SAFETY_FACTOR * largest_error))
        return logits

    def _network(self, weights: Weights, dtype: torch.dtype) -> Network:
        return self.skeleton.with_weights(weights, dtype, self._world.device)

    @torch.no_grad()
    def _run(self, network: Network, corpus: Corpus, examples: np.ndarray, embed: bool = False) -> np.ndarray:
        """Batches are cut before they are dealt, so that no result depends on the number of ranks."""
        layer = network.stock.get_submodule(network.output_layer)
        outputs = torch.zeros(len(examples), layer.in_features if embed else layer.out_features)
        longest_first = np.argsort(-corpus.lengths[examples], kind="stable")
        batch_of = corpus.lengths[examples[longest_first]].cumsum() // _BATCH_TOKENS[self._world.device.type]
        batches = np.split(longest_first, np.flatnonzero(np.diff(batch_of)) + 1)
        if mine := batches[self._world.rank :: self._world.size]:
            results = [network(corpus.batch(examples[places]))[0 if embed else 1] for places in mine]
            outputs[np.concatenate(mine)] = torch.cat(results).cpu()
        return self._world.sum(outputs).numpy()
