"""Llama 3.2 Vision (Mllama): a Llama with gated layers that attend to image features."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from PIL.Image import Resampling

from kvrelay.core.config import TextConfig, VisionConfig
from kvrelay.core.errors import ModelError
from kvrelay.core.layers import AttentionLayer, CrossAttentionLayer
from kvrelay.core.prompt_settings import ImageSettings
from kvrelay.models.families import llama
from kvrelay.models.family import Family
from kvrelay.models.pieces import Affine
from kvrelay.models.vision.encoder import read_gate
from kvrelay.models.vision.mllama_tower import (
    MllamaTower,
    read_tower_config,
    shapes_of,
    tower_parts,
)
from kvrelay.models.vision.tower import Vision, colors, square_side
from kvrelay.models.weights import Mlp, StandardWeights


def read_text(source: Mapping[str, Any]) -> TextConfig:
    """From the whole model's config, or from that of a decoder saved alone."""
    fields = source.get("text_config", source)
    plain, listed = llama.read_text(fields), fields["cross_attention_layers"]
    sees = "vision_config" in source
    # transformers ignores an index past the stack, and its default list has such in a small model.
    layers = tuple(
        CrossAttentionLayer(layer.heads, layer.mlp_size, causal=sees) if index in listed else layer
        for index, layer in enumerate(plain.layers)
        if isinstance(layer, AttentionLayer)  # as all of Llama's are
    )
    if sees and layers == plain.layers:
        raise ModelError(f"cross_attention_layers={listed} leaves no layer that sees the images")
    return replace(plain, layers=layers)


def read_vision(source: Mapping[str, Any]) -> VisionConfig | None:
    return read_tower_config(source["vision_config"]) if "vision_config" in source else None


def read_images(config: dict[str, Any], images: dict[str, Any]) -> ImageSettings:
    return ImageSettings(
        "mllama",
        "<|image|>",
        square_side(images["size"]),
        positions_per_tile=1,  # one position for the whole image
        max_tiles=images.get("max_image_tiles", 4),
        **colors(images, Resampling.BILINEAR),
    )


class MllamaWeights(StandardWeights):
    """A cross-attention layer has other names, and a gate on each half."""

    def mixer_name(self, index: int) -> str:
        if index in self.config.cross_layers:
            return f"{self.layer_name(index)}.cross_attn"
        return super().mixer_name(index)

    def mixer_output(self, index: int) -> Affine:
        return super().mixer_output(index).times(self._gate(index, "attn"))

    def mlp(self, index: int) -> Mlp:
        return replace(super().mlp(index), gain=self._gate(index, "mlp"))

    def _gate(self, index: int, half: str) -> float:
        if index not in self.config.cross_layers:
            return 1.0
        return read_gate(self.checkpoint, f"{self.layer_name(index)}.cross_attn_{half}_gate")


FAMILY = Family(
    "mllama",
    ("mllama", "mllama_text_model"),
    read_text,
    MllamaWeights,
    Vision(
        decoder_family=llama.FAMILY.name,
        read_config=read_vision,
        read_images=read_images,
        parts=tower_parts,
        piece_count=lambda config: config.layers + config.options["global_layers"] + 4,
        tower=MllamaTower,
        shapes=shapes_of,
    ),
)
