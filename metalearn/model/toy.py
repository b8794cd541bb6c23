"""A tiny XLM-R with random weights, to try a machine with. It needs no download."""

from pathlib import Path

import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModel, PreTrainedTokenizerFast

from metalearn.model.export import save_on_any_rank
from metalearn.model.loading import quieten_transformers

_SPECIAL = {"cls_token": "<s>", "pad_token": "<pad>", "sep_token": "</s>"}
# Its attention heads are as wide as a real model's, so that it takes the same kernels.
_SHAPE = {"hidden_size": 128, "num_attention_heads": 2, "intermediate_size": 128}


def write_toy_model(folder: Path) -> None:
    """Its tokens are bytes. It is the same every time."""
    quieten_transformers()
    tokens = [*_SPECIAL.values(), *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel()
    backend.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>", pair="<s> $A </s> $B </s>", special_tokens=[("<s>", 0), ("</s>", 2)]
    )
    PreTrainedTokenizerFast(
        tokenizer_object=backend, model_input_names=["input_ids", "attention_mask"], **_SPECIAL
    ).save_pretrained(folder)
    config = AutoConfig.for_model(
        "xlm-roberta", vocab_size=len(tokens), num_hidden_layers=2, **_SHAPE
    )
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        save_on_any_rank(AutoModel.from_config(config), folder)
