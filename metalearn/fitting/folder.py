"""Writing a fitted classifier's folder, with its model card."""

from pathlib import Path

from huggingface_hub import ModelCardData

from metalearn.errors import UserError
from metalearn.evaluation.fitted import HEAD_FILE, RECORD_FILE, Fitted, read_fitted
from metalearn.files import publishing, remove
from metalearn.fitting.estimate import estimate_text
from metalearn.formats import markdown_table, markdown_text
from metalearn.model.adapter_folder import is_adapter
from metalearn.model.merge import write_merged
from metalearn.model.pretrained import model_files
from metalearn.paths import exists, is_dir
from metalearn.ridge.head import RidgeHead
from metalearn.ridge.storage import save_head

_METHODS = {"ridge": "a ridge head over the frozen", "finetune": "fine-tuning"}
_TRACES = {
    "ridge": (
        f"{HEAD_FILE} does hold a weight for the hash of each run of 2 to 5 letters in them. From "
        "those, anyone can test whether a word or a name occurs in the rows, and with which label."
    ),
    "finetune": "Its weights were trained on them, and a model can give away what it has seen.",
}


def check_output(folder: Path) -> None:
    """Raise a UserError if writing there would destroy anything but an earlier `fit`."""
    if not exists(folder):
        nearest = next(parent for parent in folder.absolute().parents if exists(parent))
        if not is_dir(nearest):
            raise UserError(f"cannot make {folder}, because {nearest} is a file")
        return
    if not is_dir(folder):
        raise UserError(f"{folder} is a file. Name a new folder")
    earlier = read_fitted(folder)
    ours = earlier.files if earlier else []
    if others := sorted(path.name for path in folder.iterdir() if path.name not in ours):
        raise UserError(f"{folder} holds {others[0]}, which `fit` did not write. Name a new folder")
    if folder.samefile(Path.cwd()):
        raise UserError(f"{folder} is the working folder. Name a new folder")


def write_folder(folder: Path, model: Path, fitted: Fitted, head: RidgeHead | None) -> None:
    """The encoder is copied in, so that the folder works wherever it is moved."""
    check_output(folder)
    with publishing(folder.resolve()) as scratch:
        scratch.mkdir()
        if is_adapter(model):
            write_merged(model, scratch)
        else:
            for path in (model / "config.json", *model_files(model)):
                path.copy_into(scratch)
        if head:
            save_head(head, scratch / HEAD_FILE)
        (scratch / "README.md").write_text(_model_card(fitted), encoding="utf-8")
        files = sorted([RECORD_FILE, *(path.name for path in scratch.iterdir())])
        fitted.model_copy(update={"files": files}).write(scratch / RECORD_FILE)
        remove(folder.resolve())


def _model_card(fitted: Fitted) -> str:
    header = ModelCardData(
        base_model=fitted.base_model if fitted.base_revision else None,
        pipeline_tag="text-classification",
        tags=["metalearn", fitted.adapt],
    )
    revision = f" (revision {fitted.base_revision})" if fitted.base_revision else ""
    unlabelled = f" and {fitted.unlabelled_rows:,} unlabelled" if fitted.unlabelled_rows else ""
    confused = fitted.estimate.confused if fitted.estimate else []
    parts = [
        f"---\n{header.to_yaml()}\n---",
        "# A text classifier",
        f"Made by `metalearn fit` from {fitted.rows:,} labelled{unlabelled} rows, by "
        f"{_METHODS[fitted.adapt]} {markdown_text(fitted.base_model)}{revision}.",
        "```\nmetalearn predict THIS_FOLDER texts.csv\n```",
        "## Labels",
        markdown_table(["label"], [[label] for label in fitted.labels]),
        "## Accuracy",
        estimate_text(fitted.estimate),
    ]
    if confused:
        rows = [[*one.labels, str(one.rows)] for one in confused]
        parts.append(markdown_table(["label", "confused with", "rows"], rows))
    parts += [
        "## Your text",
        f"This folder holds the labels, and none of the rows' text. {_TRACES[fitted.adapt]} "
        "Share it only with those who may learn about the rows.",
        "## Licence",
        "The base model's licence applies, and so does that of the rows.",
    ]
    return "\n\n".join(part.rstrip() for part in parts) + "\n"
