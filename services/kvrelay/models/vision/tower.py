"""What a family's image side provides, and what a running tower gives the decoder."""

from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from kvrelay.core.config import ModelConfig, VisionConfig
from kvrelay.models.backend import Backend
from kvrelay.models.checkpoints.checkpoint import Checkpoint
from kvrelay.models.pieces import Parts
from kvrelay.models.vision.processor import ImageReader
from kvrelay.prompt.images.tiles import Tiles


@dataclass(frozen=True)
class ImageFeatures:
    """An image as the decoder takes it: a row of its stream for each position of each tile.

    A row goes on with what is added to it after each of the decoder's `injected_layers`.
    Under cross-attention the rows go on past the real `tiles`, up to the family's `max_tiles`.
    """

    rows: Tensor
    tiles: int


class VisionTower(Protocol):
    def encode(self, tiles: Tiles) -> Generator[None, None, ImageFeatures]:
        """Yields after each layer, so that other requests can run in between."""


@dataclass(frozen=True)
class Vision:
    """`read_config` gives None for a decoder that was saved alone.

    `decoder_family` is the family that the model belongs to without its images.
    """

    decoder_family: str
    read_config: Callable[[Mapping[str, Any]], VisionConfig | None]
    read_images: ImageReader
    parts: Callable[[Checkpoint, ModelConfig], Parts]
    piece_count: Callable[[VisionConfig], int]
    tower: Callable[[ModelConfig, Backend], VisionTower]
