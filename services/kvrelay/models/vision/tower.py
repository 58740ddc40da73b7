"""What a family's image side provides: its preprocessing settings, its parts and its tower."""

from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from PIL.Image import Resampling
from torch import Tensor

from kvrelay.core.config import ModelConfig, VisionConfig
from kvrelay.core.errors import ModelError
from kvrelay.core.files import read_json
from kvrelay.core.prompt_settings import ImageSettings
from kvrelay.kernels.attention import AttentionKernel
from kvrelay.models.backend import Backend
from kvrelay.models.checkpoints.checkpoint import Checkpoint
from kvrelay.models.pieces import Parts
from kvrelay.models.shapes import Shapes
from kvrelay.prompt.images.tiles import Tiles

# Takes a model's config.json and its image processor's settings, as they were saved.
ImageReader = Callable[[dict[str, Any], dict[str, Any]], ImageSettings]
CLIP_COLORS = {
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
}


def read_processor(folder: Path, read: ImageReader, optional: bool = False) -> ImageSettings | None:
    processor = read_json(folder / "processor_config.json", optional=True)
    images = processor.get("image_processor") or read_json(
        folder / "preprocessor_config.json", optional=True
    )
    if not images and optional:
        return None
    if not images:
        raise ModelError(
            f"{folder} has no preprocessor_config.json, which a vision model needs; "
            "copy it from the base model, or run the text alone with --text-only"
        )
    require_switch(images, "do_resize", True)
    try:
        return read(read_json(folder / "config.json"), images)
    except (KeyError, TypeError) as error:
        raise ModelError(f"the image settings in {folder} are incomplete: {error!r}") from error


def colors(images: dict[str, Any], resample: Resampling) -> dict[str, Any]:
    normalizes = images.get("do_normalize", True)
    return {
        "resample": int(images.get("resample", resample)),
        "scale": images.get("rescale_factor", 1 / 255) if images.get("do_rescale", True) else 1.0,
        "mean": _per_channel(images.get("image_mean", 0.5) if normalizes else 0.0),
        "std": _per_channel(images.get("image_std", 0.5) if normalizes else 1.0),
    }


def _per_channel(value: Any) -> tuple[float, ...]:
    return (value,) * 3 if isinstance(value, int | float) else tuple(value)


def square_side(size: int | dict[str, int]) -> int:
    if isinstance(size, int):
        return size
    if size["width"] != size["height"]:
        raise ModelError(f"unsupported image setting: tiles of {size} are not square")
    return size["width"]


def require_switch(images: dict[str, Any], name: str, supported: bool) -> None:
    if images.get(name) not in (None, supported):
        raise ModelError(f"unsupported image setting: {name} is {images[name]}")


@dataclass(frozen=True)
class ImageFeatures:
    """An image as the decoder takes it: a hidden state for each position of each tile.

    `rows` is [positions, (1 + injected_layers) * hidden_size]: the embedding, and then what is
    added after each injected layer. Under cross-attention it also has rows for the padding tiles.
    """

    rows: Tensor
    tiles: int


class VisionTower(Protocol):
    def encode(self, tiles: Tiles) -> Generator[None, None, ImageFeatures]:
        """Yields after each layer or more often, so that other requests can run in between."""


@dataclass(frozen=True)
class Vision:
    """`read_config` gives None for a decoder that was saved alone.

    `decoder_family` is the family that the model belongs to without its images, if not its own.
    `shapes` gives those of the tower's pieces and tables, and raises ValueError for bad options.
    """

    read_config: Callable[[Mapping[str, Any]], VisionConfig | None]
    read_images: ImageReader
    parts: Callable[[Checkpoint, ModelConfig], Parts]
    piece_count: Callable[[VisionConfig], int]
    tower: Callable[[ModelConfig, Backend, AttentionKernel], VisionTower]
    shapes: Callable[[ModelConfig], Shapes]
    decoder_family: str | None = None
