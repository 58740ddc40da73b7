"""The least work that a model's shape allows."""

import math
from typing import Any

import numpy as np

from kvrelay.core.bundle import Bundle
from kvrelay.core.cache_layout import CacheLayout, KVDType
from kvrelay.core.config import TextConfig


def prefill_operations(text: TextConfig, tokens: int) -> int:
    """Multiplications: each weight a token uses, and scores and values for each causal pair."""
    pairs = tokens * (tokens + 1) // 2
    return tokens * sum(text.layer_weights) + pairs * 2 * text.query_channels


def weights_read(bundle: Bundle) -> int:
    """Bytes for each token, scales included: the decoder's layers and head.

    Of a layer's experts, a token reads only those that it chooses.
    """
    return sum(_read_of(piece) for name, piece in bundle.pieces.items() if name.startswith("text."))


def _read_of(piece: dict[str, Any]) -> int:
    sizes = {
        name: math.prod(tensor["shape"]) * np.dtype(tensor["dtype"]).itemsize
        for name, tensor in piece["tensors"].items()
    }
    if not (experts := piece["options"].get("experts")):
        return sum(sizes.values())
    routed = sum(size for name, size in sizes.items() if name.startswith("experts."))
    return sum(sizes.values()) - routed + routed * experts["chosen"] // experts["count"]


def bytes_per_token(text: TextConfig, context: int) -> int:
    """What one stream must read for a token: int8 layers, chosen experts, head, KV and state."""
    weights = sum(text.layer_weights) + text.vocab_size * text.hidden_size
    state = 4 * sum(layer.state_size for layer in text.recurrent_layers.values())
    return weights + state + context * CacheLayout(text.layers, KVDType.INT8).position_bytes
