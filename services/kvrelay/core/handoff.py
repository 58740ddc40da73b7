"""What passes from prefill to decode beside the KV bytes."""

from dataclasses import dataclass
from enum import StrEnum


class Region(StrEnum):
    """What a sequence holds: KV, its images' under cross-attention, and any recurrent state."""

    SELF = "self"
    CROSS = "cross"
    STATE = "state"

    @property
    def contents(self) -> str:
        return "recurrent state" if self is Region.STATE else f"{self}-attention KV"


@dataclass(frozen=True)
class PrefillResult:
    """`hidden` is the last position's float32 row; `cross_mask` has one byte an image tile."""

    start_pos: int
    hidden: bytes
    cross_mask: bytes = b""
