"""From an encoded image to the tiles that a vision tower takes."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from kvrelay.core.errors import ModelError
from kvrelay.core.request import Image
from kvrelay.prompt.folder import ImageSettings, PromptSettings
from kvrelay.prompt.images.picture import Picture
from kvrelay.prompt.images.tilings import TILINGS


@dataclass(frozen=True)
class Tiles:
    """`pixels` is [tiles, 3, size, size], normalised, in the order of the image's spans.

    A SmolVLM grid larger than 1x1 has one more tile, the whole picture. `aspect_ratio_id` is
    Llama 3.2 Vision's number for the grid, and 0 elsewhere.
    """

    pixels: NDArray[np.float32]
    rows: int
    columns: int
    aspect_ratio_id: int = 0


class Tiler:
    """Safe to share between threads. A bad image raises InvalidRequestError under its `name`."""

    def __init__(self, settings: ImageSettings) -> None:
        self.settings = settings
        self._tiling = TILINGS[settings.family](settings)
        # A channel has 256 possible values, so normalising is a look-up.
        levels = (np.arange(256) * settings.scale).astype(np.float32)
        self._tables = [
            (levels - np.float32(mean)) / np.float32(std)
            for mean, std in zip(settings.mean, settings.std, strict=True)
        ]

    @classmethod
    def load(cls, folder: Path) -> "Tiler":
        """Read a bundle's prompt folder."""
        settings = PromptSettings.read(folder).images
        if settings is None:
            raise ModelError(f"{folder} belongs to a model that takes no images")
        return cls(settings)

    def markup(self, image: Image, name: str = "image 1") -> str:
        """The image's place in a prompt, with one image token a span. Reads only the header."""
        size = Picture(image.data, name).size
        return self._tiling.markup(self._tiling.grid(size, image.detail))

    def tiles(self, image: Image, name: str = "image 1") -> Tiles:
        picture = Picture(image.data, name)
        grid = self._tiling.grid(picture.size, image.detail)
        tiles = self._tiling.cut(picture, image.detail)
        size = self.settings.tile_size
        pixels = np.empty((len(tiles), 3, size, size), np.float32)
        for tile, planes in zip(tiles, pixels, strict=True):
            for band, table, plane in zip(tile.split(), self._tables, planes, strict=True):
                table.take(np.asarray(band), out=plane, mode="clip")  # "raise" would buffer
        return Tiles(pixels, grid.rows, grid.columns, self._tiling.aspect_ratio_id(grid))
