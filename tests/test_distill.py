"""Learning from a teacher: its labels, the student's update, and what is kept from both."""

import csv
import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import metalearn
from metalearn.cli import app
from metalearn.data.holdout import rows_also_in
from metalearn.errors import Interrupted, UserError
from metalearn.evaluation import teacher as teacher_module
from metalearn.evaluation.teacher import Teacher
from metalearn.methods.distill import labelled_repeats
from metalearn.runs.folders import StageFolder
from metalearn.runs.pseudo_labels import most_confident
from metalearn.tasks.prepared import open_store
from tests.helpers import OPTIMISER, assert_same_weights, base_settings, metrics, weights
from tests.reference import LABELS, Reference, encode, sample_rows
from tests.tiny import SAMPLE

PERSIAN = {split: str(SAMPLE / f"fa.{split}.tsv") for split in ("train", "dev", "test")}
UNLABELLED = {"language": "fa", "unlabelled": PERSIAN["train"], "test": PERSIAN["test"]}
ON_ENGLISH = {"tasks": ["nli-en"], "steps": 60, "lr": 3e-3, "eval_every": 100}


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("METALEARN_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="module")
def teachers(tiny, tmp_path_factory):
    """The folders of two stages: one trained on English, and one on Persian."""
    settings = base_settings(tiny(), tmp_path_factory.mktemp("teachers"))
    return {
        task: last_stage(settings | {"train": ON_ENGLISH | {"tasks": [f"nli-{task}"]}})["dir"]
        for task in ("en", "fa")
    }


@pytest.fixture
def asked(monkeypatch):
    """Every text that a teacher's model has been run on."""
    texts, records = [], Teacher._records

    def recording(teacher, task, chunk, abstain):
        texts.extend(chunk)
        return records(teacher, task, chunk, abstain)

    monkeypatch.setattr(Teacher, "_records", recording)
    return texts


def last_stage(settings):
    return metalearn.run(settings)["stages"][-1]


def distill(base, task=UNLABELLED, **settings):
    stage = {"method": "distill", "steps": 2} | settings
    return last_stage(base | {"tasks": {"mine": task}, "target": "mine", "finetune": stage})


def taught(stage):
    return open_store(StageFolder.find(stage["dir"]).stage().taught["mine"])


def pairs(rows):
    return [(row["premise"], row["hypothesis"]) for row in rows]


def write_rows(path, rows):
    with path.open("w", encoding="utf-8") as file:
        csv.writer(file, delimiter="\t").writerows(rows)
    return str(path)


@pytest.mark.parametrize("micro_batches", [1, 3])
def test_the_update_is_that_of_plain_torch(base, teachers, seen, micro_batches):
    settings = OPTIMISER | {"steps": 3, "batch_size": 12, "clip": 1, "weight_decay": 0}
    student = distill(
        base | {"model": teachers["en"], "memory": {"micro_batches": micro_batches}},
        {"train": PERSIAN["dev"], "unlabelled": PERSIAN["train"]},
        teacher=teachers["fa"],
        teacher_temperature=2,
        **settings,
    )
    labelled = sample_rows("nli-fa", "dev")
    unlabelled = list(dict(zip(pairs(rows := sample_rows("nli-fa")), rows, strict=True)).values())
    teacher = Path(teachers["fa"], "model")
    with torch.no_grad():
        inputs = encode(AutoTokenizer.from_pretrained(teacher), unlabelled)
        logits = AutoModelForSequenceClassification.from_pretrained(teacher)(**inputs).logits
    gold = F.one_hot(torch.tensor([LABELS.index(row["label"]) for row in labelled]))
    targets = torch.cat([gold, (logits / 2).softmax(-1)])

    reference = Reference(Path(teachers["en"], "model"), settings | {"tasks": []})
    reference.rows, optimizer = labelled + unlabelled, reference.optimizer()
    batches = np.concatenate(seen["batches"]).reshape(3, -1)
    assert batches.min() < len(labelled) <= batches.max()
    for step, batch in enumerate(batches):
        loss = F.cross_entropy(reference.forward(batch)[1], targets[batch])
        reference.update(optimizer, loss, settings["lr"] * (1 - step / 3))
    # The teacher's probabilities are kept to four places.
    assert [one["loss"] for one in metrics(student)] == pytest.approx(reference.losses, abs=1e-3)
    assert_same_weights(weights(student), reference.model.state_dict(), 2e-4)


def test_a_student_of_another_family_learns_a_task_from_its_teacher_alone(base, tiny):
    file = SAMPLE / "sw.topics-train.tsv"
    learning = {"steps": 150, "lr": 3e-3}
    teacher = last_stage(
        base | {"model": str(tiny(topics=True)), "target": "topics-sw", "finetune": learning}
    )
    task = {
        "kind": "classification",
        "unlabelled": str(file),
        "test": str(file.with_stem("sw.topics-test")),
    }
    student = distill(
        base | {"model": str(tiny("bert", topics=True))}, task, teacher=teacher["name"], **learning
    )
    assert metalearn.score(file, metalearn.Predictor(student["dir"]).predict(file))["accuracy"] > 90


def test_the_files_labels_are_not_read(base, teachers, tmp_path):
    rows = sample_rows("nli-fa")
    wrong = [("premise", "hypothesis", "label"), *((*pair, "?") for pair in pairs(rows))]
    files = PERSIAN["train"], write_rows(tmp_path / "a.tsv", wrong)
    files += (write_rows(tmp_path / "b.tsv", pairs(rows)),)
    base |= {"model": teachers["en"]}
    assert len({distill(base, UNLABELLED | {"unlabelled": one})["name"] for one in files}) == 1


def test_self_training_sharpens_its_parents_more_confident_half(base):
    stages = metalearn.run(
        base
        | {
            "tasks": {"mine": UNLABELLED | {"dev": PERSIAN["dev"]}},
            "target": "mine",
            "train": ON_ENGLISH | {"tasks": ["nli-fa"]},
            "finetune": {"method": "distill", "steps": 2},
        }
    )["stages"]
    texts = list(dict.fromkeys(pairs(sample_rows("nli-fa"))))
    records = list(metalearn.Predictor(stages[0]["dir"]).predict(texts))
    chances = np.array([list(one["probabilities"].values()) for one in records])
    kept = most_confident([one["prediction"] for one in records], chances.max(1), 0.5)
    expected = chances[kept] ** 2 / (chances[kept] ** 2).sum(1, keepdims=True)
    np.testing.assert_allclose(taught(stages[1]).targets, expected, atol=1e-3)
    assert stages[1]["chosen_on"] == []  # that would use the target's labels


def test_each_class_keeps_its_share_however_unsure_the_teacher_is_of_it():
    classes = ["common"] * 8 + ["rare"] * 2
    confidences = [0.99, 0.9, 0.98, 0.91, 0.97, 0.92, 0.96, 0.93, 0.4, 0.5]
    assert most_confident(classes, confidences, 0.5) == [0, 2, 4, 6, 9]


@pytest.mark.parametrize(
    ("labelled", "unlabelled", "repeats"), [(0, 700, 1), (10, 700, 10), (30, 700, 4), (500, 700, 1)]
)
def test_a_few_labelled_rows_are_repeated(labelled, unlabelled, repeats):
    assert labelled_repeats(labelled, unlabelled, 0.125) == repeats


def test_an_epoch_has_every_taught_row_once_and_the_labelled_ones_again(base, teachers, seen):
    task = PERSIAN | {"unlabelled": PERSIAN["train"]}
    stage = distill(base, task, teacher=teachers["en"], examples_per_class=2, steps=None, epochs=1)
    counts, rows = Counter(np.concatenate(seen["batches"]).tolist()), len(taught(stage))
    assert [counts[row] for row in range(6 + rows)] == [8] * 6 + [1] * rows
    assert stage["saw"] == "6 rows and unlabelled text"
    assert {"loss/mine", "loss/mine/unlabelled"} <= {key for one in metrics(stage) for key in one}


def test_a_row_is_labelled_once_for_all_students(base, teachers, asked, tiny):
    distill(base, teacher=teachers["en"], fresh_pairs=0.5)
    first = len(asked)
    other = base | {"seed": 1, "model": str(tiny("bert"))}
    distill(other, teacher=teachers["en"], fresh_pairs=0.5, keep=0.3, teacher_temperature=3)
    assert len(asked) == len(set(asked)) == first > 300
    distill(base, teacher=teachers["fa"])
    assert len(asked) > first


def test_stopped_labelling_carries_on(base, teachers, asked, monkeypatch):
    monkeypatch.setattr(teacher_module, "_CHUNK", 100)
    with monkeypatch.context() as patch:
        patch.setattr("metalearn.engine.signals.StopRequest.__bool__", lambda _: bool(asked))
        with pytest.raises(Interrupted, match="Stopped while the teacher"):
            distill(base, teacher=teachers["en"])
    assert len(asked) == 100
    assert len(taught(distill(base, teacher=teachers["en"]))) == len(asked) == len(set(asked))


def test_no_dev_or_test_row_reaches_the_teacher_or_the_student(base, teachers, asked, tmp_path):
    """The sample is made from templates, so new pairs would often be dev or test rows."""
    held_out = pairs(sample_rows("nli-fa", "test") + sample_rows("nli-fa", "dev"))
    marked = [(f"{premise} zebra", hypothesis) for premise, hypothesis in held_out[:20]]
    test = [("premise", "hypothesis", "label"), *((*pair, "neutral") for pair in marked)]
    rows = pairs(sample_rows("nli-fa")) + held_out + [(a.upper(), f"{b} ") for a, b in marked]
    tasks = {
        "mine": {"unlabelled": write_rows(tmp_path / "all.tsv", rows), "swap_facts": True},
        "later": {"test": write_rows(tmp_path / "later.tsv", test)},
    }
    more = {"fresh_pairs": 3, "swapped_pairs": 3, "keep": 1}
    stages = metalearn.run(
        base
        | {
            "model": teachers["fa"],
            "tasks": tasks,
            "train": {"method": "distill", "tasks": ["mine"], "steps": 1} | more,
            "finetune": {"tasks": ["nli-en"], "steps": 1, "score": ["later"]},
        }
    )["stages"]
    assert len(asked) > 900 and not set(asked) & set(held_out)
    assert not any("zebra" in premise.lower() for premise, _ in asked)  # nor pairs made from them
    stage, store = StageFolder.find(stages[0]["dir"]).stage(), taught(stages[0])
    assert len(store) > len(asked)  # the teacher's entailments have swapped facts
    assert not any(rows_also_in(open_store(one), [store]) for one in stage.teacher.held_out)
    assert stages[0]["skipped"]["mine.unlabelled"] == {"that are in a dev or test set": 260}
    assert not stages[1]["test_rows_in_training"]


def test_pairs_are_made_from_single_texts(base, teachers, asked, tmp_path):
    lines = sorted({row["premise"] for row in sample_rows("nli-fa")})
    (tmp_path / "lines.txt").write_text("\n".join(lines), encoding="utf-8")
    source = {"path": str(tmp_path / "lines.txt")}
    base |= {"model": teachers["en"]}
    with pytest.raises(UserError, match=r"lines.txt.*For single texts.*hypothesis: null"):
        distill(base, UNLABELLED | {"unlabelled": source})
    task = UNLABELLED | {"unlabelled": source | {"columns": {"hypothesis": None}}}
    with pytest.raises(UserError, match=r"single texts. Set fresh_pairs"):
        distill(base, task)
    distill(base, task, fresh_pairs=1, swapped_pairs=1)
    assert len(asked) > len(lines) and all(premise and hypothesis for premise, hypothesis in asked)


@pytest.mark.parametrize(
    ("kind", "labelled", "file"),
    [
        ("qa", "qa-fa", "fa.qa-dev.jsonl"),
        ("drop", "drop-en", "de.drop-test.json"),
        ("drop-span", "drop-en", "de.drop-test.json"),
    ],
)
def test_confident_answers_are_the_labels_of_questions(base, kind, labelled, file):
    base |= {
        "drop_max_length": 256,
        "target": None,
        "kinds": {"drop": kind} if kind != "qa" else {},
    }
    task = {"kind": kind, "language": file[:2], "unlabelled": str(SAMPLE / file)}
    first = {"tasks": [labelled], "steps": 8, "lr": 3e-3}
    second = {"method": "distill", "tasks": ["mine"], "steps": 2}
    parent, student = metalearn.run(base | {"tasks": {"mine": task}, "train": [first, second]})[
        "stages"
    ]
    records = list(metalearn.Predictor(parent["dir"]).predict(SAMPLE / file, language=file[:2]))
    golds = [note["gold"] for note in taught(student).notes().values()]
    answers = [gold if kind == "qa" else gold[0]["texts"] for gold in golds]
    as_list = [one["prediction"] for one in records]
    as_list = [one if isinstance(one, list) else [one] for one in as_list]
    assert all(answer in as_list for answer in answers)
    assert as_list[np.argmax([one["confidence"] for one in records])] in answers
    assert 0.3 * len(records) < len(answers) < 0.6 * len(records)
    assert all(np.isfinite(one["loss/mine/unlabelled"]) for one in metrics(student))


def test_a_fitted_classifier_or_the_labels_names_can_teach(base, tiny, tmp_path):
    model, file = str(tiny(topics=True)), SAMPLE / "sw.topics-train.tsv"
    with file.open(encoding="utf-8") as opened:
        rows = list(csv.reader(opened, delimiter="\t"))
    labels = sorted({label for _, label in rows[1:]})
    metalearn.fit(write_rows(tmp_path / "few.tsv", rows[::3]), model=model).save(
        tmp_path / "fitted"
    )
    task = {"kind": "classification", "unlabelled": str(file), "labels": labels[::-1]}
    texts, base = list(dict.fromkeys(text for text, _ in rows[1:])), base | {"model": model}
    for teacher, names in ((str(tmp_path / "fitted"), {}), (model, {"labels": labels})):
        expected = metalearn.Predictor(teacher).predict(texts, **names)
        store = taught(distill(base, task, teacher=teacher))
        assert [labels[one] for one in store.classes] == [one["prediction"] for one in expected]


def test_a_teachers_outputs_are_matched_by_name(base, teachers, tmp_path):
    original, foreign = Path(teachers["fa"], "model"), tmp_path / "foreign"
    shutil.copytree(original, foreign)
    model = AutoModelForSequenceClassification.from_pretrained(foreign)
    for weight in model.classifier.out_proj.parameters():
        weight.data = weight.data.flip(0)
    model.save_pretrained(foreign)
    config = json.loads((foreign / "config.json").read_text())
    config = {key: x for key, x in config.items() if not key.startswith(("metalearn", "task_"))}
    config["id2label"] = {number: f"LABEL_{number}" for number in range(3)}
    del config["label2id"]
    (foreign / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match="the stage's setting `teacher_labels`"):
        distill(base, teacher=str(foreign))
    flipped = distill(base, teacher=str(foreign), teacher_labels=LABELS[::-1])
    expected = taught(distill(base, teacher=str(original))).targets
    np.testing.assert_allclose(taught(flipped).targets, expected, atol=2e-4)


def test_a_stage_is_named_by_its_teachers_content(base, teachers, tmp_path):
    copy = shutil.copytree(Path(teachers["en"], "model"), tmp_path / "copy")
    names = [distill(base, teacher=str(one))["name"] for one in (*teachers.values(), copy)]
    assert names[0] == names[2] != names[1]


@pytest.mark.parametrize(
    ("task", "settings", "message"),
    [
        (PERSIAN, {}, "needs a task with `unlabelled` rows"),
        (UNLABELLED, {"method": "supervised"}, "no train split. `method: distill`"),
        (UNLABELLED, {}, "has no head for mine, and so cannot teach itself"),
        (UNLABELLED, {"teacher": "/no/such/folder"}, "no such folder"),
        (UNLABELLED, {"teacher": "untrained"}, "has no head for mine, which needs entailment"),
        (UNLABELLED, {"teacher_labels": LABELS}, "needs a `teacher`"),
        (UNLABELLED, {"examples_per_class": 2}, "whose labelled rows"),
        (UNLABELLED | {"unlabelled": PERSIAN["test"]}, {}, "150 that are in a dev or test set"),
        ({"kind": "classification", "unlabelled": PERSIAN["dev"]}, {}, "list its `labels`"),
        (
            {"kind": "qa", "unlabelled": str(SAMPLE / "fa.qa-dev.jsonl")},
            {"fresh_pairs": 1},
            "not for questions",
        ),
    ],
)
def test_what_cannot_work_is_refused_before_anything_trains(base, task, settings, message):
    if settings.get("teacher") == "untrained":
        settings = {"teacher": base["model"]}
    with pytest.raises(UserError, match=message):
        distill(base, task, **settings)
    assert not list(Path(base["out"]).glob("finetune-*"))


def test_the_report_says_what_each_figure_saw(base, teachers):
    stage = {"steps": 1}
    taught_by = {"method": "distill", "tasks": ["mine"], "steps": 1}
    rows = {
        "nothing": None,
        "unlabelled text": taught_by,
        "6 rows": stage | {"examples_per_class": 2},
        "all labels": stage,
    }
    grid = base | {
        "model": teachers["en"],
        "tasks": {"mine": UNLABELLED},
        "train": stage | {"tasks": ["nli-de"]},
        "rows": [
            *({"name": saw, "settings": {"finetune": one}} for saw, one in rows.items()),
            {
                "name": "second-hand",
                "settings": {"finetune": taught_by | {"teacher": teachers["fa"]}},
            },
        ],
    }
    folder = Path(metalearn.grid(grid, jobs=1)["dir"])
    expected = [*rows, "all labels"]
    assert metalearn.results(folder).query("split == 'test'").saw.tolist() == expected
    app(["report", str(folder), "--rows", "0"], standalone_mode=False)
    with (folder / "report.csv").open(encoding="utf-8") as file:
        table = list(csv.DictReader(file))
    assert [row["saw"] for row in table] == expected
    assert table[1]["baseline"] == "nothing"
    report = (folder / "report.md").read_text(encoding="utf-8")
    assert all(f"(saw {saw})" in report for saw in expected[1:])
    assert "meta-learning have no baseline" not in report
    record = json.loads((folder / "grid.json").read_text())
    assert str(Path(teachers["fa"], "model")) in record["starting_models"]  # so it is not cleaned


def test_what_a_teacher_saw_travels_with_its_students_model(base, teachers, tmp_path):
    for language, saw in (("en", "unlabelled text"), ("fa", "all labels")):
        student = distill(base, teacher=teachers[language])
        copy = shutil.copytree(Path(student["dir"], "model"), tmp_path / language)
        assert str(tmp_path) not in (copy / "config.json").read_text()
        evaluate = {"shots": [0, 1], "draws": 1, "adapt": "prototypes"}
        found = metalearn.run(base | {"model": str(copy), "evaluate": evaluate})["evaluations"]
        with_shots = "3 rows and unlabelled text" if language == "en" else saw
        assert sorted((one["shots"], one["saw"], one["zero_shot"]) for one in found) == [
            (0, saw, False),
            (1, with_shots, False),
        ]
