"""A recipe together with its data and model on disk, named by all that decides its result."""

from pathlib import Path
from typing import Any

from metalearn.config.settings import Settings
from metalearn.data.corpus import Corpus
from metalearn.data.store import TokenStore
from metalearn.experiments.recipe import Recipe
from metalearn.files import digest

# Raised when a change in the code gives other results for the same settings and data.
RESULTS_VERSION = 1


class Split(Settings):
    store: Path
    digest: str
    """Of the tokens and labels, so that it does not depend on a file's place or format."""
    files: list[dict[str, str]]
    """Each source's address and SHA-256, for the record."""


class Stage(Settings):
    recipe: Recipe
    parent: str | None
    """The name of the stage whose model this one starts from."""
    pretrained: Path
    pretrained_digest: str
    data: dict[str, dict[str, Split]]

    @property
    def identity(self) -> dict[str, Any]:
        recipe = self.recipe
        return recipe.model_dump(mode="json", exclude={"parent", "model", "tasks"}) | {
            "version": RESULTS_VERSION,
            "start": self.parent or self.pretrained_digest,
            "tasks": {name: [task.kind, task.language] for name, task in recipe.tasks.items()},
            "data": {
                task: {name: split.digest for name, split in splits.items()} for task, splits in self.data.items()
            },
        }

    @property
    def name(self) -> str:
        return f"{self.recipe.role}-{self.recipe.method}-{digest(self.identity)[:12]}"

    def store(self, task: str, split: str) -> TokenStore:
        return TokenStore(self.data[task][split].store, getattr(self.recipe.max_rows, split))

    def corpus(self, tasks: list[str], split: str) -> Corpus:
        return Corpus({task: self.store(task, split) for task in tasks})
