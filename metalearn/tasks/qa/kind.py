from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from metalearn.config.settings import Layout, Lengths
from metalearn.data.examples import Example
from metalearn.data.store import Encoded, TokenStore
from metalearn.tasks.base import TaskKind
from metalearn.tasks.qa.metric import match
from metalearn.tasks.qa.reader import read_questions
from metalearn.tasks.qa.windows import encode_windows

if TYPE_CHECKING:
    from torch import Tensor

_LONGEST_ANSWER = 64


class QA(TaskKind):
    name, version, head, metric = "qa", 1, "span", "f1"

    def read(self, path: Path, layout: Layout, language: str | None, with_gold: bool = True) -> Iterator[Example]:
        return read_questions(path, layout, with_gold)

    def max_length(self, lengths: Lengths) -> int:
        return lengths.qa_max_length

    def _encode(self, examples: Sequence[Example], tokenizer: Any, lengths: Lengths) -> Encoded:
        return encode_windows(examples, tokenizer, lengths)

    def losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        """The mean cross entropy of the start and the end. `logits` is [window, token, 2]."""
        return -logits.log_softmax(1).gather(1, targets[:, None, :2]).mean((1, 2))

    def summarise(self, logits: Tensor, targets: Tensor) -> Tensor:
        """The best span within the passage: its first token, its last, its score, and the score of no answer."""
        import torch

        places = torch.arange(logits.shape[1], device=logits.device)
        outside = (places < targets[:, 2:3]) | (places > targets[:, 3:4])
        starts, ends = logits.masked_fill(outside[..., None], -torch.inf).unbind(-1)
        ends = torch.nn.functional.pad(ends, (0, _LONGEST_ANSWER - 1), value=-torch.inf)
        score, best = (starts[..., None] + ends.unfold(1, _LONGEST_ANSWER, 1)).flatten(1).max(1)
        first = best // _LONGEST_ANSWER
        return torch.stack([first, first + best % _LONGEST_ANSWER, score, logits[:, 0].sum(-1)], dim=1)

    def decode(self, outputs: np.ndarray, store: TokenStore, abstain: bool | None = None) -> list[dict[str, Any]]:
        """An empty answer is allowed with `abstain`: by default, if the split has unanswerable questions."""
        notes, characters, records = store.notes(), store.array("characters"), []
        if abstain is None:
            abstain = any(note.get("gold") == [] for note in notes.values())
        for windows in np.split(np.arange(len(store)), np.flatnonzero(np.diff(store.rows)) + 1):
            best = windows[outputs[windows, 2].argmax()]
            row, (first, last) = int(store.rows[best]), store.starts[best] + outputs[best, :2].astype(int)
            answer = notes[row]["passage"][characters[first, 0] : characters[last, 1]].strip()
            # A window without the answer rightly says so. The one that least says so speaks for the passage.
            if abstain and outputs[windows, 3].min() > outputs[best, 2]:
                answer = ""
            shown = {key: value for key, value in notes[row].items() if key != "passage"}
            records.append({"row": row, **shown, "prediction": answer})
        return records

    def stated_gold(self, example: Example) -> list[str]:
        return [text for _, text in example.gold]

    def judge(self, prediction: Any, gold: Any, language: str | None) -> dict[str, float]:
        return {"em": 0.0, "f1": 0.0} if prediction is None else match(str(prediction), gold, language)
