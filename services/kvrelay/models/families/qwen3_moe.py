"""Qwen3-MoE, and Qwen1.5's and Qwen2's mixtures, which also have a shared expert with a gate."""

from kvrelay.core.config import TextConfig
from kvrelay.core.errors import ModelError
from kvrelay.models.family import Family
from kvrelay.models.transformers_config import (
    Fields,
    read_decoder,
    read_experts,
    read_layers,
    with_experts,
)
from kvrelay.models.weights import StandardWeights


def read_text(source: Fields) -> TextConfig:
    if source["model_type"] == "qwen2_moe":
        layers = read_layers(source, key_bias=source["qkv_bias"])
        shared = source["shared_expert_intermediate_size"]
    else:
        layers, shared = read_layers(source, qk_norm=True), 0
    return routed(read_decoder(source, layers), source, source["norm_topk_prob"], shared)


def routed(text: TextConfig, fields: Fields, renormalized: bool, shared: int = 0) -> TextConfig:
    """Every `decoder_sparse_step`th layer has experts, unless it is one of `mlp_only_layers`."""
    if (step := fields["decoder_sparse_step"]) < 1:
        raise ModelError(f"decoder_sparse_step={step} is not supported; it must be positive")
    skipped = (index for index in range(len(text.layers)) if (index + 1) % step)
    experts = read_experts(fields, renormalized=renormalized)
    return with_experts(text, experts, shared, dense={*skipped, *fields["mlp_only_layers"]})


FAMILY = Family("qwen3_moe", ("qwen3_moe", "qwen2_moe"), read_text, StandardWeights)
