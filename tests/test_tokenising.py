"""Tokenising each word once gives what transformers gives."""

import io
import random

import pytest
import sentencepiece
from tokenizers import normalizers, pre_tokenizers
from transformers import AutoTokenizer, BertTokenizer, XLMRobertaTokenizer

from metalearn.tasks.by_word import tokenise_texts
from tests.tiny import SAMPLE

LINES = (SAMPLE / "de.train.tsv").read_text(encoding="utf-8").splitlines()
ODD = [*"ab \t\n\xa0\u200c\u0301\u0600\u0e33\u3000\u2581\xa8中é\0", " ", " ", "<mask>", "[SEP]"]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    unigram, word_piece = map(tmp_path_factory.mktemp, ("unigram", "word-piece"))
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*LINES, "".join(ODD[:-5])]),
        model_writer=model,
        vocab_size=75,
        character_coverage=1.0,
        minloglevel=2,
    )
    (unigram / "sentencepiece.bpe.model").write_bytes(model.getvalue())
    XLMRobertaTokenizer.from_pretrained(unigram).save_pretrained(unigram)
    letters = sorted(set("".join(LINES).lower()) - set(" \t"))
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *("##" + x for x in letters)]
    BertTokenizer({token: n for n, token in enumerate(tokens)}).save_pretrained(word_piece)
    return {"unigram": unigram, "word-piece": word_piece}


def texts():
    chance = random.Random(0)
    odd = ["".join(chance.choices(ODD, k=chance.randrange(9))) for _ in range(1200)]
    pairs = [tuple(line.split("\t")[:2]) for line in LINES]
    return [*pairs, *odd[:400], *zip(odd[400:800], odd[800:], strict=True)]


def assert_same_tokens(tokenizer, max_length=40):
    ids, types = tokenise_texts(texts(), tokenizer, max_length)
    expected = tokenizer(texts(), truncation=True, max_length=max_length)
    assert ids == expected["input_ids"]
    assert types == expected.get("token_type_ids", [[0] * len(one) for one in ids])


@pytest.mark.parametrize("name", ["unigram", "word-piece"])
def test_tokenising_by_word_gives_the_same_tokens(folders, name, monkeypatch):
    tokenizer = AutoTokenizer.from_pretrained(folders[name])
    assert_same_tokens(tokenizer)
    given, call = [], type(tokenizer).__call__

    def recording(self, *arguments, **options):
        given.extend(arguments[0])
        return call(self, *arguments, **options)

    monkeypatch.setattr(type(tokenizer), "__call__", recording)
    tokenise_texts(texts(), tokenizer, 512)
    assert not set(given) & set(texts()[: len(LINES)])


@pytest.mark.parametrize(
    "change",
    [
        lambda backend: backend.add_tokens(["a b"]),
        lambda backend: setattr(backend, "normalizer", normalizers.Replace("a b", "b")),
        lambda backend: setattr(backend, "pre_tokenizer", pre_tokenizers.Metaspace()),
    ],
)
def test_a_tokenizer_that_looks_across_spaces_is_given_whole_texts(folders, change):
    tokenizer = AutoTokenizer.from_pretrained(folders["unigram"])
    change(tokenizer.backend_tokenizer)
    assert_same_tokens(tokenizer)
