"""A recipe together with its data and model on disk, named by all that decides its result."""

from pathlib import Path
from typing import Any, Self

import numpy as np

from metalearn.config.settings import Settings
from metalearn.data.corpus import Corpus
from metalearn.data.holdout import in_test_sets
from metalearn.data.sampling import Purpose, generator
from metalearn.data.store import TokenStore, store_facts
from metalearn.files import digest, read_versioned
from metalearn.runs.folders import FORMAT, StageFolder
from metalearn.training.recipe import Recipe

# Raised when a change in the code gives other results for the same settings and data.
RESULTS_VERSION = 1
IN_TEST = "whose passage is in a test set"


class Split(Settings):
    store: Path
    digest: str
    """Of the tokens and labels, so that it does not depend on a file's place or format."""
    files: list[dict[str, str]]
    """Each source's address, SHA-256 and path on disk."""


class Embedder(Settings):
    """The model that embeds pairs for DReCa, with the training tasks as its own tokenizer gives them."""

    pretrained: Path
    digest: str
    data: dict[str, Split]


class Stage(Settings):
    recipe: Recipe
    parent: str | None
    """The name of the stage whose model this one starts from."""
    pretrained: Path
    pretrained_digest: str
    data: dict[str, dict[str, Split]]
    embedder: Embedder | None = None
    overlap: dict[str, int] = {}
    """By task, the test rows that this stage or its parent also trains on."""
    seen: list[str] = []
    """The tasks that would pass for zero-shot, but whose rows are among those trained on."""

    @classmethod
    def of(cls, folder: StageFolder) -> Self:
        return cls.model_validate(read_versioned(folder.path / "stage.json", FORMAT)["stage"])

    @property
    def identity(self) -> dict[str, Any]:
        recipe = self.recipe
        identity = recipe.model_dump(mode="json", exclude={"parent", "model", "tasks"})
        if self.embedder:
            identity["settings"]["dreca"]["model"] = self.embedder.digest
        return identity | {
            "version": RESULTS_VERSION,
            "start": self.parent or self.pretrained_digest,
            "tasks": {name: [task.kind, task.language] for name, task in recipe.tasks.items()},
            "data": {
                task: {name: split.digest for name, split in splits.items()}
                for task, splits in self.data.items()
            },
        }

    @property
    def name(self) -> str:
        return f"{self.recipe.role}-{self.recipe.method}-{digest(self.identity)[:12]}"

    def is_zero_shot(self, target: str | None) -> bool:
        """For one of the stage's targets: by the settings, and as the data bears them out."""
        return self.recipe.for_target(target).zero_shot and target not in self.seen

    def store(self, task: str, split: str, of: Split | None = None) -> TokenStore:
        """The rows of a split that the stage uses. `of` is the same split under another tokenizer."""
        recipe = self.recipe
        store = TokenStore.open((of or self.data[task][split]).store)
        if unfit := list(self._unfit(task, split, store).values()):
            store = store.where(~np.any(unfit, 0))
        store = store.at_most(getattr(recipe.max_rows, split))
        if (task, split) == (recipe.target, "train") and (
            count := recipe.settings["examples_per_class"]
        ):
            return store.per_class(count, generator(recipe.seed, Purpose.LABELLED))
        return store

    def left_out(self, task: str, split: str) -> dict[str, int]:
        """The rows that the stage does not use, by reason."""
        folder = self.data[task][split].store
        store, counts = TokenStore.open(folder), store_facts(folder)["skipped"]
        for reason, unfit in self._unfit(task, split, store).items():
            counts[reason] = len(np.unique(store.rows[unfit]))
        return {reason: count for reason, count in counts.items() if count}

    def _unfit(self, task: str, split: str, store: TokenStore) -> dict[str, np.ndarray]:
        """By reason, the sequences to keep from training or from the choice of a model. A test set keeps them all."""
        recipe, reasons = self.recipe, {}
        if store.passages is not None and (
            split == "train" or (split == "dev" and task in recipe.chosen_on)
        ):
            tests = [
                (TokenStore.open(splits["test"].store), recipe.tasks[name].language)
                for name, splits in self.data.items()
                if "test" in splits
            ]
            reasons[IN_TEST] = in_test_sets(store, recipe.tasks[task].language, tests)
        if split == "train":
            reasons["whose answer the model cannot give"] = (store.classes < 0) & ~reasons.get(
                IN_TEST, np.False_
            )
        return reasons

    def corpus(self, tasks: list[str], split: str) -> Corpus:
        return Corpus({task: self.store(task, split) for task in tasks})
