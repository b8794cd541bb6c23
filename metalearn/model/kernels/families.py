"""The architectures that run on packed batches, by how they get there.

Packing is right only if nothing but attention mixes tokens, and only positions say where a token
is. No short test can prove that, so each architecture is named here, and has been read and tested.
"""

from typing import Any

from metalearn.model.pretrained import ROBERTA_FAMILY

BERT_FAMILY = ("bert", *ROBERTA_FAMILY)
WITH_POSITION_BIAS = ("deberta-v2", "mpnet")
"""They add a term for each pair of places to attention's scores, which FlashAttention cannot."""
WITH_BERT_LAYERS = (*BERT_FAMILY, "electra", "rembert", *WITH_POSITION_BIAS)
"""We call the parts of their layers one by one, and so can cut the last layer short."""
DECODERS = ("gpt2", "llama", "mistral", "qwen2", "qwen3")
THROUGH_INTERFACE = (
    *DECODERS,
    "albert",
    "distilbert",
    "modernbert",
    "roberta-prelayernorm",
    "xlm-roberta-xl",
)


def can_pack(config: Any) -> bool:
    if config.model_type == "deberta-v2" and (
        getattr(config, "conv_kernel_size", 0) > 0  # a convolution would mix neighbouring texts
        or not (config.relative_attention and config.pos_att_type)
    ):
        return False
    if config.model_type in WITH_BERT_LAYERS:
        return not getattr(config, "is_decoder", False)
    return config.model_type in THROUGH_INTERFACE


def has_position_bias(config: Any) -> bool:
    return config.model_type in WITH_POSITION_BIAS
