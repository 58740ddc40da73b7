"""Llama 2 and 3, which are also the text decoder of every vision family."""

from collections.abc import Mapping
from typing import Any

from kvrelay.core.config import ModelConfig, RopeScaling, TextConfig
from kvrelay.core.errors import ModelError
from kvrelay.models.checkpoints.checkpoint import Checkpoint
from kvrelay.models.family import Family, Parts, require_supported
from kvrelay.models.folding import balanced_mlp, reading, rotate, stacked, writing
from kvrelay.models.pieces import Affine, Piece

# Logits are wide, and a lowered program keeps room for its largest output.
HEAD_ROWS = 16


def read_text_config(source: Mapping[str, Any]) -> TextConfig:
    require_supported(source, "model_type", "llama", "mllama_text_model")
    require_supported(source, "hidden_act", "silu")
    require_supported(source, "attention_bias", False)
    require_supported(source, "mlp_bias", False)
    require_supported(source, "sliding_window", None)
    heads = source["num_attention_heads"]
    cross_layers = tuple(source.get("cross_attention_layers") or ())
    rope = source["rope_parameters"]
    config = TextConfig(
        hidden_size=source["hidden_size"],
        layers=source["num_hidden_layers"] - len(cross_layers),
        heads=heads,
        kv_heads=source["num_key_value_heads"],
        head_dim=source.get("head_dim") or source["hidden_size"] // heads,
        mlp_size=source["intermediate_size"],
        vocab_size=source["vocab_size"],
        context=source["max_position_embeddings"],
        norm_eps=source["rms_norm_eps"],
        rope_theta=float(rope["rope_theta"]),
        rope_scaling=_read_rope_scaling(rope),
        cross_layers=cross_layers,
    )
    require_attention_shape(config.heads, config.kv_heads, config.head_dim)
    return config


def require_attention_shape(heads: int, kv_heads: int, head_dim: int) -> None:
    if head_dim % 8:
        raise ModelError(f"head_dim={head_dim} is not supported; it must be a multiple of 8")
    if heads % kv_heads:
        raise ModelError(f"{heads} attention heads cannot share {kv_heads} key-value heads")


def _read_rope_scaling(rope: Mapping[str, Any]) -> RopeScaling | None:
    require_supported(rope, "partial_rotary_factor", 1.0, None)
    if require_supported(rope, "rope_type", "default", "llama3") == "default":
        return None
    return RopeScaling(
        rope["factor"],
        rope["low_freq_factor"],
        rope["high_freq_factor"],
        rope["original_max_position_embeddings"],
    )


def text_parts(checkpoint: Checkpoint, config: TextConfig, prefix: str, head: str) -> Parts:
    """The decoder under `prefix`, apart from any cross-attention layers.

    `head` names the output layer; if the checkpoint lacks it, it is tied to the embeddings.
    """
    eps = {"eps": config.norm_eps}
    embeddings = f"{prefix}embed_tokens"
    yield "text.embeddings", rotate(checkpoint.tensor(f"{embeddings}.weight"))

    stack = [
        i for i in range(config.layers + len(config.cross_layers)) if i not in config.cross_layers
    ]
    for index in stack:
        layer = f"{prefix}layers.{index}."
        if index - 1 not in stack:
            qkv = _qkv(checkpoint, config, layer)
            yield f"text.{index}.in", Piece("projection", {"project": qkv}, eps)
        linears = mlp_linears(checkpoint, config, layer)
        shape = config.hidden_size, config.heads * config.head_dim
        linears["out"] = writing(checkpoint.affine(f"{layer}self_attn.o_proj", *shape))
        if index + 1 in stack:
            linears["next"] = _qkv(checkpoint, config, f"{prefix}layers.{index + 1}.")
        yield f"text.{index}.out", Piece("gated_block", linears, eps)

    output = head if f"{head}.weight" in checkpoint.names() else embeddings
    logits = checkpoint.affine(output, config.vocab_size, config.hidden_size)
    linears = {"project": reading(logits, checkpoint.affine(f"{prefix}norm"))}
    yield "text.head", Piece("projection", linears, eps, HEAD_ROWS)


def _qkv(checkpoint: Checkpoint, config: TextConfig, layer: str) -> Affine:
    heads = {"q": config.heads, "k": config.kv_heads, "v": config.kv_heads}
    linears = [
        checkpoint.affine(f"{layer}self_attn.{name}_proj", n * config.head_dim, config.hidden_size)
        for name, n in heads.items()
    ]
    return reading(stacked(*linears), checkpoint.affine(f"{layer}input_layernorm"))


def mlp_linears(
    checkpoint: Checkpoint, config: TextConfig, layer: str, gain: float = 1.0
) -> dict[str, Affine]:
    """The gate, up and down layers of a GatedBlock, with the MLP's output scaled by `gain`."""
    norm = checkpoint.affine(f"{layer}post_attention_layernorm")
    shape = config.mlp_size, config.hidden_size
    gate = reading(checkpoint.affine(f"{layer}mlp.gate_proj", *shape), norm)
    up, down = balanced_mlp(
        gate.weight,
        reading(checkpoint.affine(f"{layer}mlp.up_proj", *shape), norm).weight,
        checkpoint.tensor(f"{layer}mlp.down_proj.weight", *reversed(shape)),
    )
    return {"gate": gate, "up": Affine(up), "down": writing(Affine(down), gain)}


FAMILY = Family(
    "llama",
    ("llama",),
    lambda source: ModelConfig("llama", read_text_config(source)),
    lambda checkpoint, config: text_parts(checkpoint, config.text, "model.", "lm_head"),
)
