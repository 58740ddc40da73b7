"""The token-wise pieces that lie between one attention and the next.

A piece takes flat [rows, width] batches and holds no state. Its only weights are its linear
layers and its gains, which a lowered program looks up, so one program serves every layer of its
shape.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from kvrelay.models.matrix import Matrix
from kvrelay.models.modules.balanced import BalancedBlock, BalancedProjection
from kvrelay.models.modules.base import GAIN, PieceModule, Projection
from kvrelay.models.modules.rotated import GatedBlock, PlainBlock

KINDS: Mapping[str, Any] = {
    "projection": Projection,
    "plain_block": PlainBlock,
    "gated_block": GatedBlock,
    "balanced_projection": BalancedProjection,
    "balanced_block": BalancedBlock,
}


class Affine(NamedTuple):
    """The weights of a linear layer, or of a norm."""

    weight: Tensor
    bias: Tensor | None = None

    def times(self, gain: float) -> "Affine":
        return Affine(self.weight * gain, None if self.bias is None else self.bias * gain)


@dataclass(frozen=True)
class Piece:
    """One of KINDS with its weights. `max_rows` bounds one call of a lowered program.

    A gain has a factor for each channel, and stays float32 in every scheme.
    """

    kind: str
    linears: dict[str, Affine]
    options: dict[str, Any] = field(default_factory=dict)
    max_rows: int = 128
    gains: dict[str, Tensor] = field(default_factory=dict)

    def module(self) -> PieceModule:
        module = KINDS[self.kind](self.linears, **self.options)
        for name, gain in self.gain_tensors().items():
            module.register_buffer(name, gain)
        return module.eval()

    def gain_tensors(self) -> dict[str, Tensor]:
        return {f"{name}{GAIN}": gain for name, gain in self.gains.items()}

    def tensors(self) -> dict[str, Tensor]:
        return self.gain_tensors() | {
            f"{name}.{part}": tensor
            for name, linear in self.linears.items()
            for part, tensor in linear._asdict().items()
            if tensor is not None
        }

    @classmethod
    def from_tensors(
        cls, kind: str, tensors: dict[str, Tensor], options: dict[str, Any]
    ) -> "Piece":
        names = [key.removesuffix(".weight") for key in tensors if key.endswith(".weight")]
        linears = {n: Affine(tensors[f"{n}.weight"], tensors.get(f"{n}.bias")) for n in names}
        gains = {key.removesuffix(GAIN): t for key, t in tensors.items() if key.endswith(GAIN)}
        return cls(kind, linears, options, gains=gains)


class Exact(NamedTuple):
    """A small table that stays float32 in every scheme."""

    tensor: Tensor


# A model's pieces and tables by name, read lazily so that only one layer is in memory.
Parts = Iterator[tuple[str, Piece | Tensor | Exact | Matrix]]
