"""Tokenising many texts by tokenising each different word once, which gives the same tokens."""

import itertools
import unicodedata
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

from metalearn.data.examples import Text

_FEWEST_TEXTS = 64
"""Fewer share too few words."""
_MOST_WORDS = 500_000
_KNOWN_WORDS: WeakKeyDictionary[Any, dict[str, tuple[int, ...]]] = WeakKeyDictionary()
"""For each tokenizer, the tokens of the words that it has been given."""
_SPLIT_AT_SPACES = {"WhitespaceSplit", "Whitespace", "BertPreTokenizer"}
_NORMALISE_WORDS_APART = {"Precompiled", "BertNormalizer", "Lowercase", "NFC", "NFKC"}
_MODELS = {"Unigram", "WordPiece", "WordLevel"}

Template = list[tuple[int, int, int]]
"""An entry for each special token and each text: which text it is (or -1), its type and its id."""


def tokenise_texts(
    texts: Sequence[str | Text], tokenizer: Any, max_length: int
) -> tuple[list[list[int]], list[list[int]]]:
    """The token ids and token types of each text or pair, with special tokens and cut to length."""
    ids: list[list[int]] = [[] for _ in texts]
    types = ids.copy()
    left: Sequence[int] = range(len(texts))
    if len(texts) >= _FEWEST_TEXTS and _takes_words_apart(tokenizer):
        left = _fill_by_word(texts, tokenizer, max_length, ids, types)
    if left:
        encoded = tokenizer(
            [texts[place] for place in left],
            truncation=True,
            max_length=max_length,
            return_attention_mask=False,
        )
        for place, own in zip(left, encoded["input_ids"], strict=True):
            ids[place], types[place] = own, [0] * len(own)
        for place, own in zip(left, encoded.get("token_type_ids", ()), strict=False):
            types[place] = own
    return ids, types


def template(tokenizer: Any, is_pair: bool) -> Template:
    """How the tokenizer puts special tokens around a text, or a pair."""
    encoded = tokenizer("a", "b") if is_pair else tokenizer("a")
    ids = encoded["input_ids"]
    parts = [-1 if part is None else part for part in encoded.sequence_ids()]
    entries = zip(parts, encoded.get("token_type_ids", [0] * len(ids)), ids, strict=True)
    return [
        entry
        for place, entry in enumerate(entries)
        if entry[0] < 0 or entry[0] not in parts[:place]
    ]


def _fill_by_word(
    texts: Sequence[str | Text],
    tokenizer: Any,
    max_length: int,
    ids: list[list[int]],
    types: list[list[int]],
) -> list[int]:
    """Fill in `ids` and `types`. Returns the places of the texts that the tokenizer must do."""
    rows = [(text,) if isinstance(text, str) else text for text in texts]
    # The others would be cut, or are in a script with no spaces.
    short = {
        text
        for text in itertools.chain.from_iterable(rows)
        if len(text) < 16 * (spaces := text.count(" ") + 4) and spaces < max_length
    }
    of_word = _known_words(tokenizer, set(" ".join(short).split(" "))).__getitem__
    of_text = {}
    for text in short:
        try:
            of_text[text] = list(itertools.chain.from_iterable(map(of_word, text.split(" "))))
        except KeyError:  # one of its words does not stand apart
            continue
    templates, left = {1: template(tokenizer, False), 2: template(tokenizer, True)}, []
    for place, row in enumerate(rows):
        if row[0] not in of_text or row[-1] not in of_text:
            left.append(place)
            continue
        own_ids, own_types = list[int](), list[int]()
        for part, token_type, token in templates[len(row)]:
            piece = of_text[row[part]] if part >= 0 else [token]
            own_ids += piece
            own_types += [token_type] * len(piece)
        ids[place], types[place] = own_ids, own_types
        if len(own_ids) > max_length:
            left.append(place)
    return left


def _known_words(tokenizer: Any, words: set[str]) -> dict[str, tuple[int, ...]]:
    """The tokens of earlier words, and of all these that can be tokenised alone."""
    known = _KNOWN_WORDS.setdefault(tokenizer, {})
    if len(known) > _MOST_WORDS:
        known.clear()
    new = [word for word in words if word not in known and _stands_apart(word)]
    backend = tokenizer.backend_tokenizer
    backend.no_padding()  # transformers sets these two again at each call
    backend.no_truncation()
    encodings = backend.encode_batch_fast(new, add_special_tokens=False)
    known.update(zip(new, (tuple(one.ids) for one in encodings), strict=True))
    return known


def _stands_apart(word: str) -> bool:
    """A leading accent joins the space before it, and is normalised together with that."""
    edges = f" {word[:1]}\n{word[-1:]} "
    return word.isascii() or len(list(unicodedata.iter_graphemes(edges))) == len(edges)


def _takes_words_apart(tokenizer: Any) -> bool:
    """Whether a word's tokens are the same whatever lies beyond the spaces around it."""
    if not tokenizer.is_fast:
        return False
    backend = tokenizer.backend_tokenizer
    splitters, normalisers = _steps(backend.pre_tokenizer), _steps(backend.normalizer)
    return (
        _name(backend.model) in _MODELS
        and bool(splitters)
        and _name(splitters[0]) in _SPLIT_AT_SPACES
        and all(
            _name(one) == "Metaspace" and one.prepend_scheme == "always" for one in splitters[1:]
        )
        and all(_name(one) in _NORMALISE_WORDS_APART for one in normalisers)
        and not any(" " in str(token) for token in backend.get_added_tokens_decoder().values())
    )


def _steps(stage: Any) -> list[Any]:
    if stage is None:
        return []
    return list(stage) if _name(stage) == "Sequence" else [stage]


def _name(step: Any) -> str:
    return type(step).__name__
