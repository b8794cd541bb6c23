"""How accurate a classifier is likely to be, from the labelled rows that were held out."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from scipy.special import betaincinv

from metalearn.evaluation.fitted import Confusion, Estimate
from metalearn.ridge.head import HeldOut

FEWEST_ROWS_OF_A_LABEL = 4
"""Below this, holding a row out takes away so much that the estimate is far too low."""
_FEWEST_HELD_OUT, _MOST_CONFUSIONS = 12, 5
_CONFIDENCE = 0.95


def estimate(held_out: HeldOut, all_labels: np.ndarray, names: Sequence[str]) -> Estimate | None:
    """None if the rows are too few: in all, or for the label of the typical row."""
    gold, predicted = held_out.labels.numpy(), held_out.scores.argmax(1).numpy()
    typical = np.median(np.bincount(all_labels)[all_labels])
    if len(gold) < _FEWEST_HELD_OUT or typical < FEWEST_ROWS_OF_A_LABEL:
        return None
    right = int(np.sum(gold == predicted))
    low, high = _exact_interval(right, len(gold) - right)
    pairs = Counter(
        (names[min(pair)], names[max(pair)])
        for pair in zip(gold, predicted, strict=True)
        if pair[0] != pair[1]
    )
    return Estimate(
        held_out_rows=len(gold),
        accuracy=100 * right / len(gold),
        interval=(100 * low, 100 * high),
        confused=[Confusion(labels=two, rows=n) for two, n in pairs.most_common(_MOST_CONFUSIONS)],
    )


def _exact_interval(right: int, wrong: int) -> tuple[float, float]:
    """Clopper and Pearson's, without the second that importing scipy.stats takes."""
    tail = (1 - _CONFIDENCE) / 2
    low = betaincinv(right, wrong + 1, tail) if right else 0
    high = betaincinv(right + 1, wrong, 1 - tail) if wrong else 1
    return float(low), float(high)


def estimate_text(found: Estimate | None) -> str:
    if found is None:
        return (
            "The rows are too few to estimate its accuracy. That takes "
            f"{FEWEST_ROWS_OF_A_LABEL} of most labels, and {_FEWEST_HELD_OUT} in all."
        )
    low, high = found.interval
    return (
        f"Estimated accuracy on rows like these: {found.accuracy:.0f}% (95% interval {low:.0f} to "
        f"{high:.0f}), from {found.held_out_rows:,} rows that were held out."
    )
