"""A model's shape, in the same words for every family."""

from dataclasses import dataclass, field
from typing import Any

from kvrelay.core.errors import InvalidRequestError

BLOCK_SIZE = 64  # positions in a KV block


@dataclass(frozen=True)
class RopeScaling:
    """Llama 3's stretching of the slow rotary frequencies."""

    factor: float
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_context: int = 8192


@dataclass(frozen=True)
class TextConfig:
    """The decoder. `layers` counts self-attention layers; `cross_layers` index the full stack."""

    hidden_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp_size: int
    vocab_size: int
    context: int
    norm_eps: float
    rope_theta: float
    rope_scaling: RopeScaling | None = None
    cross_layers: tuple[int, ...] = ()

    @property
    def kv_bytes_per_position(self) -> int:
        return self.layers * self.kv_heads * self.head_dim * 2 * 2  # keys and values, float16

    @property
    def kv_layout(self) -> str:
        return f"v1:float16:{self.layers}x{self.kv_heads}x{self.head_dim}:block{BLOCK_SIZE}"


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
    family: str
    text: TextConfig
    vision: VisionConfig | None = None

    def require_vision(self) -> VisionConfig:
        if self.vision is None:
            raise InvalidRequestError("this model takes text only, not images")
        return self.vision

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "ModelConfig":
        text = {**fields["text"], "cross_layers": tuple(fields["text"]["cross_layers"])}
        if text["rope_scaling"]:
            text["rope_scaling"] = RopeScaling(**text["rope_scaling"])
        vision = VisionConfig(**fields["vision"]) if fields["vision"] else None
        return cls(fields["family"], TextConfig(**text), vision)
