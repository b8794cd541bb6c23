"""Tiny random encoders with real tokenizers. `python -m tests.tiny FOLDER` writes an XLM-R."""

import sys
from pathlib import Path

lazy import torch
lazy from tokenizers import Tokenizer, models, pre_tokenizers, processors
lazy from transformers import AutoConfig, AutoModel, PreTrainedTokenizerFast

SAMPLE = Path(__file__).parent.parent / "configs" / "sample"
SIZES = {
    "hidden_size": 18,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "intermediate_size": 23,
}


def write_model(folder, model_type="xlm-roberta", files="*.tsv", topics=False):
    splitter = pre_tokenizers.Whitespace()
    paths = [path for path in SAMPLE.glob(files) if topics or "topics" not in path.name]
    text = " ".join(path.read_text(encoding="utf-8") for path in paths) + " کجاست ؟"
    words = sorted({word for word, _ in splitter.pre_tokenize_str(text)})
    vocabulary = ["<s>", "<pad>", "</s>", "<unk>", *words, *(f"unused{n}" for n in range(40))]
    backend = Tokenizer(
        models.WordLevel({word: n for n, word in enumerate(vocabulary)}, unk_token="<unk>")
    )
    backend.pre_tokenizer = splitter
    backend.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>",
        pair="<s> $A </s> $B:1 </s>:1",
        special_tokens=[("<s>", 0), ("</s>", 2)],
    )
    inputs = [
        "input_ids",
        "attention_mask",
        *(["token_type_ids"] if model_type in ("bert", "electra") else []),
    ]
    specials = {"cls_token": "<s>", "pad_token": "<pad>", "sep_token": "</s>", "unk_token": "<unk>"}
    PreTrainedTokenizerFast(
        tokenizer_object=backend, model_input_names=inputs, **specials
    ).save_pretrained(folder)
    sizes = SIZES | ({"hidden_dim": 23} if model_type == "distilbert" else {})
    config = AutoConfig.for_model(
        model_type, vocab_size=len(vocabulary), pad_token_id=1, initializer_range=0.2, **sizes
    )
    torch.manual_seed(0)
    AutoModel.from_config(config).save_pretrained(folder)
    return Path(folder)


if __name__ == "__main__":
    write_model(sys.argv[1])
