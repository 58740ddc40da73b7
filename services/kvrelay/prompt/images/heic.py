"""Reads HEIC in a child process, because one changed byte can make pi-heif crash its process.

Run as a script, this file is that child: it takes the image on standard input, and writes a line
with its width, height and mode, followed by the pixels if asked.
"""

import io
import subprocess
import sys
from typing import Any

from PIL import Image, ImageFile

_TIMEOUT_SECONDS = 120


class HeicImageFile(ImageFile.ImageFile):
    """The primary image, already upright."""

    format = "HEIC"

    def _open(self) -> None:
        assert self.fp is not None
        self._data = self.fp.read()
        self._pixels: Image.Image | None = None
        self._size, self._mode = _shape(_ask_child("header", self._data))

    def load(self) -> Any:
        if self._pixels is None:
            output = _ask_child("pixels", self._data)
            self._size, self._mode = _shape(output)
            pixels = memoryview(output)[output.index(b"\n") + 1 :]
            self._pixels = Image.frombytes(self._mode, self._size, pixels)
            self.im = self._pixels.im
        return Image.Image.load(self)


def _ask_child(question: str, data: bytes) -> bytes:
    command = [sys.executable, "-P", __file__, question]
    try:
        child = subprocess.run(command, input=data, capture_output=True, timeout=_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        raise ValueError(f"decoding took more than {_TIMEOUT_SECONDS} s") from None
    if child.returncode:
        raise ValueError(child.stderr.decode(errors="replace") or "the decoder crashed")
    return child.stdout


def _shape(output: bytes) -> tuple[tuple[int, int], str]:
    width, height, mode = output[: output.index(b"\n")].split()
    return (int(width), int(height)), mode.decode()


def _answer(question: str) -> None:
    from pi_heif import HeifImageFile

    image = HeifImageFile(io.BytesIO(sys.stdin.buffer.read()))
    pixels = image.tobytes() if question == "pixels" else b""
    sys.stdout.buffer.write(f"{image.width} {image.height} {image.mode}\n".encode())
    sys.stdout.buffer.write(pixels)


if __name__ == "__main__":
    try:
        _answer(sys.argv[1])
    except Exception as error:
        sys.exit(str(error))
