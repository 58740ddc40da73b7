"""What passes from prefill to decode beside the KV bytes."""

from dataclasses import dataclass
from enum import StrEnum


class Region(StrEnum):
    """A sequence's two caches. Only a cross-attention model with images has the second."""

    SELF = "self"
    CROSS = "cross"


@dataclass(frozen=True)
class PrefillResult:
    """`hidden` is the last position's float32 row; `cross_mask` has one byte an image tile."""

    start_pos: int
    hidden: bytes
    cross_mask: bytes = b""
