"""Reads an encoded picture: its upright size from the header, its pixels only when asked."""

import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module

import numpy as np
from PIL import ExifTags, ImageFile
from PIL import Image as Pillow

from kvrelay.core import limits
from kvrelay.core.errors import InvalidRequestError

Size = tuple[int, int]  # width, height

# Each format's first bytes and its reader. Readers are called directly, so no other decoder is
# ever reached and Pillow's process-wide registry and limits play no part.
_FORMATS = {
    "JPEG": (rb"\xff\xd8\xff", "PIL.JpegImagePlugin", "JpegImageFile"),
    "PNG": (rb"\x89PNG\r\n\x1a\n", "PIL.PngImagePlugin", "PngImageFile"),
    "WebP": (rb"RIFF....WEBP", "PIL.WebPImagePlugin", "WebPImageFile"),
    "GIF": (rb"GIF8[79]a", "PIL.GifImagePlugin", "GifImageFile"),
    "BMP": (rb"BM", "PIL.BmpImagePlugin", "BmpImageFile"),
    "TIFF": (rb"II[*+]\0|MM\0[*+]", "PIL.TiffImagePlugin", "TiffImageFile"),
    "AVIF": (rb"....ftyp(....){0,8}?avi[fs]", "PIL.AvifImagePlugin", "AvifImageFile"),
    "HEIC": (rb"....ftyp(he[iv][cxms]|m[is]f1)", "kvrelay.prompt.images.heic", "HeicImageFile"),
}
_TURNS = {
    2: Pillow.Transpose.FLIP_LEFT_RIGHT,
    3: Pillow.Transpose.ROTATE_180,
    4: Pillow.Transpose.FLIP_TOP_BOTTOM,
    5: Pillow.Transpose.TRANSPOSE,
    6: Pillow.Transpose.ROTATE_270,
    7: Pillow.Transpose.TRANSVERSE,
    8: Pillow.Transpose.ROTATE_90,
}


class Picture:
    """An image file whose header is sound and within the limits. `size` is its upright size."""

    def __init__(self, data: bytes, name: str) -> None:
        check_image_bytes(data, name)
        self._name = name
        self._format = _format_of(data, name)
        _, module, reader = _FORMATS[self._format]
        open_file = getattr(import_module(module), reader)
        with self._reading():
            self._file: ImageFile.ImageFile = open_file(io.BytesIO(data))
        _check_size(self._file.size, name)
        self._orientation = self._read_orientation(data)
        self.size = self._turned(self._file.size)

    def decode(self, at_least: Size | None = None) -> Pillow.Image:
        """The first frame, upright, in RGB on white. Call it once.

        With `at_least`, a large JPEG is decoded at a fraction of its size, several times faster.
        """
        with self._reading():
            if at_least:
                self._file.draft(None, self._turned(at_least))
            promised = self._file.size
            self._file.load()
            if self._file.size != promised:
                raise ValueError("its size is not the one in its header")
            image = _to_rgb(self._file)
        return image.transpose(_TURNS[self._orientation]) if self._orientation > 1 else image

    def _turned(self, size: Size) -> Size:
        return (size[1], size[0]) if self._orientation >= 5 else size

    def _read_orientation(self, data: bytes) -> int:
        if self._format in ("TIFF", "HEIC"):
            return 1  # their readers turn the picture themselves
        if self._format == "PNG" and (exif := _png_exif(data)):
            self._file.info["exif"] = exif
        try:
            # PNG's own `getexif` would decode the whole picture.
            value = Pillow.Image.getexif(self._file).get(ExifTags.Base.Orientation)
            return int(value) if value is not None and value in _TURNS else 1
        except Exception:  # damaged metadata fails in many ways, and the picture is still good
            return 1

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except Pillow.DecompressionBombError as error:
            raise InvalidRequestError(
                f"{self._name} has too many pixels; the limit is {limits.MAX_IMAGE_PIXELS}"
            ) from error
        except Exception as error:  # decoders raise nearly every built-in type
            cause = " ".join(str(error).split())[:100] or type(error).__name__
            raise InvalidRequestError(
                f"{self._name} is a damaged or unsupported {self._format} file: {cause}"
            ) from error


def check_image_bytes(data: bytes, name: str) -> None:
    if not data:
        raise InvalidRequestError(f"{name} is empty")
    if len(data) > limits.MAX_IMAGE_BYTES:
        raise InvalidRequestError(
            f"{name} has {len(data)} bytes; the limit is {limits.MAX_IMAGE_BYTES}"
        )


def _format_of(data: bytes, name: str) -> str:
    for kind, (signature, _, _) in _FORMATS.items():
        if re.match(signature, data, re.DOTALL):
            return kind
    raise InvalidRequestError(f"{name} is not in a supported format ({', '.join(_FORMATS)})")


def _check_size(size: Size, name: str) -> None:
    width, height = size
    if width * height > limits.MAX_IMAGE_PIXELS:
        raise InvalidRequestError(
            f"{name} has {width * height} pixels ({width}x{height}); "
            f"the limit is {limits.MAX_IMAGE_PIXELS}"
        )
    # A resize needs memory in proportion to the longest side, however few the pixels.
    if max(size) > limits.MAX_IMAGE_SIDE:
        raise InvalidRequestError(
            f"{name} is {width}x{height} pixels; the limit on a side is {limits.MAX_IMAGE_SIDE}"
        )


def _png_exif(data: bytes) -> bytes | None:
    """Some writers put this chunk after the pixels, where reading the header does not find it."""
    at = data.rfind(b"eXIf")
    if at < 4:
        return None
    end = at + 4 + int.from_bytes(data[at - 4 : at])
    is_chunk = data[end : end + 4] == zlib.crc32(data[at:end]).to_bytes(4)
    return data[at + 4 : end] if is_chunk else None


def _to_rgb(image: Pillow.Image) -> Pillow.Image:
    if image.mode.startswith(("I", "F")):
        image = _to_8_bits(image)
    if image.has_transparency_data:
        white = Pillow.new("RGBA", image.size, "white")
        image = Pillow.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _to_8_bits(image: Pillow.Image) -> Pillow.Image:
    """Scale deep greys, which Pillow's own conversion would clip to white."""
    stored = np.asarray(image)
    values = np.nan_to_num(stored.astype(np.float32), copy=False, posinf=0, neginf=0)
    if image.mode.startswith("I;16"):
        bits = getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample, (16,))[0]
        white = 2.0**bits - 1
    else:
        # 32-bit files do not say what white is: take the smallest usual range that fits.
        peak = float(values.max())
        white = next((top for top in (1.0, 255.0, 65535.0) if peak <= top), peak)
    values *= 255 / white
    grey = values.round(out=values).clip(0, 255, out=values).astype(np.uint8)
    if "transparency" in image.info:
        grey[stored == image.info["transparency"]] = 255
    return Pillow.fromarray(grey)
