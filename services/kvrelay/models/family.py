"""What each model family provides."""

from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from kvrelay.core.config import ModelConfig
from kvrelay.core.errors import ModelError, shorten
from kvrelay.models.backend import Backend
from kvrelay.models.checkpoints.checkpoint import Checkpoint
from kvrelay.models.pieces import Piece
from kvrelay.prompt.images.tiles import Tiles

# A model's pieces and tables by name, read lazily so that only one layer is in memory.
Parts = Iterator[tuple[str, Piece | Tensor]]


@dataclass(frozen=True)
class ImageFeatures:
    """An image as the decoder takes it: `positions_per_tile` rotated rows for each tile.

    Under cross-attention the rows go on past the real `tiles`, up to the family's `max_tiles`.
    """

    rows: Tensor
    tiles: int


class VisionTower(Protocol):
    def encode(self, tiles: Tiles) -> Generator[None, None, ImageFeatures]:
        """Yields after each layer, so that other requests can run in between."""


@dataclass(frozen=True)
class Family:
    """`read_config` takes transformers' config as a dict, with its defaults filled in."""

    name: str
    model_types: tuple[str, ...]
    read_config: Callable[[Mapping[str, Any]], ModelConfig]
    parts: Callable[[Checkpoint, ModelConfig], Parts]
    tower: Callable[[ModelConfig, Backend], VisionTower] | None = None


def require_supported(config: Mapping[str, Any], name: str, *supported: object) -> Any:
    """A config value, which must be one of `supported`. An absent one counts as the first."""
    value = config.get(name, supported[0])
    if value not in supported:
        choices = ", ".join(map(repr, supported))
        raise ModelError(f"{name}={shorten(value)} is not supported; kvrelay runs {choices}")
    return value
