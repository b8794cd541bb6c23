"""Benchmark inputs that need no network.

The model has XLM-R base's shape and random weights. The text is random, with the lengths of XNLI
and FarsTail.
"""

from pathlib import Path

import numpy as np
lazy from tokenizers import Tokenizer, models, pre_tokenizers, processors
lazy from transformers import PreTrainedTokenizerFast, XLMRobertaConfig, XLMRobertaModel

lazy from metalearn.model.export import save_on_any_rank

_VOCABULARY = 250_002
_SPECIALS = {"cls_token": "<s>", "pad_token": "<pad>", "sep_token": "</s>", "unk_token": "<unk>"}


def write_model(folder: Path, vocabulary: int = _VOCABULARY, **shape: int) -> None:
    """`shape` has the settings of the config that are not to be XLM-R base's."""
    words = [*_SPECIALS.values(), *map(str, range(len(_SPECIALS), vocabulary))]
    backend = Tokenizer(
        models.WordLevel({word: number for number, word in enumerate(words)}, unk_token="<unk>")
    )
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, model_input_names=["input_ids", "attention_mask"], **_SPECIALS
    )
    tokenizer.save_pretrained(folder)
    config = XLMRobertaConfig(
        vocab_size=vocabulary, max_position_embeddings=514, type_vocab_size=1, **shape
    )
    save_on_any_rank(XLMRobertaModel(config), folder)


def write_data(folder: Path, rows: int = 5010) -> None:
    """Write random NLI files. Each language has 6,500 words, about what XNLI's test sets use."""
    random = np.random.default_rng(0)
    files = [
        (f"xnli/{split}-{code}.tsv", 46)
        for code in ("en", "es", "de", "fr")
        for split in ("test", "dev")
    ]
    files += [(f"farstail/{split}-word.csv", 77) for split in ("Train", "Val", "Test")]
    for number, (name, mean_length) in enumerate(files):
        lines = ["premise\thypothesis\tlabel"]
        first_word = len(_SPECIALS) + 6500 * min(number // 2, 4)
        for row, length in enumerate(random.gamma(6, (mean_length - 4) / 6, rows).astype(int) + 2):
            words = list(map(str, first_word + random.integers(6500, size=length)))
            cut = length // 3 + 1
            premise, hypothesis = " ".join(words[cut:] or words), " ".join(words[:cut])
            lines.append(f"{premise}\t{hypothesis}\t{'enc'[row % 3]}")
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("\n".join(lines) + "\n")
