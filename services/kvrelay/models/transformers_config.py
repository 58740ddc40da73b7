"""Reads what the families' transformers configs say in the same words."""

import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from typing import Any

from kvrelay.core.config import Recipe, TextConfig, require_supported
from kvrelay.core.errors import ModelError, shorten
from kvrelay.core.layers import (
    ENCODER_HEAD_STEP,
    AttentionLayer,
    Experts,
    Heads,
    Layer,
    Llama3Scaling,
    LongRope,
    Rotary,
    Yarn,
    layer_count,
)
from kvrelay.models.torch_block import ACTIVATIONS

Fields = Mapping[str, Any]

_ROPE_TYPES = ("default", "linear", "llama3", "yarn", "longrope", "proportional")


def text_fields(source: Fields, *model_types: str) -> Fields:
    """The decoder's config. One that is nested beside towers could be of any kind."""
    if "text_config" not in source:
        return source
    require_supported(source["text_config"], "model_type", *model_types)
    return source["text_config"]


def read_decoder(source: Fields, layers: Sequence[Layer], **changes: Any) -> TextConfig:
    require_supported(source, "mlp_bias", False)
    activation = "hidden_activation" if "hidden_activation" in source else "hidden_act"
    config = TextConfig(
        hidden_size=source["hidden_size"],
        vocab_size=source["vocab_size"],
        context=source["max_position_embeddings"],
        norm_eps=source["rms_norm_eps"],
        layers=tuple(layers),
        recipe=Recipe.SMOOTHQUANT,
        activation=require_supported(source, activation, *ACTIVATIONS),
    )
    return replace(config, **changes)


def read_encoder(source: Fields, layers: Sequence[Layer], **changes: Any) -> TextConfig:
    fields = {**source, "rms_norm_eps": source["layer_norm_eps"], "mlp_bias": False}
    if source["hidden_act"] == "gelu_new":  # the same function, under its older name
        fields["hidden_act"] = "gelu_pytorch_tanh"
    return read_decoder(fields, layers, layer_norm=True, **changes)


def read_padded_layers(source: Fields) -> list[AttentionLayer]:
    """Two-way layers with no RoPE. Heads of an odd size, such as TinyBERT's 26, get zeros added."""
    count = source["num_attention_heads"]
    size = source["hidden_size"] // count
    heads = Heads(count, count, size + -size % ENCODER_HEAD_STEP)
    scale = 1 / math.sqrt(size) if heads.size != size else None
    layer = AttentionLayer(heads, source["intermediate_size"], None, None, scale, two_way=True)
    return [layer] * layer_count(source["num_hidden_layers"])


def read_layers(source: Fields, **changes: Any) -> list[AttentionLayer]:
    """Every layer, with `changes` made to what `read_layer` gives."""
    indices = range(layer_count(source["num_hidden_layers"]))
    return [replace(read_layer(source, index), **changes) for index in indices]


def read_layer(source: Fields, index: int) -> AttentionLayer:
    """Without `layer_types`, a sliding window is every layer's."""
    kinds = source.get("layer_types")
    kind = kinds[index] if kinds else "sliding_attention"
    if kind not in ("full_attention", "sliding_attention"):
        raise ModelError(
            f"layer_types has {shorten(kind)}, which kvrelay does not run in this family; "
            "choose one of its models that has no recurrent layers of that kind"
        )
    queries, rope = source["num_attention_heads"], source["rope_parameters"]
    size = source.get("head_dim") or source["hidden_size"] // queries
    window = source.get("sliding_window") if kind == "sliding_attention" else None
    if (two_way := source.get("is_causal") is False) and window:
        raise ModelError("is_causal=False is not supported together with a sliding window")
    return AttentionLayer(
        Heads(queries, source["num_key_value_heads"], size),
        source["intermediate_size"],
        _read_rotary(rope.get(kind, rope), size, source["max_position_embeddings"]),
        window=window,
        two_way=two_way,
        key_bias=bool(source.get("attention_bias")),
    )


def read_experts(source: Fields, size: str = "moe_intermediate_size", **changes: Any) -> Experts:
    """`size` is the family's name for an expert's width."""
    count = source["num_local_experts" if "num_local_experts" in source else "num_experts"]
    return Experts(count, source["num_experts_per_tok"], source[size], **changes)


def with_experts(
    text: TextConfig, experts: Experts, shared: int = 0, dense: Container[int] = ()
) -> TextConfig:
    """In all layers but the `dense` ones, replace the MLP. `shared` is a shared expert's width."""
    changes: dict[str, Any] = {"mlp_size": shared, "experts": experts}
    layers = (it if i in dense else replace(it, **changes) for i, it in enumerate(text.layers))
    return replace(text, layers=tuple(layers))


def with_image_positions(
    layer: AttentionLayer, source: Fields, usual: tuple[int, int, int]
) -> AttentionLayer:
    """Add Qwen's M-RoPE. `usual` is what transformers takes for a missing section."""
    assert layer.rotary is not None
    _, rows, columns = source["rope_parameters"].get("mrope_section") or usual
    return replace(layer, rotary=replace(layer.rotary, mrope_section=(rows, columns)))


def _read_rotary(rope: Fields, head_size: int, context: int) -> Rotary:
    kind = require_supported(rope, "rope_type", *_ROPE_TYPES)
    plain = Rotary(float(rope["rope_theta"]))
    if kind == "proportional":
        turning = int(rope.get("partial_rotary_factor", 1) * head_size // 2)
        return replace(
            plain, factor=rope.get("factor", 1), zero_frequencies=head_size // 2 - turning
        )
    channels = int((rope.get("partial_rotary_factor") or 1) * head_size)
    plain = replace(plain, rotary_dim=None if channels == head_size else channels)
    if kind == "default":
        return plain
    if kind == "linear":
        return replace(plain, factor=rope["factor"])
    original = rope["original_max_position_embeddings"]
    if kind == "llama3":
        edges = rope["low_freq_factor"], rope["high_freq_factor"]
        return replace(plain, scaling=Llama3Scaling(rope["factor"], *edges, original))
    read = _read_yarn if kind == "yarn" else _read_long_rope
    scaling, gain = read(rope, rope.get("factor") or context / original, original)
    # Rounded, since the fingerprint hashes it and a logarithm's last bit differs between hosts.
    return replace(
        plain, scaling=scaling, attention_factor=round(rope.get("attention_factor") or gain, 9)
    )


def _read_yarn(rope: Fields, factor: float, original: int) -> tuple[Yarn, float]:
    edges = rope.get("beta_fast") or 32, rope.get("beta_slow") or 1
    growth = 0.1 * math.log(max(factor, 1))
    over, under = rope.get("mscale"), rope.get("mscale_all_dim")
    gain = (1 + over * growth) / (1 + under * growth) if over and under else 1 + growth
    return Yarn(factor, original, *edges, truncate=rope.get("truncate", True)), gain


def _read_long_rope(rope: Fields, factor: float, original: int) -> tuple[LongRope, float]:
    short, long = tuple(rope["short_factor"]), tuple(rope["long_factor"])
    scaling = LongRope(short, long, original, switches=True)
    return scaling, math.sqrt(1 + math.log(max(factor, 1), original))
