"""Qwen3-VL with Qwen3-MoE's experts."""

from kvrelay.core.config import TextConfig
from kvrelay.models.families import qwen3_moe, qwen3_vl
from kvrelay.models.family import Family
from kvrelay.models.transformers_config import Fields, text_fields
from kvrelay.models.vision.qwen_tower import QWEN_VISION
from kvrelay.models.weights import StandardWeights


def read_text(source: Fields) -> TextConfig:
    fields = text_fields(source, "qwen3_vl_moe_text")
    return qwen3_moe.routed(qwen3_vl.read_injected(source, fields), fields, renormalized=True)


FAMILY = Family(
    "qwen3_vl_moe", ("qwen3_vl_moe", "qwen3_vl_moe_text"), read_text, StandardWeights, QWEN_VISION
)
