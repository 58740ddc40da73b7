"""Turns an image file into the normalized tiles that a vision tower takes."""

import hashlib
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray

from kvrelay.core import limits
from kvrelay.core.errors import BundleError, InvalidRequestError, ModelError, shorten
from kvrelay.core.process_pool import ChildLimitError, ProcessPool
from kvrelay.core.prompt_settings import ImageSettings, PromptSettings
from kvrelay.core.request import Image
from kvrelay.prompt.images.picture import Size, check_image_bytes, upright_size
from kvrelay.prompt.images.tilings import TILINGS, cut_image, try_image

T = TypeVar("T")

_RESULTS_KEPT = 16_384


@dataclass(frozen=True)
class Tiles:
    """One image's tiles, in the order of its spans in the prompt.

    `levels` is uint8 [tiles, 3, height, width], and `tables` maps each channel's 256 levels to
    normalized floats. A SmolVLM grid larger than 1x1 has one more tile, the whole picture.
    `aspect_ratio_id` is Llama 3.2 Vision's number for the grid, and 0 elsewhere.
    """

    levels: NDArray[np.uint8]
    tables: list[NDArray[np.float32]]
    rows: int
    columns: int
    aspect_ratio_id: int = 0

    @cached_property
    def pixels(self) -> NDArray[np.float32]:
        """float32 [tiles, 3, height, width]. Made on first use, since floats are larger."""
        pixels = np.empty(self.levels.shape, np.float32)
        for bands, planes in zip(self.levels, pixels, strict=True):
            for band, table, plane in zip(bands, self.tables, planes, strict=True):
                table.take(band, out=plane, mode="clip")  # "raise" would buffer
        return pixels


class Tiler:
    """Reads and tiles images in child processes, under limits on time and memory.

    Safe to share between threads. A bad image raises InvalidRequestError, which calls it `name`.
    """

    def __init__(self, settings: ImageSettings) -> None:
        if settings.family not in TILINGS:
            raise BundleError(f"this release has no tiling called {shorten(settings.family)}")
        self.settings = settings
        self._tiling = TILINGS[settings.family](settings)
        self._processes = ProcessPool(limits.MAX_IMAGE_MEMORY_BYTES, [cut_image.__module__])
        self._readable: LRUCache[tuple[str, bytes, str], bool] = LRUCache(_RESULTS_KEPT)
        self._lock = threading.Lock()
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

    def warm(self) -> None:
        self._processes.warm()

    def size(self, image: Image, name: str) -> Size:
        """The upright size. Reads only the header."""
        check_image_bytes(image.data, name)
        return self._call(name, limits.MAX_IMAGE_HEADER_SECONDS, upright_size, image.data)

    def place(self, image: Image, name: str) -> tuple[str, int]:
        """The image's text in a prompt, and each image token's length. Reads only the header."""
        grid = self._tiling.grid(self.size(image, name), image.detail)
        return self._tiling.markup(grid), self._tiling.span_length(grid)

    def tiles(self, image: Image, name: str = "image 1") -> Tiles:
        grid, tiles = self._call(name, limits.MAX_IMAGE_SECONDS, cut_image, self.settings, image)
        shape = self.settings.tile_size, self._tiling.tile_width(grid)
        levels = np.frombuffer(tiles, np.uint8).reshape(-1, 3, *shape)
        return Tiles(levels, self._tables, *grid, self._tiling.aspect_ratio_id(grid))

    def can_read(self, image: Image, tenant: str | None = None) -> bool:
        """Whether `tiles` would succeed. Only decoding finds a file that was cut short.

        Agents resend their pictures, so the result is cached if a `tenant` is given.
        """
        if tenant is None:
            return self._decodes(image)
        key = tenant, hashlib.sha256(image.data).digest(), image.detail
        with self._lock:
            is_readable = self._readable.get(key)
        if is_readable is None:
            is_readable = self._decodes(image)
            with self._lock:
                self._readable[key] = is_readable
        return is_readable

    def _decodes(self, image: Image) -> bool:
        try:
            self.size(image, "the image")
            self._call("the image", limits.MAX_IMAGE_SECONDS, try_image, self.settings, image)
        except InvalidRequestError:
            return False
        return True

    def _call(self, name: str, seconds: float, read: Callable[..., T], *arguments: object) -> T:
        try:
            return self._processes.call(seconds, read, *arguments, name)
        except ChildLimitError as error:
            raise InvalidRequestError(
                f"{name} is a damaged or too demanding file: decoding it {error}; "
                "scale it down, or save it again as a plain JPEG or PNG"
            ) from None
