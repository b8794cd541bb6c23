"""Cutting a long passage into overlapping windows, each of which repeats the question."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from metalearn.data.examples import Example
from metalearn.data.store import TokenStore
from metalearn.tasks.by_word import template

QUESTION, PASSAGE = 0, 1


@dataclass(frozen=True)
class Tokens:
    """A question with its passage, or with a window of it."""

    ids: np.ndarray
    types: np.ndarray
    characters: np.ndarray
    """Each token's start and end, in its own text."""
    parts: np.ndarray
    """QUESTION, PASSAGE, or -1 for a special token."""
    places: np.ndarray
    """Each token's position in the whole pair, before it was cut into windows."""

    def bounds(self, part: int) -> tuple[int, int]:
        """The first and last token of the question or the passage."""
        inside = np.flatnonzero(self.parts == part)
        return (int(inside[0]), int(inside[-1])) if len(inside) else (0, 0)

    def covering(self, part: int, start: int, end: int) -> tuple[int, int] | None:
        """The places of the first and last token that touch these characters."""
        touched = self.places[
            (self.parts == part) & (self.characters[:, 1] > start) & (self.characters[:, 0] < end)
        ]
        return (int(touched[0]), int(touched[-1])) if len(touched) else None

    def holding(self, places: tuple[int, int] | None) -> tuple[int, int] | None:
        """Map a span of `places` to this window's token indexes, or None unless all are in it."""
        if places is None:
            return None
        first, beyond = self.places.searchsorted([places[0], places[1] + 1]).tolist()
        return (first, beyond - 1) if beyond - first == places[1] + 1 - places[0] else None

    def windows(self, length: int, overlap: int) -> list[Tokens]:
        """Cut into windows of at most `length` tokens. The question takes at most a sixth."""
        question = np.flatnonzero(self.parts == QUESTION)[: length // 6]
        passage = np.flatnonzero(self.parts == PASSAGE)
        frame = np.concatenate([np.flatnonzero(self.parts == -1), question])
        room = length - len(frame)
        overlap = min(overlap, room // 2)
        starts = range(0, max(1, len(passage) - overlap), room - overlap)
        kept = (np.sort(np.concatenate([frame, passage[start : start + room]])) for start in starts)
        return [
            Tokens(self.ids[at], self.types[at], self.characters[at], self.parts[at], at)
            for at in kept
        ]


def tokenise(examples: Sequence[Example], tokenizer: Any) -> Iterator[Tokens]:
    """Yield each example's question and passage as one pair, with its special tokens.

    A text is tokenised once, however many questions share it.
    """
    texts = list({text: None for example in examples for text in (example.first, example.second)})
    alone = tokenizer(
        texts,
        add_special_tokens=False,
        truncation=False,
        return_offsets_mapping=True,
        verbose=False,
    )
    tokens = {
        text: np.column_stack([np.array(ids, np.int32), np.array(offsets, np.int32).reshape(-1, 2)])
        for text, ids, offsets in zip(
            texts, alone["input_ids"], alone["offset_mapping"], strict=True
        )
    }
    frame = template(tokenizer, is_pair=True)
    for example in examples:
        own = tokens[example.first], tokens[example.second]
        pieces = [
            own[part] if part >= 0 else np.array([[token, 0, 0]], np.int32)
            for part, _, token in frame
        ]
        parts, types, _ = np.repeat(frame, list(map(len, pieces)), 0).T
        joined = np.concatenate(pieces)
        yield Tokens(
            joined[:, 0], types.astype(np.uint8), joined[:, 1:], parts, np.arange(len(joined))
        )


def window_arrays(windows: Sequence[Tokens], rows: Sequence[int]) -> dict[str, np.ndarray]:
    arrays = {
        name: np.concatenate([getattr(one, name) for one in windows])
        for name in ("ids", "types", "characters")
    }
    lengths = np.array([len(one.ids) for one in windows])
    return arrays | {
        "lengths": lengths,
        "classes": np.zeros(len(rows), int),
        "rows": np.array(rows),
    }


def best_windows(scores: np.ndarray, store: TokenStore) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each question's highest-scoring window, and all of its windows."""
    for windows in np.split(np.arange(len(store)), np.flatnonzero(np.diff(store.rows)) + 1):
        yield int(windows[scores[windows].argmax()]), windows


def span_text(text: str, characters: np.ndarray, first: int, last: int) -> str:
    return text[characters[first, 0] : characters[last, 1]].strip()
