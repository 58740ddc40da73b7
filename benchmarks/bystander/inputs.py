"""Costly inputs that are within every stated size limit."""

import io
from typing import Any

from PIL import Image

SIDE = 7999
SLOW_REGEX = "a?" * 20_000 + "a" * 20_000


def jpeg_of_many_scans(side: int = SIDE, repeats: int = 5000) -> bytes:
    """A progressive JPEG whose last scan is repeated. Each is a pass over the whole picture."""
    data = _flat(side, "JPEG", progressive=True)
    last_scan = data[data.rindex(b"\xff\xda") : -2]
    return data[:-2] + last_scan * repeats + data[-2:]


def flat_webp(side: int = SIDE) -> bytes:
    return _flat(side, "WEBP", lossless=True, method=0)


def wide_schema(properties: int = 2400) -> dict[str, Any]:
    fields = {f"p{number}": {"type": "boolean"} for number in range(properties)}
    return {"type": "object", "properties": fields, "additionalProperties": False}


def _flat(side: int, format: str, **options: object) -> bytes:
    file = io.BytesIO()
    Image.new("RGB", (side, side), "grey").save(file, format, **options)
    return file.getvalue()
