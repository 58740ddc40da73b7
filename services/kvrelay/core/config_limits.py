"""The sizes that a bundle's config may have. Each limit is far above every published model's.

The kernels keep a row, a few heads or a head's recurrent state on the stack, and check no index.
"""

import math
from dataclasses import replace

from kvrelay.core.config import ModelConfig, TextConfig, VisionConfig
from kvrelay.core.layers import (
    MAX_LAYERS,
    AttentionLayer,
    Heads,
    Layer,
    Llama3Scaling,
    LongRope,
    RecurrentLayer,
    Rotary,
    Yarn,
)
from kvrelay.core.stored_values import require, require_plain_numbers, require_within

MAX_WIDTH = 1 << 16  # of a matmul's input. A panel of four bits is widened on the stack, to 2 MiB
MAX_TILE_SIZE = 4096
_MAX_HEAD_SIZE = 1024
_MAX_STATE_UNIT = 1 << 18  # floats
_MAX_CONTEXT = 1 << 24
_MAX_ENCODER_CONTEXT = 1 << 20  # its table of biases has two columns for each position
_MAX_VOCABULARY = 1 << 22
_TINY, _HUGE = 1e-30, 1e30


def check_config(config: ModelConfig) -> None:
    """Raises ValueError, which names the field."""
    require_plain_numbers("config", replace(config, vision=None))
    _check_text(config.text)
    if config.vision:
        _check_vision(config.vision)
    if config.encoder:
        require_within("context", config.text.context, 1, _MAX_ENCODER_CONTEXT)
    if config.text.cross_layers:
        require(config.vision, "it has cross-attention and no vision tower")
        tiles = config.require_vision().options.get("max_tiles")
        require_within("max_tiles", tiles, 1, 64)


def _check_text(text: TextConfig) -> None:
    require_within("the number of layers", len(text.layers), 1, MAX_LAYERS)
    require_within("hidden_size", text.hidden_size, 1, MAX_WIDTH)
    require_within("vocab_size", text.vocab_size, 1, _MAX_VOCABULARY)
    require_within("context", text.context, 2, _MAX_CONTEXT)
    require_within("norm_eps", text.norm_eps, 0.0, 1.0)
    require_within("injected_layers", text.injected_layers, 0, len(text.layers))
    require_within("head_slices", text.head_slices, 1, MAX_LAYERS)
    before_last = (text.head_slices - 1) * math.ceil(text.vocab_size / text.head_slices)
    require(before_last < text.vocab_size, "the last of head_slices has no token")
    for layer in text.layers:
        _check_layer(layer)


def _check_layer(layer: Layer) -> None:
    require_within("the width of a token mixer's result", layer.result_width, 1, MAX_WIDTH)
    if isinstance(layer, RecurrentLayer):
        require_within("one head's state", layer.state_size // layer.units, 1, _MAX_STATE_UNIT)
        return
    require_within("the size of a head", layer.heads.size, 8, _MAX_HEAD_SIZE)
    if isinstance(layer, AttentionLayer):
        if layer.query_growth:
            require_within("period", layer.query_growth.period, 1, _MAX_CONTEXT)
        if layer.rotary:
            _check_rotary(layer.rotary)


def _check_rotary(rotary: Rotary) -> None:
    """RoPE's table divides by these, or takes their logarithms."""
    require_within("theta", rotary.theta, 1.001, _HUGE)
    divisors = [rotary.factor]
    match scaling := rotary.scaling:
        case LongRope():
            divisors += [*scaling.short_factor, *scaling.long_factor]
        case Yarn():
            divisors += [scaling.factor, scaling.beta_fast, scaling.beta_slow]
        case Llama3Scaling():
            divisors.append(scaling.factor)
    for divisor in divisors:
        require_within("a factor of RoPE", divisor, _TINY, _HUGE)
    if scaling:
        require_within("original_context", scaling.original_context, 1, _MAX_CONTEXT)


def _check_vision(vision: VisionConfig) -> None:
    require_plain_numbers("the tower", vision, least=-1)  # -1 is the tap before the first layer
    require_within("the tower's hidden_size", vision.hidden_size, 1, MAX_WIDTH)
    require_within("the tower's layers", vision.layers, 0, MAX_LAYERS)
    require_within("the tower's heads", vision.heads, 1, vision.hidden_size)
    require(vision.hidden_size % vision.heads == 0, "the tower's heads do not divide its width")
    heads = Heads(vision.heads, vision.heads, vision.hidden_size // vision.heads)
    require_within("the size of the tower's heads", heads.size, 8, _MAX_HEAD_SIZE)
    require_within("the tower's eps", vision.options.get("eps"), 0.0, 1.0)
    require_within("tile_size", vision.tile_size, 1, MAX_TILE_SIZE)
    require_within("patch_size", vision.patch_size, 1, vision.tile_size)
    most = (vision.tile_size // vision.patch_size) ** 2 + 1
    require_within("positions_per_tile", vision.positions_per_tile, 0, most)
