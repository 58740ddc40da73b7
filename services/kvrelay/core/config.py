"""A model's shape, in the same words for every family."""

from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from typing import Any, NamedTuple

from kvrelay.core.errors import InvalidRequestError, ModelError
from kvrelay.core.layers import AttentionLayer, CrossAttentionLayer, Layer

BLOCK_SIZE = 64  # positions in a KV block


class KVGroup(NamedTuple):
    """Layers in each of which a position keeps a key and a value of this size for these heads."""

    layers: tuple[int, ...]
    heads: int
    size: int


class Recipe(StrEnum):
    """How export rewrites a decoder's weights for int8. See `kvrelay.models.recipes`."""

    ROTATED = "rotated"
    BALANCED = "balanced"


@dataclass(frozen=True)
class TextConfig:
    """The decoder: a description of each layer, and what they share."""

    hidden_size: int
    vocab_size: int
    context: int
    norm_eps: float
    layers: tuple[Layer, ...]
    recipe: Recipe = Recipe.ROTATED
    activation: str = "silu"
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # on what attention and the MLP add to the stream
    logit_scale: float = 1.0
    logit_cap: float | None = None  # logits are cap * tanh(logit / cap)
    layer_embedding_size: int = 0  # each layer is also given a row of this width for each token
    head_slices: int = 1  # the output head is this many pieces, each for a run of tokens

    def __post_init__(self) -> None:
        if not self.kv_layers:
            raise ModelError("a decoder needs at least one self-attention layer")
        if self.cross_layers and len(set(map(_kv_heads, self.layers))) > 1:
            raise ModelError("cross-attention needs the same key-value heads in every layer")
        for index, layer in enumerate(self.layers):
            source = self.kv_source(index)
            is_kept = source in self.kv_layers and source < index
            if source != index and not (
                is_kept and _kv_heads(self.layers[source]) == _kv_heads(layer)
            ):
                raise ModelError(f"layer {index} cannot read the KV of layer {source}")

    @cached_property
    def cross_layers(self) -> tuple[int, ...]:
        """The indices of the cross-attention layers."""
        layers = enumerate(self.layers)
        return tuple(index for index, layer in layers if isinstance(layer, CrossAttentionLayer))

    @cached_property
    def kv_layers(self) -> tuple[int, ...]:
        """The indices of the layers that keep KV for each position."""
        own = (index for index in range(len(self.layers)) if self.kv_source(index) == index)
        return tuple(index for index in own if index not in self.cross_layers)

    def kv_source(self, index: int) -> int:
        """The layer whose keys and values this one attends to: itself, as a rule."""
        layer = self.layers[index]
        shared = layer.kv_from if isinstance(layer, AttentionLayer) else None
        return index if shared is None else shared

    @cached_property
    def kv_groups(self) -> tuple[KVGroup, ...]:
        """In the order in which a block holds them."""
        groups: dict[tuple[int, int], list[int]] = {}
        for index in self.kv_layers:
            groups.setdefault(_kv_heads(self.layers[index]), []).append(index)
        return tuple(KVGroup(tuple(layers), *shape) for shape, layers in groups.items())

    @property
    def kv_bytes_per_position(self) -> int:
        channels = sum(len(layers) * heads * size for layers, heads, size in self.kv_groups)
        return channels * 2 * 2  # keys and values, float16

    @property
    def kv_block_bytes(self) -> int:
        return BLOCK_SIZE * self.kv_bytes_per_position

    @property
    def kv_layout(self) -> str:
        shapes = (f"{len(layers)}x{heads}x{size}" for layers, heads, size in self.kv_groups)
        return f"v1:float16:{'+'.join(shapes)}:block{BLOCK_SIZE}"


def _kv_heads(layer: Layer) -> tuple[int, int]:
    return layer.heads.kv, layer.heads.size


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
