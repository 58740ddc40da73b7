"""Pictures that tests draw, and their encoded files."""

import io
import struct
import zlib

import numpy as np
from PIL import Image as Pillow

QUADRANT_COLORS = [(255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 255, 0)]


def encoded(picture: Pillow.Image, format: str = "PNG", **options) -> bytes:
    file = io.BytesIO()
    picture.save(file, format, **options)
    return file.getvalue()


def noise(width: int, height: int, seed: int = 0) -> Pillow.Image:
    """Any difference in resampling shows on this."""
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    return Pillow.fromarray(pixels)


def quadrants(width: int = 96, height: int = 64) -> Pillow.Image:
    """Four colours in reading order, so that every turn and flip shows."""
    corners = Pillow.fromarray(np.array(QUADRANT_COLORS, np.uint8).reshape(2, 2, 3))
    return corners.resize((width, height), Pillow.Resampling.NEAREST)


def png_chunk(kind: bytes, body: bytes) -> bytes:
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


def png_claiming(width: int, height: int) -> bytes:
    """A sound header with hardly any pixels behind it."""
    header = png_chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0))
    pixels = png_chunk(b"IDAT", zlib.compress(bytes(1000))[:-6])
    return b"\x89PNG\r\n\x1a\n" + header + pixels
