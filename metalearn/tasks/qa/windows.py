"""Cutting a long passage into overlapping windows, each of which repeats the question."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from metalearn.config.settings import Lengths
from metalearn.data.examples import Example
from metalearn.data.store import Encoded


def encode_windows(examples: Sequence[Example], tokenizer: Any, lengths: Lengths) -> Encoded:
    """A window's targets are its answer's first and last token, then its passage's. No answer is token 0."""
    pairs = [example.first for example in examples], [example.second for example in examples]
    whole = tokenizer(*pairs, truncation=False, return_offsets_mapping=True, verbose=False)
    tokens: dict[str, list[np.ndarray]] = {"ids": [], "types": [], "characters": []}
    targets, rows = [], []
    for index, example in enumerate(examples):
        ids = np.array(whole["input_ids"][index], np.int32)
        types = np.array(whole["token_type_ids"][index] if "token_type_ids" in whole else 0 * ids, np.uint8)
        characters = np.array(whole["offset_mapping"][index], np.int32)
        parts = np.array([-1 if part is None else part for part in whole.sequence_ids(index)])
        answer = _answer_tokens(example, characters, parts)
        for window in _windows(parts, lengths):
            for name, values in (("ids", ids), ("types", types), ("characters", characters)):
                tokens[name].append(values[window])
            passage = np.flatnonzero(parts[window] == 1)
            inside = answer is not None and np.isin(answer, window).all()
            span = np.searchsorted(window, answer) if answer is not None and inside else (0, 0)
            targets.append([*span, *((passage[0], passage[-1]) if len(passage) else (0, 0))])
            rows.append(example.row)
    arrays = {name: np.concatenate(pieces) for name, pieces in tokens.items()}
    arrays |= {"lengths": np.array(list(map(len, tokens["ids"]))), "classes": np.zeros(len(rows), int)}
    notes = {example.row: {**(example.notes or {}), "passage": example.second} for example in examples}
    for example in examples:
        if example.gold is not None:
            notes[example.row]["gold"] = [text for _, text in example.gold]
    return Encoded(arrays | {"targets": np.array(targets), "rows": np.array(rows)}, notes)


def _answer_tokens(example: Example, characters: np.ndarray, parts: np.ndarray) -> np.ndarray | None:
    if not example.gold:
        return None
    start, text = example.gold[0]
    touched = np.flatnonzero((parts == 1) & (characters[:, 1] > start) & (characters[:, 0] < start + len(text)))
    return touched[[0, -1]] if len(touched) else None


def _windows(parts: np.ndarray, lengths: Lengths) -> Iterator[np.ndarray]:
    """The places of each window's tokens, in order. `parts` is 0 in the question, 1 in the passage, else -1."""
    question, passage = np.flatnonzero(parts == 0)[: lengths.qa_max_length // 6], np.flatnonzero(parts == 1)
    frame = np.concatenate([np.flatnonzero(parts == -1), question])
    room = lengths.qa_max_length - len(frame)
    overlap = min(lengths.qa_overlap, room // 2)
    for start in range(0, max(1, len(passage) - overlap), room - overlap):
        yield np.sort(np.concatenate([frame, passage[start : start + room]]))
