"""Intervals against scipy, and the report's verdicts on simulated runs."""

from collections import Counter

import numpy as np
import pytest
from scipy import special, stats

from metalearn.evaluation.records import EvaluationResult
from metalearn.report.fairness import Phase, Training
from metalearn.report.measurements import Measurement, ScoredRows
from metalearn.report.statistics import Sample, gain_interval, holm, score_interval
from metalearn.report.verdicts import compare_all
from metalearn.runs.manifest import CellFacts, CellRecord
from metalearn.runs.results import CellResult

ROWS = np.arange(600)
TRIALS = 500


def one_run(scores, clusters=None):
    scores = np.array([[scores]], float)
    return Sample([scores], [np.arange(scores.size) if clusters is None else clusters])


def test_over_independent_rows_alone_a_gain_is_the_paired_t_test():
    ours, baseline = (np.random.default_rng(0).random((2, 400)) < [[0.8], [0.72]]).astype(float)
    gain, p = gain_interval(one_run(ours), one_run(baseline), same_models=False)
    test = stats.ttest_rel(ours, baseline)
    assert (p, gain.low / 100, gain.high / 100) == pytest.approx(
        (test.pvalue, *test.confidence_interval())
    )
    assert gain_interval(one_run(ours), one_run(ours), same_models=False)[1] == 1


def test_over_equal_clusters_it_is_the_t_test_of_their_means():
    scores = np.random.default_rng(0).random((2, 12, 20))
    ours, baseline = (one_run(one.ravel(), np.arange(240) // 20) for one in scores)
    gain, p = gain_interval(ours, baseline, same_models=False)
    test = stats.ttest_rel(*scores.mean(2))
    assert (p, gain.low / 100, gain.high / 100) == pytest.approx(
        (test.pvalue, *test.confidence_interval())
    )


def test_over_seeds_alone_it_is_welchs_test():
    means = np.array([[0.8, 0.83, 0.79, 0.84], [0.7, 0.78, 0.66, 0.75]])
    ours, baseline = (Sample([np.tile(one[:, None, None], 600)], [ROWS]) for one in means)
    assert gain_interval(ours, baseline, same_models=False)[1] == pytest.approx(
        stats.ttest_ind(*means, equal_var=False).pvalue
    )


@pytest.mark.parametrize("right", [0, 120, 150])
def test_a_scores_interval_is_wilsons_and_copies_of_a_row_count_once(right):
    scores = [1] * right + [0] * (150 - right)
    expected = stats.binomtest(right, 150).proportion_ci(method="wilson")
    for sample in (one_run(scores), one_run(np.repeat(scores, 5), np.arange(750) // 5)):
        interval = score_interval(sample)
        assert (interval.low / 100, interval.high / 100) == pytest.approx(expected, abs=0.002)


def test_holm():
    assert holm([0.04, 0.01, 0.03, 0.5]) == pytest.approx([0.09, 0.04, 0.09, 0.5])


def measurement(method, adapt, scores, clusters):
    """A cell that differs from the others only in its method, or in its way to adapt."""
    seeds, shots = len(scores[0]), 0 if adapt == "none" else 4
    facts = CellFacts(model="encoder", method=method)
    cell = CellRecord(labels={"method": method}, models=[], evaluations=[], facts=facts)
    evaluation = EvaluationResult.model_construct(
        kind="nli", metric="accuracy", shots=shots, adapt=adapt, support=[], settings={}
    )
    train = Phase([] if method == "none" else [method], [{}], {}, 1000)
    return Measurement(
        result=CellResult(cell, [], [], None, None, None, 0, ""),
        training=Training("encoder", False, train, Phase([], [], {}, 0)),
        on_target=not shots,
        evaluations=[evaluation] * len(scores),
        models=[f"{method} {seed}" for seed in range(seeds)],
        rows=[ScoredRows(str(task), None, "test", "") for task in range(len(scores))],
        sample=Sample(scores, [clusters] * len(scores)),
    )


METHODS = [("reptile", "none"), ("supervised", "none")]
FEW_SHOT = [("reptile", "prototypes"), ("supervised", "prototypes")]
WAYS = [("none", "finetune"), ("none", "prototypes")]
PASSAGES = np.repeat(np.arange(12), [150, 120, 80, 60, 50, 40, 30, 25, 20, 10, 10, 5])


def verdicts(
    cells=METHODS,
    *,
    seeds=1,
    draws=1,
    gain=0.0,
    seed_noise=(0.1, 0.1),
    draw_noise=0.0,
    clusters=ROWS,
    cluster_noise=0.0,
    told=None,
    copies=1,
    trials=TRIALS,
):
    """The share of each verdict over many simulated grids of two cells.

    Noise is a standard deviation in probits, of which 0.1 is about 3 points of accuracy.
    """
    random, counts = np.random.default_rng(0), Counter()
    for _ in range(trials):
        ease, pair = random.normal(0.7, 0.7, len(clusters)), []
        for cell, shift, noise in zip(cells, (gain, 0), seed_noise, strict=True):
            skill = (
                shift
                + random.normal(0, noise, (seeds, 1, 1))
                + random.normal(0, draw_noise, (draws, 1))
                + random.normal(0, cluster_noise, clusters.max() + 1)[clusters]
            )
            right = random.random(skill.shape) < special.ndtr(ease + skill)
            scores = [right.astype(float)] * copies
            pair.append(measurement(*cell, scores, clusters if told is None else told))
        counts[compare_all(pair, [])[0].verdict] += 1
    return Counter({verdict: count / trials for verdict, count in counts.items()})


@pytest.mark.parametrize(
    "grid",
    [
        {"seeds": 2},
        {"seeds": 3},
        {"seeds": 5},
        {"seeds": 2, "seed_noise": (0.25, 0.02)},
        {"seeds": 3, "seed_noise": (0.25, 0.02)},
        {"seeds": 3, "clusters": ROWS // 3, "cluster_noise": 1},
        {"seeds": 5, "clusters": PASSAGES, "cluster_noise": 0.5, "seed_noise": (0.02, 0.02)},
        {"cells": WAYS, "draws": 2, "draw_noise": 0.2, "seed_noise": (0, 0)},
        {"cells": WAYS, "draws": 5, "draw_noise": 0.2, "seed_noise": (0, 0)},
        {"cells": FEW_SHOT, "seeds": 3, "draws": 3, "draw_noise": 0.1},
        {"seeds": 5, "cluster_noise": 1, "seed_noise": (0, 0), "copies": 5},  # translations
    ],
)
def test_with_no_true_difference_at_most_6_percent_of_verdicts_find_one(grid):
    found = verdicts(**grid)
    assert found["may be noise"] >= 0.94 and found["better"] + found["worse"] <= 0.06


def test_clustered_rows_would_mislead_if_they_were_taken_as_independent():
    found = verdicts(
        seeds=5, clusters=PASSAGES, cluster_noise=0.5, seed_noise=(0.02, 0.02), told=ROWS, trials=50
    )
    assert found["better"] + found["worse"] > 0.3


@pytest.mark.parametrize(
    ("grid", "reason"),
    [
        ({}, "one seed"),
        ({"cells": FEW_SHOT, "draws": 20}, "one seed"),
        ({"cells": FEW_SHOT, "seeds": 5}, "one draw"),
        ({"cells": WAYS}, "one draw"),
        ({"seeds": 5, "clusters": ROWS * 0}, "one premise or passage"),
    ],
)
@pytest.mark.parametrize("gain", [0, 1])
def test_noise_that_was_sampled_once_allows_no_verdict(grid, reason, gain):
    assert verdicts(**grid, gain=gain, trials=20) == {f"no verdict: {reason}": 1}


@pytest.mark.parametrize(
    ("grid", "verdict"),
    [
        ({"seeds": 2, "gain": -1.5, "seed_noise": (0.03, 0.03)}, "worse"),
        ({"seeds": 3, "gain": 0.4, "seed_noise": (0.05, 0.05)}, "better"),
        ({"seeds": 5, "gain": -0.25, "seed_noise": (0.05, 0.05)}, "worse"),
        ({"seeds": 5, "gain": 0.8, "clusters": ROWS // 10, "cluster_noise": 0.5}, "better"),
        ({"cells": WAYS, "draws": 5, "gain": 0.4, "draw_noise": 0.1}, "better"),
        ({"cells": FEW_SHOT, "seeds": 3, "draws": 5, "gain": 0.6, "draw_noise": 0.1}, "better"),
    ],
)
def test_a_real_difference_is_found(grid, verdict):
    assert verdicts(**grid, trials=50)[verdict] >= 0.8
