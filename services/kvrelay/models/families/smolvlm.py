"""SmolVLM (Idefics3): a SigLIP tower whose patches are merged into Llama positions."""

from collections.abc import Generator, Mapping
from typing import Any

import torch
from PIL.Image import Resampling
from torch import Tensor

from kvrelay.core.config import ModelConfig, VisionConfig
from kvrelay.core.prompt_settings import ImageSettings
from kvrelay.core.stored_values import require, require_within
from kvrelay.kernels.attention import AttentionKernel
from kvrelay.models.backend import Backend
from kvrelay.models.checkpoints.checkpoint import Checkpoint
from kvrelay.models.families import llama
from kvrelay.models.family import Family
from kvrelay.models.pieces import Affine, Parts, Piece
from kvrelay.models.rotation import reading, rotate, writing
from kvrelay.models.shapes import Shapes, tower_shapes
from kvrelay.models.vision.encoder import (
    Encoder,
    LayerNames,
    encoder_parts,
    layer_norm,
    patches,
    read_vision_config,
)
from kvrelay.models.vision.tower import ImageFeatures, Vision, colors
from kvrelay.models.weights import StandardWeights
from kvrelay.prompt.images.tiles import Tiles

TOWER = "model.vision_model."


def read_vision(source: Mapping[str, Any]) -> VisionConfig:
    vision, merge = source["vision_config"], source["scale_factor"]
    positions = (vision["image_size"] // vision["patch_size"] // merge) ** 2
    return read_vision_config(vision, positions, merge=merge)


def read_images(config: dict[str, Any], images: dict[str, Any]) -> ImageSettings:
    tile = images["max_image_size"]["longest_edge"]
    side = tile // config["vision_config"].get("patch_size", 32) // config.get("scale_factor", 2)
    return ImageSettings(
        "smolvlm",
        "<image>",
        tile,
        positions_per_tile=side**2,
        edge=images["size"]["longest_edge"],
        splits=images.get("do_image_splitting", True),
        **colors(images, Resampling.LANCZOS),
    )


def tower_parts(checkpoint: Checkpoint, config: ModelConfig) -> Parts:
    vision = config.require_vision()
    weight, bias = checkpoint.affine(f"{TOWER}embeddings.patch_embedding")
    embed = writing(Affine(weight.flatten(1), bias))
    yield "vision.patches", Piece("projection", {"project": embed})
    positions = checkpoint.tensor(f"{TOWER}embeddings.position_embedding.weight")
    yield "vision.positions", rotate(positions)
    layers = f"{TOWER}encoder.layers."
    yield from encoder_parts("vision", vision.layers, vision, checkpoint, layers, LayerNames())
    yield "vision.connector", Piece("projection", {"project": _connector(checkpoint)}, max_rows=32)


def _connector(checkpoint: Checkpoint) -> Affine:
    """It takes several patches side by side, so the tower's last norm is folded into each part."""
    weight = checkpoint.tensor("model.connector.modality_projection.proj.weight")
    norm = checkpoint.affine(f"{TOWER}post_layernorm")
    folded, bias = reading(Affine(weight.view(len(weight), -1, len(norm.weight))), norm)
    return writing(
        Affine(folded.flatten(1), None if bias is None else bias.double().sum(1).float())
    )


def shapes_of(config: ModelConfig) -> Shapes:
    vision = config.require_vision()
    shapes, width, merge = tower_shapes(vision), vision.hidden_size, vision.options["merge"]
    require_within("merge", merge, 1, vision.tile_size)
    require(vision.positions_per_tile * merge**2 == vision.patches_in(1), "merge does not fit")
    shapes.tables["vision.positions"] = vision.patches_in(1), width
    shapes.add_projection("vision.connector", width * merge**2, config.text.hidden_size)
    return shapes


class SmolVlmTower:
    def __init__(self, config: ModelConfig, backend: Backend, kernel: AttentionKernel) -> None:
        self._config = config.require_vision()
        self._embed = backend.piece("vision.patches")
        self._positions = backend.table("vision.positions")
        self._encoder = Encoder("vision", self._config.layers, self._config, backend, kernel)
        self._connect = backend.piece("vision.connector")

    def encode(self, tiles: Tiles) -> Generator[None, None, ImageFeatures]:
        rows = []
        for tile in tiles.pixels:
            x = self._embed(patches(tile, self._config.patch_size))[0] + self._positions
            (x,) = yield from self._encoder.run(x)
            x = layer_norm(x, self._config.options["eps"])
            rows.append(self._connect(self._merge(x))[0])
        return ImageFeatures(torch.cat(rows), len(rows))

    def _merge(self, x: Tensor) -> Tensor:
        """Put each square of neighbouring patches side by side in one row."""
        merge = self._config.options["merge"]
        side = self._config.tile_size // self._config.patch_size // merge
        return x.view(side, merge, side, merge, -1).transpose(1, 2).reshape(side * side, -1)


FAMILY = Family(
    "smolvlm",
    ("idefics3", "smolvlm"),
    llama.read_inner_text,
    StandardWeights,
    Vision(
        decoder_family=llama.FAMILY.name,
        read_config=read_vision,
        read_images=read_images,
        parts=tower_parts,
        piece_count=lambda config: config.layers + 3,
        tower=SmolVlmTower,
        shapes=shapes_of,
    ),
)
