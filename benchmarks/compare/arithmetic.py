"""The least work that a model's shape allows."""

from kvrelay.core.bundle import Bundle
from kvrelay.core.cache_layout import CacheLayout, KVDType
from kvrelay.core.config import TextConfig


def prefill_operations(text: TextConfig, tokens: int) -> int:
    """Multiplications: every weight once a token, and scores and values for each causal pair."""
    pairs = tokens * (tokens + 1) // 2
    return tokens * sum(text.layer_weights) + pairs * 2 * text.query_channels


def weights_read(bundle: Bundle) -> int:
    """Bytes for each token, scales included: the files of the decoder's layers and head."""
    return sum(file.size for name, file in bundle.files.items() if name.startswith("text."))


def bytes_per_token(text: TextConfig, context: int) -> int:
    """What one stream must read for a token: int8 layers, head and KV, and any state."""
    weights = sum(text.layer_weights) + text.vocab_size * text.hidden_size
    state = 4 * sum(layer.state_size for layer in text.recurrent_layers.values())
    return weights + state + context * CacheLayout(text.layers, KVDType.INT8).position_bytes
