"""A model's shape, in the same words for every family."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cached_property
from typing import Any

from kvrelay.core.cache_layout import CacheLayout, KVDType
from kvrelay.core.encoder_config import EncoderConfig, Task
from kvrelay.core.errors import InvalidRequestError, ModelError, shorten
from kvrelay.core.layers import (
    AttentionLayer,
    CrossAttentionLayer,
    Experts,
    Layer,
    LongRope,
    RecurrentLayer,
)

MOST_HEAD_WEIGHTS = 1 << 25  # in one piece, since export's memory follows its largest piece


def require_supported(config: Mapping[str, Any], name: str, *supported: object) -> Any:
    """A model's setting, or ModelError if it is not among `supported`. The first is the default."""
    value = config.get(name, supported[0])
    if value not in supported:
        choices = ", ".join(map(repr, supported))
        raise ModelError(f"{name}={shorten(value)} is not supported; kvrelay runs {choices}")
    return value


class Recipe(StrEnum):
    """How export rewrites a decoder's weights for int8. See `kvrelay.models.recipes`."""

    QUAROT = "quarot"
    SMOOTHQUANT = "smoothquant"


@dataclass(frozen=True)
class TextConfig:
    """The decoder: a description of each layer, and what they share."""

    hidden_size: int
    vocab_size: int
    context: int
    norm_eps: float
    layers: tuple[Layer, ...]
    recipe: Recipe = Recipe.QUAROT
    activation: str = "silu"
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # on what attention and the MLP add to the residual
    logit_scale: float = 1.0
    logit_cap: float | None = None  # logits are cap * tanh(logit / cap)
    layer_embedding_size: int = 0  # each layer is also given a row of this width for each token
    head_slices: int = 1  # the output head is this many pieces, each for a run of tokens
    injected_layers: int = 0  # after each of the first so many, an image adds more to its rows
    layer_norm: bool = False  # in place of RMSNorm
    learned_positions: bool = False  # a table has a row to add for each position
    token_types: int = 0  # and another for each of so many segments, such as a pair's two texts
    relative_bias: bool = False  # a table has what each head adds to a score at each distance

    def __post_init__(self) -> None:
        if not self.kv_layers:
            raise ModelError("a decoder needs at least one self-attention layer")
        if self.cross_layers and len(set(map(_kv_heads, self.layers))) > 1:
            raise ModelError("cross-attention needs the same key-value heads in every layer")
        if self.recurrent_layers:
            self._check_state()
        if len({each.original_context for each in self.long_ropes}) > 1:
            raise ModelError("every layer with LongRoPE needs the same original context")
        for index, layer in enumerate(self.layers):
            source = self.kv_source(index)
            is_kept = source in self.kv_layers and source < index
            if source != index and not (
                is_kept and _kv_heads(self.layers[source]) == _kv_heads(layer)
            ):
                raise ModelError(f"layer {index} cannot read the KV of layer {source}")

    def _check_state(self) -> None:
        mixers = {replace(it, mlp_size=0, experts=None) for it in self.recurrent_layers.values()}
        if len(mixers) > 1:
            raise ModelError("a decoder's recurrent layers must all be of one kind and size")
        if not self.cache.units_in_a_block:
            raise ModelError("one head's recurrent state is larger than a block of this model's KV")

    @cached_property
    def recurrent_layers(self) -> dict[int, RecurrentLayer]:
        """The recurrent layers, by their indices."""
        return {i: each for i, each in enumerate(self.layers) if isinstance(each, RecurrentLayer)}

    @cached_property
    def cross_layers(self) -> tuple[int, ...]:
        """The indices of the cross-attention layers."""
        layers = enumerate(self.layers)
        return tuple(index for index, layer in layers if isinstance(layer, CrossAttentionLayer))

    @cached_property
    def kv_layers(self) -> tuple[int, ...]:
        """The indices of the layers that keep KV for each position."""
        own = (index for index in range(len(self.layers)) if self.kv_source(index) == index)
        return tuple(index for index in own if isinstance(self.layers[index], AttentionLayer))

    @cached_property
    def experts(self) -> dict[int, Experts]:
        """The experts of the layers that have any, by the layers' indices."""
        own = (None if isinstance(it, CrossAttentionLayer) else it.experts for it in self.layers)
        return {index: experts for index, experts in enumerate(own) if experts}

    @property
    def layer_weights(self) -> list[int]:
        """The number of weights in each layer's matrices that one token is multiplied by."""
        widths = [each.row_width + each.result_width + 3 * each.mlp_size for each in self.layers]
        for index, experts in self.experts.items():
            widths[index] += 3 * experts.chosen * experts.size
        return [self.hidden_size * width for width in widths]

    @property
    def query_channels(self) -> int:
        """The width of the queries, summed over all layers of attention."""
        layers = (each for each in self.layers if not isinstance(each, RecurrentLayer))
        return sum(layer.result_width for layer in layers)

    @property
    def last_keeping_layer(self) -> int:
        """The index of the last layer that keeps anything for later positions."""
        return max((*self.kv_layers, *self.recurrent_layers))

    @property
    def is_two_way(self) -> bool:
        return any(isinstance(each, AttentionLayer) and each.two_way for each in self.layers)

    @cached_property
    def has_image_positions(self) -> bool:
        """Whether it uses M-RoPE, under which a patch's position is its row and column."""
        own = (each.rotary for each in self.layers if isinstance(each, AttentionLayer))
        return any(rotary and rotary.mrope_section for rotary in own)

    @cached_property
    def long_ropes(self) -> set[LongRope]:
        """The layers' LongRoPE settings, if the context is long enough to need the long factors."""
        own = (each.rotary for each in self.layers if isinstance(each, AttentionLayer))
        scalings = (it.scaling for it in own if it and isinstance(it.scaling, LongRope))
        return {each for each in scalings if each.original_context < self.context}

    @cached_property
    def rope_switch(self) -> int:
        """The most positions that a sequence can have under LongRoPE's short factors.

        A longer one needs all its KV computed with the long ones. Most models never switch, and
        for them this is the whole context.
        """
        switching = (each.original_context for each in self.long_ropes if each.switches)
        return next(switching, self.context)

    def kv_source(self, index: int) -> int:
        """The layer whose keys and values this one attends to: itself, as a rule."""
        layer = self.layers[index]
        shared = layer.kv_from if isinstance(layer, AttentionLayer) else None
        return index if shared is None else shared

    @cached_property
    def cache(self) -> CacheLayout:
        """The layout that names the model in fingerprints. An engine's pool has its own."""
        return CacheLayout(self.layers, KVDType.FLOAT16)


def has_own_input(config: TextConfig, index: int) -> bool:
    """Whether a layer needs an `in` piece of its own.

    As a rule, the `out` piece of the layer before computes its QKV too. That cannot be done where
    cross-attention or injected image features come between the two.
    """
    is_inner = config.injected_layers < index < len(config.layers)
    return not is_inner or not {index - 1, index}.isdisjoint(config.cross_layers)


def with_sliced_head(config: TextConfig) -> TextConfig:
    weights = config.vocab_size * config.hidden_size
    return replace(config, head_slices=max(1, math.ceil(weights / MOST_HEAD_WEIGHTS)))


def head_names(config: TextConfig) -> list[str]:
    slices = range(config.head_slices)
    return [f"text.head.{index}" for index in slices] if len(slices) > 1 else ["text.head"]


def _kv_heads(layer: Layer) -> tuple[int, int]:
    return (0, 0) if isinstance(layer, RecurrentLayer) else (layer.heads.kv, layer.heads.size)


@dataclass(frozen=True)
class VisionConfig:
    """The vision tower. `options` holds what only one family needs.

    With no `positions_per_tile`, a tile is a band as wide as its picture, with a position for each
    square of `tile_size` in it.
    """

    hidden_size: int
    layers: int
    heads: int
    tile_size: int
    patch_size: int
    positions_per_tile: int
    options: dict[str, Any] = field(default_factory=dict)

    def patches_in(self, positions: int) -> int:
        """The number of patches in a tile that takes this many positions of the prompt."""
        squares = 1 if self.positions_per_tile else positions
        return squares * (self.tile_size // self.patch_size) ** 2


@dataclass(frozen=True)
class ModelConfig:
    """`unused_towers` are those of the checkpoint that kvrelay cannot run, such as "audio"."""

    family: str
    text: TextConfig
    vision: VisionConfig | None = None
    unused_towers: tuple[str, ...] = ()
    encoder: EncoderConfig | None = None

    @property
    def task(self) -> Task:
        return self.encoder.task if self.encoder else Task.GENERATE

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
