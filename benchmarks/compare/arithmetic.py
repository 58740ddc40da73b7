"""The least work that a model's shape allows."""

from benchmarks.compare.setup import Model
from kvrelay.core.bundle import Bundle
from kvrelay.core.config import TextConfig
from kvrelay.export.resolving import resolve_bundle


def bundle_of(model: Model) -> Bundle:
    return resolve_bundle(model.name, None)


def layer_weights(text: TextConfig) -> int:
    attention = 2 * (text.heads + text.kv_heads) * text.head_dim
    return text.layers * text.hidden_size * (attention + 3 * text.mlp_size)


def prefill_operations(text: TextConfig, tokens: int) -> int:
    """Multiplications: every weight once a token, and scores and values for each causal pair."""
    pairs = tokens * (tokens + 1) // 2
    return tokens * layer_weights(text) + pairs * 2 * text.layers * text.heads * text.head_dim


def bytes_per_token(text: TextConfig, context: int) -> int:
    """What one stream must read for a token: int8 layers and head, and its float16 KV."""
    weights = layer_weights(text) + text.vocab_size * text.hidden_size
    return weights + context * text.kv_bytes_per_position
