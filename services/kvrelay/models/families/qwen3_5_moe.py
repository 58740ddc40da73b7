"""Qwen3.5-MoE: Qwen3.5's layers and tower, with experts and a gated shared one in every layer."""

from kvrelay.core.config import TextConfig
from kvrelay.models.families.qwen3_5 import Qwen35Weights, read_hybrid
from kvrelay.models.family import Family
from kvrelay.models.transformers_config import Fields, read_experts, text_fields, with_experts
from kvrelay.models.vision.qwen_tower import QWEN_VISION


def read_text(source: Fields) -> TextConfig:
    fields = text_fields(source, "qwen3_5_moe_text")
    shared = fields["shared_expert_intermediate_size"]
    text = read_hybrid({**fields, "intermediate_size": shared})
    return with_experts(text, read_experts(fields), shared)


FAMILY = Family(
    "qwen3_5_moe", ("qwen3_5_moe", "qwen3_5_moe_text"), read_text, Qwen35Weights, QWEN_VISION
)
