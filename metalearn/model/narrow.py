"""A model's configuration with narrow layers, for trials that must be quick."""

import math
import re
from collections.abc import Mapping
from typing import Any

UNITS_IN_A_HEAD = 8
_WIDTHS = re.compile(
    r".*(hidden|intermediate|embedding|head)_size|(.*_)?dim|d_(model|ff|kv|head|inner)|n_(embd|inner)"
)


def narrowed(settings: Mapping[str, Any], config: Any) -> dict[str, Any]:
    """`settings`, which `config` was made from, with every width divided by the same factor."""
    head = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    factor = math.gcd(config.hidden_size, max(1, head // UNITS_IN_A_HEAD))
    return {
        key: max(1, value // factor) if type(value) is int and _WIDTHS.fullmatch(key) else value
        for key, value in settings.items()
    }
