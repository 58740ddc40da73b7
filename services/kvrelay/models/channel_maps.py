"""What a recipe does to the channels on either side of a linear layer, as data."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor


@dataclass(frozen=True)
class ChannelMap:
    """A linear map of channels, in three steps.

    It multiplies them by `scale`. Those from `first` on go through a Hadamard transform of the size
    `hadamard`, unless that is 0. If `rotated`, all then go through the rotation of `rotation.py`.
    """

    scale: Tensor | float = 1.0
    hadamard: int = 0
    first: int = 0
    rotated: bool = False


class Rewrite(NamedTuple):
    """A recipe maps each row of a weight matrix by `inputs`, and each column by `outputs`."""

    inputs: ChannelMap = ChannelMap()
    outputs: ChannelMap = ChannelMap()

    def to_json(self) -> list[dict[str, Any]]:
        return [vars(each) | {"scale": _float64(each.scale).tolist()} for each in self]

    @classmethod
    def from_json(cls, maps: list[dict[str, Any]]) -> "Rewrite":
        return cls(*(replace(ChannelMap(**it), scale=_float64(it["scale"])) for it in maps))


def _float64(scale: Any) -> Tensor:
    return torch.as_tensor(scale, dtype=torch.float64)
