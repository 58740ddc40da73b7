"""Granite 3's mixtures of experts, with or without a shared one."""

from kvrelay.core.config import TextConfig
from kvrelay.models.families import granite
from kvrelay.models.family import Family
from kvrelay.models.transformers_config import Fields, read_experts, with_experts
from kvrelay.models.weights import StandardWeights


def read_text(source: Fields) -> TextConfig:
    has_shared = source["model_type"] == "granitemoeshared"
    shared = source["shared_intermediate_size"] if has_shared else 0
    experts = read_experts(source, "intermediate_size")
    return with_experts(granite.read_text(source), experts, shared)


class GraniteMoeWeights(StandardWeights):
    routers = "block_sparse_moe.router.layer", "block_sparse_moe.router"
    shared_linears, shared_gate = granite.Granite4Weights.mlp_linears, None


FAMILY = Family("granite_moe", ("granitemoe", "granitemoeshared"), read_text, GraniteMoeWeights)
