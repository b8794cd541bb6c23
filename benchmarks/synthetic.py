"""A model of XLM-R base's shape with random weights, and random text of XNLI's and FarsTail's lengths. No network."""

from pathlib import Path

import numpy as np
lazy from tokenizers import Tokenizer, models, pre_tokenizers, processors
lazy from transformers import PreTrainedTokenizerFast, XLMRobertaConfig, XLMRobertaModel

_VOCABULARY = 250_002
_SPECIALS = {"cls_token": "<s>", "pad_token": "<pad>", "sep_token": "</s>", "unk_token": "<unk>"}


def write_model(folder: Path) -> None:
    words = [*_SPECIALS.values(), *map(str, range(len(_SPECIALS), _VOCABULARY))]
    backend = Tokenizer(
        models.WordLevel({word: number for number, word in enumerate(words)}, unk_token="<unk>")
    )
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, model_input_names=["input_ids"], **_SPECIALS
    )
    tokenizer.save_pretrained(folder)
    config = XLMRobertaConfig(
        vocab_size=_VOCABULARY, max_position_embeddings=514, type_vocab_size=1
    )
    XLMRobertaModel(config).save_pretrained(folder)


def write_data(folder: Path) -> None:
    """Each language has 6,500 words of its own, which is about what XNLI's test sets use."""
    random = np.random.default_rng(0)
    files = [
        (f"xnli/{split}-{code}.tsv", 46)
        for code in ("en", "es", "de", "fr")
        for split in ("test", "dev")
    ]
    files += [(f"farstail/{split}-word.csv", 77) for split in ("Train", "Val", "Test")]
    for number, (name, mean_length) in enumerate(files):
        lines, first_word = (
            ["premise\thypothesis\tlabel"],
            len(_SPECIALS) + 6500 * min(number // 2, 4),
        )
        for row, length in enumerate(random.gamma(6, (mean_length - 4) / 6, 5010).astype(int) + 2):
            words = list(map(str, first_word + random.integers(6500, size=length)))
            lines.append(
                f"{' '.join(words[length // 3 + 1 :] or words)}\t{' '.join(words[: length // 3 + 1])}\t{'enc'[row % 3]}"
            )
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("\n".join(lines) + "\n")
