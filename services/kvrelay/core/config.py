"""A model's shape, in the same words for every family."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from kvrelay.core.errors import InvalidRequestError, ModelError
from kvrelay.core.layers import CrossAttentionLayer, Layer

BLOCK_SIZE = 64  # positions in a KV block


class KVShape(NamedTuple):
    """What one position keeps: a key and a value for each of these layers and heads."""

    layers: int
    heads: int
    size: int


@dataclass(frozen=True)
class TextConfig:
    """The decoder: a description of each layer, and what they share."""

    hidden_size: int
    vocab_size: int
    context: int
    norm_eps: float
    layers: tuple[Layer, ...]

    def __post_init__(self) -> None:
        if len(self.cross_layers) == len(self.layers):
            raise ModelError("a decoder needs at least one self-attention layer")
        if len({(layer.heads.kv, layer.heads.size) for layer in self.layers}) > 1:
            raise ModelError("layers whose key-value heads differ cannot share a KV pool")

    @cached_property
    def cross_layers(self) -> tuple[int, ...]:
        """The indices of the cross-attention layers."""
        layers = enumerate(self.layers)
        return tuple(index for index, layer in layers if isinstance(layer, CrossAttentionLayer))

    @cached_property
    def kv_shape(self) -> KVShape:
        heads = self.layers[0].heads
        return KVShape(len(self.layers) - len(self.cross_layers), heads.kv, heads.size)

    @property
    def kv_bytes_per_position(self) -> int:
        return math.prod(self.kv_shape) * 2 * 2  # keys and values, float16

    @property
    def kv_layout(self) -> str:
        layers, heads, size = self.kv_shape
        return f"v1:float16:{layers}x{heads}x{size}:block{BLOCK_SIZE}"


@dataclass(frozen=True)
class VisionConfig:
    """The vision tower. `options` holds what only one family needs."""

    hidden_size: int
    layers: int
    heads: int
    tile_size: int
    patch_size: int
    positions_per_tile: int
    options: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class ModelConfig:
    """`unused_towers` are those of the checkpoint that kvrelay cannot run, such as "audio"."""

    family: str
    text: TextConfig
    vision: VisionConfig | None = None
    unused_towers: tuple[str, ...] = ()

    @property
    def why_no_images(self) -> str:
        if "vision" in self.unused_towers:
            return (
                f"this model takes text only, not images: kvrelay runs the {self.family} "
                "decoder without its vision tower"
            )
        return "this model takes text only, not images"

    def require_vision(self) -> VisionConfig:
        if self.vision is None:
            raise InvalidRequestError(self.why_no_images)
        return self.vision
