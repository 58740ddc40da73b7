"""Llama 2 and 3, which are also the text decoder of every vision family."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from kvrelay.core.config import TextConfig
from kvrelay.core.config_files import require_supported
from kvrelay.core.errors import ModelError
from kvrelay.core.layers import AttentionLayer, Heads, RopeScaling, Rotary, layer_count
from kvrelay.models.checkpoints.checkpoint import Checkpoint
from kvrelay.models.decoder_weights import AttentionInput, Mlp, Unembedding
from kvrelay.models.family import Family
from kvrelay.models.pieces import Affine


def read_text(source: Mapping[str, Any]) -> TextConfig:
    require_supported(source, "hidden_act", "silu")
    require_supported(source, "attention_bias", False)
    require_supported(source, "mlp_bias", False)
    require_supported(source, "sliding_window", None)
    queries, rope = source["num_attention_heads"], source["rope_parameters"]
    head_dim = source.get("head_dim") or source["hidden_size"] // queries
    layer = AttentionLayer(
        Heads(queries, source["num_key_value_heads"], head_dim),
        source["intermediate_size"],
        Rotary(float(rope["rope_theta"]), _read_rope_scaling(rope)),
    )
    return TextConfig(
        hidden_size=source["hidden_size"],
        vocab_size=source["vocab_size"],
        context=source["max_position_embeddings"],
        norm_eps=source["rms_norm_eps"],
        layers=(layer,) * layer_count(source["num_hidden_layers"]),
    )


def read_inner_text(source: Mapping[str, Any]) -> TextConfig:
    """The decoder of a vision model, whose config could name one of any family."""
    require_supported(source["text_config"], "model_type", "llama")
    return read_text(source["text_config"])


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


class LlamaWeights:
    """transformers' names, under whatever prefix the checkpoint gives its decoder."""

    def __init__(self, checkpoint: Checkpoint, config: TextConfig) -> None:
        self.checkpoint = checkpoint
        self.config = config
        self._prefix = checkpoint.prefix("layers.0.mlp.gate_proj.weight")
        self._embeddings, self._head = _outer_names(checkpoint, self._prefix)

    def layer_name(self, index: int) -> str:
        return f"{self._prefix}layers.{index}"

    def attention_name(self, index: int) -> str:
        return f"{self.layer_name(index)}.self_attn"

    def embeddings(self) -> Tensor:
        return self.checkpoint.tensor(f"{self._embeddings}.weight")

    def attention_input(self, index: int) -> AttentionInput:
        name, heads = self.attention_name(index), self.config.layers[index].heads
        linears = (
            self.checkpoint.affine(
                f"{name}.{kind}_proj", count * heads.size, self.config.hidden_size
            )
            for kind, count in (("q", heads.queries), ("k", heads.kv), ("v", heads.kv))
        )
        norm = self.checkpoint.affine(f"{self.layer_name(index)}.input_layernorm")
        return AttentionInput(norm, *linears)

    def attention_output(self, index: int) -> Affine:
        heads = self.config.layers[index].heads
        shape = self.config.hidden_size, heads.queries * heads.size
        return self.checkpoint.affine(f"{self.attention_name(index)}.o_proj", *shape)

    def mlp(self, index: int) -> Mlp:
        name, read = self.layer_name(index), self.checkpoint.tensor
        inner, width = self.config.layers[index].mlp_size, self.config.hidden_size
        return Mlp(
            self.checkpoint.affine(f"{name}.post_attention_layernorm"),
            self.checkpoint.affine(f"{name}.mlp.gate_proj", inner, width),
            read(f"{name}.mlp.up_proj.weight", inner, width),
            read(f"{name}.mlp.down_proj.weight", width, inner),
        )

    def unembedding(self) -> Unembedding:
        linear = self.checkpoint.affine(self._head, self.config.vocab_size, self.config.hidden_size)
        return Unembedding(self.checkpoint.affine(f"{self._prefix}norm"), linear)


def _outer_names(checkpoint: Checkpoint, prefix: str) -> tuple[str, str]:
    """The embeddings' and the head's. Where they are tied, one stands in for the other."""
    names, embeddings = checkpoint.names(), f"{prefix}embed_tokens"
    heads = [name.removesuffix(".weight") for name in names if name.endswith("lm_head.weight")]
    if not heads and not checkpoint.tied:
        raise ModelError(
            "the checkpoint has no lm_head.weight, and config.json does not tie it to the "
            "embeddings; use a checkpoint that was saved with its head, or set "
            "tie_word_embeddings to true if the model was trained so"
        )
    head = heads[0] if heads else embeddings
    return head if checkpoint.tied and f"{embeddings}.weight" not in names else embeddings, head


FAMILY = Family("llama", ("llama",), read_text, LlamaWeights)
