"""Llama 3.2 Vision (Mllama): a Llama with gated layers that attend to image features."""

from collections.abc import Mapping
from typing import Any

from kvrelay.core.config import ModelConfig, TextConfig
from kvrelay.core.errors import ModelError
from kvrelay.models.checkpoints.checkpoint import Checkpoint
from kvrelay.models.decoder_only import decoder_names
from kvrelay.models.families.llama import mlp_linears, read_text_config, text_parts
from kvrelay.models.family import Family, Parts
from kvrelay.models.folding import reading, stacked, writing
from kvrelay.models.pieces import Piece
from kvrelay.models.vision.mllama_tower import Tower, read_gate, read_tower_config, tower_parts


def read_config(source: Mapping[str, Any]) -> ModelConfig:
    """From the whole model's config, or from that of a decoder saved alone."""
    text = dict(source.get("text_config", source))
    # transformers ignores an index past the stack, and its default list has such in a small model.
    listed = text["cross_attention_layers"]
    text["cross_attention_layers"] = [i for i in range(text["num_hidden_layers"]) if i in listed]
    if "vision_config" not in source:
        return ModelConfig("mllama", read_text_config(text))
    if not text["cross_attention_layers"]:
        raise ModelError(f"cross_attention_layers={listed} leaves no layer that sees the images")
    return ModelConfig("mllama", read_text_config(text), read_tower_config(source["vision_config"]))


def parts(checkpoint: Checkpoint, config: ModelConfig) -> Parts:
    prefix, head = decoder_names(checkpoint)
    yield from text_parts(checkpoint, config.text, prefix, head)
    for index in config.text.cross_layers:
        yield from _cross_parts(
            checkpoint, config.text, f"{prefix}layers.{index}.", f"text.{index}"
        )
    yield from tower_parts(checkpoint, config)


def _cross_parts(checkpoint: Checkpoint, config: TextConfig, layer: str, name: str) -> Parts:
    """What `CrossAttention` loads for one layer, with both gates folded in."""
    attention, eps = f"{layer}cross_attn.", {"eps": config.norm_eps}
    width, inner = config.hidden_size, config.heads * config.head_dim

    queries = checkpoint.affine(f"{attention}q_proj", inner, width)
    queries = reading(queries, checkpoint.affine(f"{layer}input_layernorm"))
    yield f"{name}.in", Piece("projection", {"project": queries}, eps)

    shape = config.kv_heads * config.head_dim, width
    keys_values = stacked(*(checkpoint.affine(f"{attention}{kind}_proj", *shape) for kind in "kv"))
    yield f"{name}.image_kv", Piece("projection", {"project": reading(keys_values)})
    query_norm, key_norm = (
        checkpoint.tensor(f"{attention}{kind}_norm.weight", config.head_dim) for kind in "qk"
    )
    yield f"{name}.key_scale", query_norm * key_norm

    mlp_gate = read_gate(checkpoint, f"{layer}cross_attn_mlp_gate")
    linears = mlp_linears(checkpoint, config, layer, mlp_gate)
    linears["out"] = writing(
        checkpoint.affine(f"{attention}o_proj", width, inner),
        read_gate(checkpoint, f"{layer}cross_attn_attn_gate"),
    )
    yield f"{name}.out", Piece("gated_block", linears, {**eps, "masked": True})


FAMILY = Family("mllama", ("mllama", "mllama_text_model"), read_config, parts, Tower)
