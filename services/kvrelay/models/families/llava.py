"""LLaVA 1.5: a CLIP tower whose patches each become one Llama position."""

from collections.abc import Generator, Mapping
from dataclasses import replace
from typing import Any

from PIL.Image import Resampling

from kvrelay.core.config import ModelConfig, VisionConfig, require_supported
from kvrelay.core.errors import ModelError, shorten
from kvrelay.core.prompt_settings import ImageSettings
from kvrelay.kernels.attention import AttentionKernel
from kvrelay.models.backend import Backend
from kvrelay.models.checkpoints.checkpoint import Checkpoint
from kvrelay.models.families import llama
from kvrelay.models.family import Family
from kvrelay.models.pieces import Parts, Piece
from kvrelay.models.rotation import reading, writing
from kvrelay.models.shapes import Shapes, tower_shapes
from kvrelay.models.torch_block import ACTIVATIONS
from kvrelay.models.vision.encoder import (
    Encoder,
    LayerNames,
    encoder_parts,
    norm_table,
    normalised,
    patch_piece,
    patches,
    read_vision_config,
    with_class_row,
)
from kvrelay.models.vision.tower import (
    CLIP_COLORS,
    ImageFeatures,
    Vision,
    colors,
    require_switch,
    square_side,
)
from kvrelay.models.weights import StandardWeights
from kvrelay.prompt.images.tiles import Tiles


def read_vision(source: Mapping[str, Any]) -> VisionConfig:
    tower = source["vision_config"]
    require_supported(tower, "model_type", "clip_vision_model")
    strategy = require_supported(source, "vision_feature_select_strategy", "default", "full")
    vision = read_vision_config(
        tower,
        (tower["image_size"] // tower["patch_size"]) ** 2 + (strategy == "full"),
        projector_activation=require_supported(source, "projector_hidden_act", *ACTIVATIONS),
    )
    return replace(vision, layers=_layers_needed(source["vision_feature_layer"], vision.layers))


def _layers_needed(feature_layer: object, layers: int) -> int:
    """`feature_layer` indexes the embeddings followed by each layer's output."""
    if not isinstance(feature_layer, int) or not 1 <= abs(feature_layer) <= layers:
        raise ModelError(
            f"vision_feature_layer={shorten(feature_layer)} is not supported; "
            f"kvrelay takes the output of one of the tower's {layers} layers"
        )
    return feature_layer % (layers + 1)


def read_images(config: dict[str, Any], images: dict[str, Any]) -> ImageSettings:
    require_switch(images, "do_center_crop", True)
    require_switch(images, "do_pad", False)
    tile, size = square_side(images["crop_size"]), images["size"]
    edge = size if isinstance(size, int) else size["shortest_edge"]
    if edge < tile:
        raise ModelError(f"unsupported image setting: size {edge} is below crop_size {tile}")
    positions = (tile // config["vision_config"].get("patch_size", 14)) ** 2
    keeps_class_token = config.get("vision_feature_select_strategy") == "full"
    return ImageSettings(
        "llava",
        "<image>",
        tile,
        positions_per_tile=positions + keeps_class_token,
        edge=edge,
        **colors(CLIP_COLORS | images, Resampling.BICUBIC),
    )


def tower_parts(checkpoint: Checkpoint, config: ModelConfig) -> Parts:
    vision = config.require_vision()
    tower = checkpoint.prefix("embeddings.class_embedding")
    embeddings = f"{tower}embeddings."
    yield "vision.patches", patch_piece(checkpoint, f"{embeddings}patch_embedding", vision)
    shape = (vision.tile_size // vision.patch_size) ** 2 + 1, vision.hidden_size
    positions = checkpoint.tensor(f"{embeddings}position_embedding.weight", *shape).clone()
    positions[0] += checkpoint.tensor(f"{embeddings}class_embedding", vision.hidden_size)
    yield "vision.positions", positions
    yield "vision.norm", norm_table(checkpoint, f"{tower}pre_layrnorm", vision)
    layers = f"{tower}encoder.layers."
    yield from encoder_parts("vision", vision.layers, vision, checkpoint, layers, LayerNames())

    projector, width = checkpoint.prefix("linear_1.weight"), config.text.hidden_size
    first = reading(checkpoint.affine(f"{projector}linear_1", width, vision.hidden_size))
    activation = {"activation": vision.options["projector_activation"]}
    yield "vision.widen", Piece("projection", {"project": first}, activation)
    second = writing(checkpoint.affine(f"{projector}linear_2", width, width))
    yield "vision.connector", Piece("projection", {"project": second})


def shapes_of(config: ModelConfig) -> Shapes:
    vision = config.require_vision()
    shapes, width = tower_shapes(vision), vision.hidden_size
    shapes.tables["vision.positions"] = vision.patches_in(1) + 1, width
    shapes.tables["vision.norm"] = 2, width
    shapes.add_projection("vision.widen", width, config.text.hidden_size)
    shapes.add_projection("vision.connector", config.text.hidden_size, config.text.hidden_size)
    return shapes


class LlavaTower:
    def __init__(self, config: ModelConfig, backend: Backend, kernel: AttentionKernel) -> None:
        self._config = config.require_vision()
        self._embed = backend.piece("vision.patches")
        self._positions = backend.table("vision.positions")
        self._norm = backend.table("vision.norm")
        self._encoder = Encoder("vision", self._config.layers, self._config, backend, kernel)
        self._widen = backend.piece("vision.widen")
        self._connect = backend.piece("vision.connector")

    def encode(self, tiles: Tiles) -> Generator[None, None, ImageFeatures]:
        (tile,) = tiles.pixels
        x = with_class_row(self._embed(patches(tile, self._config.patch_size))[0])
        x = normalised(x + self._positions, self._norm, self._config.options["eps"])
        (x,) = yield from self._encoder.run(x)
        # The class token comes first, and most models leave it behind.
        kept = x[-self._config.positions_per_tile :]
        return ImageFeatures(self._connect(*self._widen(kept))[0], tiles=1)


FAMILY = Family(
    "llava",
    ("llava",),
    llama.read_inner_text,
    StandardWeights,
    Vision(
        decoder_family=llama.FAMILY.name,
        read_config=read_vision,
        read_images=read_images,
        parts=tower_parts,
        piece_count=lambda config: config.layers + 4,
        tower=LlavaTower,
        shapes=shapes_of,
    ),
)
