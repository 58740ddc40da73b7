"""Cuts any family's decoder into the pieces and tables that `Decoder` loads."""

from collections.abc import Sequence

from kvrelay.core.config import TextConfig
from kvrelay.core.layers import AttentionLayer, Layer
from kvrelay.models.decoder_weights import AttentionInput, CrossAttentionInput, DecoderWeights
from kvrelay.models.folding import balanced_mlp, reading, rotate, stacked, writing
from kvrelay.models.pieces import Affine, Parts, Piece

# Logits are wide, and a lowered program keeps room for its largest output.
HEAD_ROWS = 16


def has_own_input(layers: Sequence[Layer], index: int) -> bool:
    """Whether a layer needs an `in` piece. Between two of self-attention, one piece does both."""
    pair = layers[max(index - 1, 0) : index + 1]
    return len(pair) < 2 or not all(isinstance(layer, AttentionLayer) for layer in pair)


def piece_count(config: TextConfig) -> int:
    inputs = sum(has_own_input(config.layers, index) for index in range(len(config.layers)))
    return inputs + len(config.layers) + len(config.cross_layers) + 1


def decoder_parts(config: TextConfig, weights: DecoderWeights, sources: Sequence[int]) -> Parts:
    """`sources` gives each layer's index in `weights`, which may hold more layers than are kept."""
    eps = {"eps": config.norm_eps}
    yield "text.embeddings", rotate(weights.embeddings())
    for index, source in enumerate(sources):
        name, options = f"text.{index}", eps
        if has_own_input(config.layers, index):
            yield from _input_parts(name, weights.attention_input(source), eps)
        linears = _block_linears(weights, source)
        if index in config.cross_layers:
            options = {**eps, "masked": True}
        elif not has_own_input(config.layers, index + 1):
            linears["next"] = _qkv(weights.attention_input(sources[index + 1]))
        yield f"{name}.out", Piece("gated_block", linears, options)
    yield "text.head", Piece("projection", {"project": _head(weights)}, eps, HEAD_ROWS)


def _input_parts(name: str, source: AttentionInput, eps: dict[str, float]) -> Parts:
    if not isinstance(source, CrossAttentionInput):
        yield f"{name}.in", Piece("projection", {"project": _qkv(source)}, eps)
        return
    yield f"{name}.in", Piece("projection", {"project": reading(source.query, source.norm)}, eps)
    keys_values = reading(stacked(source.key, source.value))
    yield f"{name}.image_kv", Piece("projection", {"project": keys_values})
    yield f"{name}.key_scale", source.query_norm * source.key_norm


def _qkv(source: AttentionInput) -> Affine:
    return reading(stacked(source.query, source.key, source.value), source.norm)


def _block_linears(weights: DecoderWeights, index: int) -> dict[str, Affine]:
    mlp = weights.mlp(index)
    gate = reading(mlp.gate, mlp.norm)
    up, down = balanced_mlp(gate.weight, reading(Affine(mlp.up), mlp.norm).weight, mlp.down)
    return {
        "gate": gate,
        "up": Affine(up),
        "down": writing(Affine(down), mlp.gain),
        "out": writing(weights.attention_output(index)),
    }


def _head(weights: DecoderWeights) -> Affine:
    source = weights.unembedding()
    return reading(source.linear, source.norm)
