"""Analysis against independent computations, and the report of a grid."""

import csv
import json
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import linalg
from scipy.spatial.distance import cdist
from sklearn.decomposition import PCA
from sklearn.metrics import confusion_matrix

import metalearn
from metalearn.cli import app
from metalearn.formats import latex_text
from metalearn.report.page import write_report
from metalearn.report.similarity import cosine_hausdorff
from metalearn.runs.folders import StageFolder
from metalearn.runs.manifest import CellRecord, Manifest
from tests.helpers import cli, write_config
from tests.reference import LABELS, Reference, encode, sample_rows
from tests.tiny import SAMPLE


def test_analyze_matches_stock_models_scipy_and_scikit_learn(base, capsys):
    stages = {
        "train": {"tasks": ["nli-en"], "steps": 5, "lr": 3e-3},
        "finetune": {"steps": 10, "lr": 1e-2},
    }
    train, finetune = metalearn.run(base | stages)["stages"]
    app(["analyze", train["dir"], finetune["dir"], "--json"], standalone_mode=False)
    figures = json.loads(capsys.readouterr().out)["figures"]
    assert list(figures) == ["pca", "hausdorff", "cca", "confusion"]
    assert all(Path(path).read_bytes().startswith(b"\x89PNG") for path in figures.values())

    found = json.loads(Path(finetune["dir"], "analysis.json").read_text())
    before, after = (
        Reference(Path(stage["dir"], "model"), {"tasks": []}) for stage in (train, finetune)
    )
    auxiliary, target = (
        encode(after.tokenizer, sample_rows(task, "dev")) for task in ("nli-en", "nli-fa")
    )
    with torch.no_grad():
        sets = [after.embed(inputs).double().numpy() for inputs in (auxiliary, target)]
        layers = [
            one.model(**target, output_hidden_states=True).hidden_states for one in (before, after)
        ]
    distances = cdist(*sets, "cosine")
    assert found["hausdorff"] == pytest.approx(
        max(distances.min(0).max(), distances.min(1).max()), abs=1e-5
    )
    plane = PCA(2).fit_transform(np.concatenate(sets))
    np.testing.assert_allclose(
        np.abs(found["pca"]["nli-en"] + found["pca"]["nli-fa"]), np.abs(plane), atol=1e-3
    )
    for ours, *pair in zip(found["cca"], *layers, strict=True):
        tokens = [states[target.attention_mask == 1].double().numpy() for states in pair]
        spans = [linalg.orth(points - points.mean(0), rcond=1e-5) for points in tokens]
        assert ours == pytest.approx(np.cos(linalg.subspace_angles(*spans)).mean(), abs=1e-3)
    assert found["cca"][-1] < 0.99
    records = StageFolder.find(finetune["dir"]).predictions("nli-fa", "test")
    expected = confusion_matrix(
        [r["gold"] for r in records], [r["prediction"] for r in records], labels=LABELS
    )
    assert found["confusion"]["counts"] == expected.tolist()


def test_hausdorff_works_in_blocks():
    random = np.random.default_rng(0)
    first, second = random.normal(size=(9000, 4)), random.normal(size=(5000, 4)) + 1
    tracemalloc.start()
    ours = cosine_hausdorff(first, second)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    distances = cdist(first, second, "cosine")
    assert ours == pytest.approx(max(distances.min(0).max(), distances.min(1).max()))
    assert peak < distances.nbytes / 4


def test_latex_specials_stay_text():
    assert latex_text(r"\input{x} 5% a_b") == r"\textbackslash{}input\{x\} 5\% a\_b"


def test_the_report_of_a_grid_with_seeds_a_gap_and_awkward_names(base, tmp_path):
    rows = sample_rows("nli-fa", "test")
    with (tmp_path / "test.csv").open("w", encoding="utf-8") as file:
        csv.writer(file).writerows(
            [
                [*rows[0], "hard(overlap)"],
                *([*row.values(), n % 5 == 0] for n, row in enumerate(rows)),
            ]
        )
    train, dev = (shutil.copy(SAMPLE / f"fa.{split}.tsv", tmp_path) for split in ("train", "dev"))
    awkward = "=<script>$x$ 100%"
    grid = {
        "tasks": {"nli-fa": {"language": "fa", "train": train, "dev": dev, "test": "test.csv"}},
        "train": {"tasks": ["nli-en"], "steps": 2, "shot": 2},
        "finetune": {"steps": 12, "lr": 1e-2},
        "axes": {
            "method": ["supervised", "protonet"],
            "finetune": ["none", "supervised"],
            "seed": [0, 1],
        },
        "rows": [
            {"name": awkward, "settings": {"train": None}},
            {"name": "later", "settings": {"finetune.lr": 1e-4}},
        ],
    }
    cli("grid", write_config(tmp_path / "g.yaml", base | grid), "--only=row!=later")
    manifest = Manifest.load(Path(base["out"]), "g")
    report = write_report([manifest], analysis_rows=30)
    html, latex = (report.files[kind].read_text(encoding="utf-8") for kind in ("html", "tex"))
    with report.files["csv"].open(encoding="utf-8") as file:
        cells = dict(zip((cell.name for cell in manifest.cells), csv.DictReader(file), strict=True))

    def right(name):
        (cell,) = (cell for cell in manifest.cells if cell.name == name)
        seeds = [
            StageFolder(manifest.out, stage).predictions("nli-fa", "test") for stage in cell.stages
        ]
        return np.array(
            [[record["gold"] == record["prediction"] for record in records] for records in seeds]
        )

    meta, plain = "method=protonet finetune=supervised", "method=supervised finetune=supervised"
    assert [cells[name]["baseline"] for name in (meta, plain, awkward)] == [
        plain,
        f"'{awkward}",
        "",
    ]
    assert cells["method=protonet finetune=none"]["baseline"] == "method=supervised finetune=none"
    assert float(cells[meta]["gain"]) == pytest.approx(
        100 * (right(meta).mean() - right(plain).mean())
    )
    assert float(cells[meta]["test_sd"]) == pytest.approx(100 * right(meta).mean(1).std(ddof=1))
    (stages,) = (cell.stages for cell in manifest.cells if cell.name == meta)
    on_dev = [StageFolder(manifest.out, stage).result().dev_score for stage in stages]
    assert float(cells[meta]["dev_sd"]) == pytest.approx(np.std(on_dev, ddof=1))
    assert float(cells[meta]["hard (overlap)"]) == pytest.approx(100 * right(meta)[:, ::5].mean())
    (best,) = (cell for cell in cells.values() if cell["best_on_dev"] == "True")
    assert float(best["dev"]) == max(float(cell["dev"] or 0) for cell in cells.values())
    assert report.summary[0] == "5 of 6 cells have finished."
    assert ["later", "", "…"] in report.scores[0].rows

    assert "<script>" not in html and "&lt;script&gt;" in html and r"\$x\$ 100\%" in latex
    assert html.count("<img") == html.count('src="data:image/png') == 6
    assert any(row["premise"] in html for row in sample_rows("nli-fa", "dev"))


@pytest.mark.parametrize(
    ("unseen", "column"), [(True, "zero-shot"), (False, "non-episodic fine-tune")]
)
def test_a_second_stage_that_never_sees_the_target_is_in_the_zero_shot_column(unseen, column):
    facts = {"model": "any", "finetune": "supervised", "zero_shot": unseen, "target": "nli-fa"}
    assert CellRecord(labels={}, models=[], evaluations=[], facts=facts).ending == column


def test_the_whole_paper_grid_runs_and_fills_both_tables(tiny, tmp_path):
    quick = [
        "sources=demo",
        f"model={tiny()}",
        "train.steps=1",
        "finetune.steps=1",
        "max_rows={dev: 9, test: 9}",
    ]
    cli("grid", "paper", f"out={tmp_path}", *quick)
    second, third = write_report([Manifest.load(tmp_path, "paper")], analysis_rows=0).scores
    assert second.header[2::2] == ["zero-shot", "non-episodic fine-tune", "target in training"]
    assert third.header[2::2] == ["zero-shot", "non-episodic fine-tune", "episodic fine-tune"]
    assert [[row[0] for row in table.rows] for table in (second, third)] == [
        list(map(str, range(1, n))) for n in (26, 21)
    ]
    assert [row[5] for row in second.rows[:3]] == ["78.13", "83.38", "74.64†"]
    assert third.rows[10][3::2] == ["71.09†", "88.48†", "89.39†"]
    ours = [text for table in (second, third) for row in table.rows for text in row[2::2] if text]
    assert len([float(text.split()[0]) for text in ours]) == 111
    assert "model" in second.note and "train.steps" in second.note
