"""Which stages' models are the bases of LoRA adapters, and so must not be deleted."""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from metalearn.errors import UserError
from metalearn.files import digest, write_text
from metalearn.model.adapter_folder import BASE_FILE, Base
from metalearn.model.pretrained import base_folder
from metalearn.paths import exists, matching

_ADAPTERS = ("*/model", "evaluations/*/*/model")
# It lists the other folders of runs that have adapters of this one's models.
_BORROWERS = ".borrowers"


def bases_in_use(out: Path, going: Collection[Path] = ()) -> set[Path]:
    """The bases of all adapters, but for those in the folders that are `going` to be deleted."""
    others = [Path(note.read_text("utf-8")) for note in matching(out / _BORROWERS, "[!.]*")]
    going, bases = set(going), set[Path]()
    for folder in (out, *others):
        with suppress(PermissionError):  # somebody else's
            for pattern in _ADAPTERS:
                for file in matching(folder, f"{pattern}/{BASE_FILE}"):
                    if going.isdisjoint(file.parents):
                        bases.update(_base(file.parent))
    return bases


def borrow(model: Path, out: Path) -> None:
    """Note that `out` will have adapters of `model`, if its base is a stage of another folder."""
    stage = base_folder(model).resolve().parent
    if exists(stage / "stage.json") and stage.parent != out.resolve():
        with suppress(OSError):  # it may be read-only
            write_text(stage.parent / _BORROWERS / digest(str(out))[:16], str(out))


def _base(adapter: Path) -> list[Path]:
    with suppress(FileNotFoundError, UserError):  # it has just been deleted, or is of no use
        if base := Base.of(adapter).find(adapter):
            return [base]
    return []
