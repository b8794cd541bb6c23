"""Naming the outputs of a classifier that calls them LABEL_0, LABEL_1 and so on."""

from collections.abc import Sequence
from dataclasses import replace

from metalearn.errors import UserError
from metalearn.files import digest, publishing, write_json
from metalearn.model.adapter_folder import ORIGINAL_LINK
from metalearn.model.description import CONFIG_KEY, Head
from metalearn.model.pretrained import Pretrained, classifier_labels, is_exported, model_files
from metalearn.paths import exists


def with_labels(name: str, model: Pretrained, labels: Sequence[str] | None) -> Pretrained:
    """The model with these names for its classifier's outputs.

    It is a folder in the cache, with a config.json of its own and links to the other files.
    """
    if not labels:
        return model
    outputs = len(classifier_labels(model.folder))
    if is_exported(model.config) or not outputs:
        raise UserError(
            f"`labels` names a classifier's outputs, and {name} has none that need names. "
            "A file's labels are set in its task"
        )
    if len(labels) != outputs or len({label.casefold() for label in labels}) != outputs:
        raise UserError(f"`labels` needs {outputs} different names, one for each output of {name}")
    others = [head for head in model.description.heads if not head.labels]
    heads = [Head(type="classifier", labels=tuple(labels)), *others]
    described = model.description.model_copy(
        update={"heads": heads, "base_revision": model.revision}
    )
    config = model.config | {
        "id2label": {str(number): label for number, label in enumerate(labels)},
        "label2id": {label: number for number, label in enumerate(labels)},
        CONFIG_KEY: described.model_dump(mode="json"),
    }
    files = {path.name: str(path.resolve()) for path in model_files(model.folder)}
    original = model.folder.resolve()
    folder = model.cache / "models" / digest([config, files, str(original)])[:24]
    if not exists(folder):
        with publishing(folder) as scratch:
            write_json(scratch / "config.json", config)
            (scratch / ORIGINAL_LINK).symlink_to(original)
            for file, target in files.items():
                (scratch / file).symlink_to(target)
    return replace(model, folder=folder, config=config)


def refuse_unnamed_outputs(
    name: str, model: Pretrained, labels: Sequence[str] = (), setting: str = "labels"
) -> None:
    """Refuse a classifier whose outputs have no names, if they could stand for `labels`."""
    outputs = model.unnamed_outputs
    if outputs and len(labels) in (0, outputs):
        example = ", ".join(labels or ["FIRST", "SECOND", "..."])
        where = "top-level" if setting == "labels" else "stage's"
        raise UserError(
            f"{name} calls its outputs LABEL_0 to LABEL_{outputs - 1}, which does not say what "
            f"they mean. Find their order in its documentation, and give it as the {where} "
            f"setting `{setting}`, in the form '{setting}=[{example}]'"
        )


def refuse_other_labels(name: str, model: Pretrained, wanted: Head) -> None:
    """Refuse to score a classifier that has as many outputs as `wanted`, under other names.

    The score would be that of a new, random head, and would pass for the classifier's own.
    """
    heads = model.description.heads
    alike = [head for head in heads if len(head.labels) == len(wanted.labels)]
    if alike and not is_exported(model.config) and all(one.name != wanted.name for one in alike):
        raise UserError(
            f"{name} predicts {', '.join(alike[0].labels)}, and the task's labels are "
            f"{', '.join(wanted.labels)}. If they mean the same, give the task's names in the "
            "model's order, as the top-level setting `labels`. If not, train it for some steps"
        )
