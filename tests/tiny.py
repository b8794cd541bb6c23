"""Tiny random models with real tokenizers. `python -m tests.tiny FOLDER` writes an XLM-R."""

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


DECODERS = ("gpt2", "llama", "mistral", "olmo", "qwen2", "qwen3")
_TRANSFORMER = {
    "decoder_layers": 2,
    "decoder_attention_heads": 3,
    "encoder_ffn_dim": 23,
    "decoder_ffn_dim": 23,
    "init_std": 0.2,
}
OWN_SIZES = {
    "albert": {"embedding_size": 10},
    "bart": _TRANSFORMER,
    "deberta-v2": {
        "pooler_hidden_size": 18,
        "relative_attention": True,
        "pos_att_type": ["p2c", "c2p"],
        "norm_rel_ebd": "layer_norm",
        "position_buckets": 8,
        "share_att_key": True,
    },
    "distilbert": {"hidden_dim": 23},
    "llama": {"num_key_value_heads": 1},
    "mistral": {"num_key_value_heads": 3, "sliding_window": 5},
    "modernbert": {
        "cls_token_id": 0,
        "sep_token_id": 2,
        "local_attention": 8,
        "classifier_pooling": "mean",
    },
    "qwen2": {
        "num_key_value_heads": 1,
        "use_sliding_window": True,
        "sliding_window": 5,
        "max_window_layers": 1,
    },
    "qwen3": {"num_key_value_heads": 1, "head_dim": 4},
    "rembert": {"input_embedding_size": 10},
    "t5": {"d_kv": 6, "d_ff": 23, "num_decoder_layers": 2, "decoder_start_token_id": 1},
}


def write_model(folder, model_type="xlm-roberta", files="*.tsv", topics=False, **settings):
    """A decoder's tokenizer is as they usually are: it has no padding token, and adds no token."""
    splitter = pre_tokenizers.Whitespace()
    paths = [path for path in SAMPLE.glob(files) if topics or "topics" not in path.name]
    text = " ".join(path.read_text(encoding="utf-8") for path in paths) + " کجاست ؟"
    words = sorted({word for word, _ in splitter.pre_tokenize_str(text)})
    vocabulary = ["<s>", "<pad>", "</s>", "<unk>", *words, *(f"unused{n}" for n in range(40))]
    backend = Tokenizer(
        models.WordLevel({word: n for n, word in enumerate(vocabulary)}, unk_token="<unk>")
    )
    backend.pre_tokenizer = splitter
    if model_type in DECODERS:
        specials = {"bos_token": "<s>", "eos_token": "</s>"}
    else:
        specials = {"cls_token": "<s>", "pad_token": "<pad>", "sep_token": "</s>"}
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
    PreTrainedTokenizerFast(
        tokenizer_object=backend, model_input_names=inputs, **specials, unk_token="<unk>"
    ).save_pretrained(folder)
    tokens = {"vocab_size": len(vocabulary), "pad_token_id": None if model_type in DECODERS else 1}
    if model_type in (*DECODERS, "modernbert", "t5"):
        tokens |= {"bos_token_id": 0, "eos_token_id": 2}
    settings = SIZES | tokens | OWN_SIZES.get(model_type, {}) | settings
    config = AutoConfig.for_model(model_type, initializer_range=0.2, **settings)
    torch.manual_seed(0)
    AutoModel.from_config(config).save_pretrained(folder)
    return Path(folder)


if __name__ == "__main__":
    write_model(sys.argv[1])
