import json
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.decomposition import PCA
from transformers import AutoModel, AutoTokenizer

import metalearn
from metalearn.cli import app
from metalearn.data.pca import principal_axes
from metalearn.methods import dreca
from metalearn.methods.dreca import DrecaSettings, cluster
from tests.reference import LABELS, encode, sample_rows


def test_streaming_pca_matches_scikit_learn():
    points = (np.random.default_rng(0).normal(size=(500, 30)) * 0.8 ** np.arange(30) + 50).astype(
        np.float32
    )
    mean, axes = principal_axes(lambda: np.array_split(points, 7), 0.99)
    expected = PCA(0.99, svd_solver="full").fit_transform(points.astype(np.float64))
    np.testing.assert_allclose(np.abs((points - mean) @ axes), np.abs(expected), atol=2e-3)


def test_planted_clusters_are_found_within_each_label_with_the_largest_first():
    random = np.random.default_rng(0)
    labels, planted = random.integers(0, 3, 900), (random.random(900) < 0.3).astype(int)
    points = random.normal(size=(3, 2, 12))[labels, planted] * 5 + random.normal(size=(900, 12))
    found, _ = cluster(
        lambda: np.array_split(points.astype(np.float32), 4), labels, DrecaSettings(), seed=0
    )
    assert (found == planted).all()


@pytest.mark.parametrize("embedder", ["xlm-roberta", "bert"])
@pytest.mark.parametrize("method", ["protonet", "reptile"])
def test_each_episode_comes_from_one_of_eight_tasks(
    base, tiny, tmp_path, seen, monkeypatch, capsys, method, embedder
):
    monkeypatch.setattr(dreca, "_CHUNK", 256)
    train = {
        "method": method,
        "tasks": ["nli-de", "nli-en"],
        "shot": 2,
        "steps": 40 if method == "protonet" else 10,
    }
    base |= {
        "cache": tmp_path / "cache",
        "train": train | {"dreca": {"model": str(tiny(embedder))}},
    }
    (stage,) = metalearn.run(base)["stages"]
    rows = sample_rows("nli-de") + sample_rows("nli-en")
    (cached,) = (tmp_path / "cache" / "dreca").iterdir()

    inputs = encode(AutoTokenizer.from_pretrained(tiny(embedder)), rows[250:262])
    with torch.no_grad():
        states = AutoModel.from_pretrained(tiny(embedder))(**inputs).last_hidden_state
    parts = torch.tensor(
        [[-1 if part is None else part for part in inputs.sequence_ids(n)] for n in range(12)]
    )
    expected = [
        torch.cat([s[0], s[p == 0].mean(0), s[p == 1].mean(0)])
        for s, p in zip(states, parts, strict=True)
    ]
    embeddings = np.concatenate([np.load(path) for path in sorted(cached.glob("*.npy"))])
    np.testing.assert_allclose(embeddings[250:262], torch.stack(expected), atol=3e-3)

    labels = np.array([LABELS.index(row["label"]) for row in rows])
    assigned = np.load(next(cached.glob("clusters-*/clusters.npy")))
    tasks = {
        frozenset(zip(labels[batch], assigned[batch], strict=True)) for batch in seen["batches"]
    }
    assert len(tasks) == 8 and all(len(task) == 3 for task in tasks)

    described = json.loads(Path(stage["dir"], "dreca.json").read_text())["clusters"]
    assert [one["size"] for one in described] == np.bincount(2 * labels + assigned).tolist()
    app(["clusters", stage["dir"]], standalone_mode=False)
    assert described[0]["typical"][0][1] in capsys.readouterr().out

    monkeypatch.setattr(dreca, "_embed", None)  # another shot must find it all in the cache
    metalearn.run(base, {"train.shot": 1, "train.steps": 1})
