"""Llama 3.2 Vision's tower: a local and a global encoder, each over all of an image's tiles.

An image always takes `max_tiles` tiles, and a tile a multiple of eight rows. The padding cannot
be left out, since real rows attend to it.
"""

from collections.abc import Generator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.core.config import ModelConfig, VisionConfig, require_supported
from kvrelay.core.errors import ModelError, shorten
from kvrelay.core.layers import MAX_LAYERS
from kvrelay.core.stored_values import require, require_within
from kvrelay.kernels.attention import AttentionKernel
from kvrelay.models.backend import Backend
from kvrelay.models.checkpoints.checkpoint import Checkpoint
from kvrelay.models.pieces import Affine, Parts, Piece
from kvrelay.models.rotation import rotate, rotate_exactly, writing
from kvrelay.models.shapes import Shapes, tower_shapes
from kvrelay.models.vision.encoder import (
    Encoder,
    LayerNames,
    encoder_parts,
    norm_table,
    normalised,
    patch_piece,
    patches,
    read_gate,
    read_vision_config,
    with_class_row,
)
from kvrelay.models.vision.tower import ImageFeatures
from kvrelay.prompt.images.tiles import Tiles

_ROW_MULTIPLE = 8
_OUTER_EPS = 1e-5  # the norms outside the layers do not follow `norm_eps`
_LOCAL = LayerNames(out="self_attn.o_proj", norms=("input_layernorm", "post_attention_layernorm"))
_GLOBAL = _LOCAL._replace(gates=("gate_attn", "gate_ffn"))


def read_tower_config(source: Mapping[str, Any]) -> VisionConfig:
    """`taps` are the local layers whose outputs join the last global layer's as the features.

    The config lists the layers whose inputs Meta takes, so a tap is the layer before, and -1 is
    the tower's own input. A negative index counts back from the last layer's output.
    """
    taps, layers = source["intermediate_layers_indices"], source["num_hidden_layers"]
    if not all(-layers <= tap < layers for tap in taps):
        raise ModelError(
            f"intermediate_layers_indices={shorten(taps)} names a layer that a tower of "
            f"{layers} lacks"
        )
    if source["num_global_layers"] < 1:
        raise ModelError("num_global_layers=0 is not supported; kvrelay needs at least one")
    require_supported(source, "vision_output_dim", source["hidden_size"] * (1 + len(taps)))
    names = {"num_attention_heads": source["attention_heads"], "layer_norm_eps": source["norm_eps"]}
    return read_vision_config(
        {**source, **names},
        (source["image_size"] // source["patch_size"]) ** 2 + 1,
        max_tiles=source["max_num_tiles"],
        aspect_ratios=len(source["supported_aspect_ratios"]) + 1,  # their ids start at 1
        global_layers=source["num_global_layers"],
        taps=[tap % (layers + 1) - 1 for tap in taps],
    )


def tower_parts(checkpoint: Checkpoint, config: ModelConfig) -> Parts:
    vision, tower = config.require_vision(), checkpoint.prefix("class_embedding")
    yield "vision.patches", patch_piece(checkpoint, f"{tower}patch_embedding", vision)
    yield "vision.positions", _positions(checkpoint, tower, vision)
    yield "vision.norm", norm_table(checkpoint, f"{tower}layernorm_pre", vision)
    prefix = f"{tower}transformer.layers."
    yield from encoder_parts("vision", vision.layers, vision, checkpoint, prefix, _LOCAL)
    yield "vision.global.norm", norm_table(checkpoint, f"{tower}layernorm_post", vision)
    yield "vision.global.positions", _tile_positions(checkpoint, f"{tower}post_", vision)
    prefix, layers = f"{tower}global_transformer.layers.", vision.options["global_layers"]
    yield from encoder_parts("vision.global", layers, vision, checkpoint, prefix, _GLOBAL)
    yield "vision.connector", Piece("projection", {"project": _connector(checkpoint, config)})


def _positions(checkpoint: Checkpoint, tower: str, config: VisionConfig) -> Tensor:
    """All that is added to the patches, as [aspect ratio, tile, row, width]."""
    name = f"{tower}gated_positional_embedding."
    ratios, tiles = config.options["aspect_ratios"], config.options["max_tiles"]
    rows, width = config.positions_per_tile, config.hidden_size
    gate = read_gate(checkpoint, f"{name}gate")
    by_tile = checkpoint.tensor(f"{name}tile_embedding.weight", ratios, tiles * rows * width)
    table = gate * by_tile.view(ratios, tiles, rows, width)
    table += (1 - gate) * checkpoint.tensor(f"{name}embedding", rows, width)
    table[:, :, 0] += checkpoint.tensor(f"{tower}class_embedding", width)
    table[:, :, 1:] += _tile_positions(checkpoint, f"{tower}pre_", config)
    return table


def _tile_positions(checkpoint: Checkpoint, prefix: str, config: VisionConfig) -> Tensor:
    """[aspect ratio, tile, 1, width]"""
    name = f"{prefix}tile_positional_embedding."
    ratios, tiles = config.options["aspect_ratios"], config.options["max_tiles"]
    table = checkpoint.tensor(f"{name}embedding.weight", ratios, tiles * config.hidden_size)
    return read_gate(checkpoint, f"{name}gate") * table.view(ratios, tiles, 1, -1)


def _connector(checkpoint: Checkpoint, config: ModelConfig) -> Affine:
    """The checkpoint interleaves the taps channel by channel. This takes them side by side."""
    vision = config.require_vision()
    width, taps = vision.hidden_size, len(vision.options["taps"])
    name = checkpoint.prefix("multi_modal_projector.weight") + "multi_modal_projector"
    weight, bias = checkpoint.affine(name, config.text.hidden_size, width * (1 + taps))
    tapped = weight[:, width:].reshape(len(weight), width, taps).transpose(1, 2)
    parts = torch.cat([weight[:, None, :width], tapped], dim=1)
    return writing(Affine(rotate(parts).flatten(1), bias))


def shapes_of(config: ModelConfig) -> Shapes:
    vision = config.require_vision()
    shapes, width, options = tower_shapes(vision), vision.hidden_size, vision.options
    require(vision.positions_per_tile == vision.patches_in(1) + 1, "a tile lacks its class token")
    require_within("global_layers", options["global_layers"], 1, MAX_LAYERS)
    for tap in options["taps"]:
        require_within("a tap", tap, -1, vision.layers - 1)
    shapes.add_encoder("vision.global", options["global_layers"], width)
    tiles = options["aspect_ratios"], options["max_tiles"]
    shapes.tables["vision.positions"] = *tiles, vision.positions_per_tile, width
    shapes.tables["vision.global.positions"] = *tiles, 1, width
    shapes.tables |= dict.fromkeys(("vision.norm", "vision.global.norm"), (2, width))
    features = width * (1 + len(options["taps"]))
    shapes.add_projection("vision.connector", features, config.text.hidden_size)
    return shapes


class MllamaTower:
    def __init__(self, config: ModelConfig, backend: Backend, kernel: AttentionKernel) -> None:
        self._config = vision = config.require_vision()
        self._embed = backend.piece("vision.patches")
        self._positions = backend.table("vision.positions")
        self._norm = backend.table("vision.norm")
        self._local = Encoder("vision", vision.layers, vision, backend, kernel)
        self._global_norm = backend.table("vision.global.norm")
        self._global_positions = backend.table("vision.global.positions")
        self._global = Encoder(
            "vision.global", vision.options["global_layers"], vision, backend, kernel
        )
        self._connect = backend.piece("vision.connector")

    def encode(self, tiles: Tiles) -> Generator[None, None, ImageFeatures]:
        taps, ratio = self._config.options["taps"], tiles.aspect_ratio_id
        rows = self._config.positions_per_tile
        x = normalised(self._patch_rows(tiles) + self._positions[ratio], self._norm, _OUTER_EPS)
        layout = _Layout(len(x), rows, len(tiles.pixels))
        x = layout.ordered(functional.pad(x, (0, 0, 0, layout.extra_rows)))
        x, *tapped = yield from self._local.run(x, layout.padding, taps)
        shift = self._global_positions[ratio].expand(-1, rows + layout.extra_rows, -1)
        x = rotate_exactly(x, back=True)
        x = normalised(x, self._global_norm, _OUTER_EPS, layout.ordered(shift))
        (x,) = yield from self._global.run(x, layout.padding)
        features = torch.cat([each[: layout.kept] for each in (x, *tapped)], dim=1)
        return ImageFeatures(self._connect(features)[0], len(tiles.pixels))

    def _patch_rows(self, tiles: Tiles) -> Tensor:
        """[max_tiles, rows, width]. A padding tile is all zeros."""
        blank = [np.zeros_like(tiles.pixels[0])] * self._config.options["max_tiles"]
        pixels = [*tiles.pixels, *blank[len(tiles.pixels) :]]
        size = self._config.patch_size
        return torch.stack([with_class_row(self._embed(patches(tile, size))[0]) for tile in pixels])


class _Layout:
    """Orders an image's rows: the real tiles', the padding tiles', then every tile's extra rows.

    Attention does not depend on the order. In this one the padding is the tail of the rows,
    and the rows that become features are its head.
    """

    def __init__(self, tiles: int, rows: int, real_tiles: int) -> None:
        self._rows = rows
        self.extra_rows = -rows % _ROW_MULTIPLE
        self.kept = tiles * rows
        self.padding = tiles * (rows + self.extra_rows) - real_tiles * rows

    def ordered(self, tiles: Tensor) -> Tensor:
        """Flatten [tile, rows + extra_rows, width] into this order."""
        parts = tiles.split([self._rows, self.extra_rows], dim=1)
        return torch.cat([part.flatten(0, 1) for part in parts])
