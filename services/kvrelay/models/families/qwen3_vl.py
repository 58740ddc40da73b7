"""Qwen3-VL, dense: Qwen3's layers, to the first few of which the tower adds more features."""

from kvrelay.core.config import TextConfig
from kvrelay.core.errors import ModelError
from kvrelay.models.family import Family
from kvrelay.models.transformers_config import (
    Fields,
    read_decoder,
    read_layers,
    text_fields,
    with_image_positions,
)
from kvrelay.models.vision.qwen_tower import QWEN_VISION, tapped_layers
from kvrelay.models.weights import StandardWeights


def read_text(source: Fields) -> TextConfig:
    return read_injected(source, text_fields(source, "qwen3_vl_text"))


def read_injected(source: Fields, fields: Fields) -> TextConfig:
    """`source` is the whole model's config, and `fields` its decoder's."""
    injected = len(tapped_layers(source))
    layers = read_layers(fields, qk_norm=True, window=None)
    if injected > len(layers):
        raise ModelError(
            f"deepstack_visual_indexes has more entries than {len(layers)} layers take"
        )
    layers = [with_image_positions(layer, fields, usual=(24, 20, 20)) for layer in layers]
    return read_decoder(fields, layers, injected_layers=injected)


FAMILY = Family("qwen3_vl", ("qwen3_vl", "qwen3_vl_text"), read_text, StandardWeights, QWEN_VISION)
