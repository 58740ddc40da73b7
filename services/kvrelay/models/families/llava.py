"""LLaVA 1.5: a CLIP tower whose patches each become one Llama position."""

from collections.abc import Generator, Mapping
from dataclasses import replace
from typing import Any

from kvrelay.core.config import ModelConfig
from kvrelay.core.errors import ModelError, shorten
from kvrelay.models.backend import Backend
from kvrelay.models.checkpoints.checkpoint import Checkpoint
from kvrelay.models.decoder_only import decoder_names
from kvrelay.models.families.llama import read_text_config, text_parts
from kvrelay.models.family import Family, ImageFeatures, Parts, require_supported
from kvrelay.models.folding import reading, writing
from kvrelay.models.pieces import ACTIVATIONS, Piece
from kvrelay.models.vision.class_token import norm_table, normalised, patch_piece, with_class_row
from kvrelay.models.vision.encoder import (
    Encoder,
    encoder_parts,
    patches,
    read_layer,
    read_vision_config,
)
from kvrelay.prompt.images.tiles import Tiles


def read_config(source: Mapping[str, Any]) -> ModelConfig:
    tower = source["vision_config"]
    require_supported(tower, "model_type", "clip_vision_model")
    strategy = require_supported(source, "vision_feature_select_strategy", "default", "full")
    vision = read_vision_config(
        tower,
        (tower["image_size"] // tower["patch_size"]) ** 2 + (strategy == "full"),
        projector_activation=require_supported(source, "projector_hidden_act", *ACTIVATIONS),
    )
    layers = _layers_needed(source["vision_feature_layer"], vision.layers)
    text = read_text_config(source["text_config"])
    return ModelConfig("llava", text, replace(vision, layers=layers))


def _layers_needed(feature_layer: object, layers: int) -> int:
    """`feature_layer` indexes the embeddings followed by each layer's output."""
    if not isinstance(feature_layer, int) or not 1 <= abs(feature_layer) <= layers:
        raise ModelError(
            f"vision_feature_layer={shorten(feature_layer)} is not supported; "
            f"kvrelay takes the output of one of the tower's {layers} layers"
        )
    return feature_layer % (layers + 1)


def parts(checkpoint: Checkpoint, config: ModelConfig) -> Parts:
    vision = config.require_vision()
    tower = checkpoint.prefix("embeddings.class_embedding")
    yield from text_parts(checkpoint, config.text, *decoder_names(checkpoint))

    embeddings = f"{tower}embeddings."
    yield "vision.patches", patch_piece(checkpoint, f"{embeddings}patch_embedding", vision)
    shape = (vision.tile_size // vision.patch_size) ** 2 + 1, vision.hidden_size
    positions = checkpoint.tensor(f"{embeddings}position_embedding.weight", *shape).clone()
    positions[0] += checkpoint.tensor(f"{embeddings}class_embedding", vision.hidden_size)
    yield "vision.positions", positions
    yield "vision.norm", norm_table(checkpoint, f"{tower}pre_layrnorm", vision)
    yield from encoder_parts(
        "vision",
        vision.layers,
        lambda index: read_layer(checkpoint, f"{tower}encoder.layers.{index}."),
        vision,
    )

    projector, width = checkpoint.prefix("linear_1.weight"), config.text.hidden_size
    first = reading(checkpoint.affine(f"{projector}linear_1", width, vision.hidden_size))
    activation = {"activation": vision.options["projector_activation"]}
    yield "vision.widen", Piece("projection", {"project": first}, activation)
    second = writing(checkpoint.affine(f"{projector}linear_2", width, width))
    yield "vision.connector", Piece("projection", {"project": second})


class Tower:
    def __init__(self, config: ModelConfig, backend: Backend) -> None:
        self._config = config.require_vision()
        self._embed = backend.piece("vision.patches")
        self._positions = backend.table("vision.positions")
        self._norm = backend.table("vision.norm")
        self._encoder = Encoder("vision", self._config.layers, self._config, backend)
        self._widen = backend.piece("vision.widen")
        self._connect = backend.piece("vision.connector")

    def encode(self, tiles: Tiles) -> Generator[None, None, ImageFeatures]:
        (tile,) = tiles.pixels
        x = with_class_row(self._embed(patches(tile, self._config.patch_size))[0])
        x = normalised(x + self._positions, self._norm, self._config.options["eps"])
        for x in self._encoder.layers(x):  # noqa: B007, B020
            yield
        # The class token comes first, and most models leave it behind.
        kept = x[-self._config.positions_per_tile :]
        return ImageFeatures(self._connect(*self._widen(kept))[0], tiles=1)


FAMILY = Family("llava", ("llava",), read_config, parts, Tower)
