"""The parts that a model is cut into for export: pieces, and tables that are looked up.

A *piece* is one block of `blocks.py` with its weights: all that lies between one token mixer and
the next. It takes flat [rows, width] batches and holds no state.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvrelay.models.channel_maps import Rewrite
from kvrelay.models.torch_block import GAIN, TorchBlock

_VALUES_AT_ONCE = 1 << 23
_EXPERT = "expert."  # begins the names of unquantized experts' tensors


@dataclass(frozen=True)
class LazyMatrix:
    """A matrix with a row for each token, too large to hold. `read` gives a slice, in float32."""

    rows: int
    columns: int
    read: Callable[[slice], Tensor]

    def map(self, change: Callable[[Tensor], Tensor]) -> "LazyMatrix":
        """`change` must treat each row alone, and keep its width."""
        return LazyMatrix(self.rows, self.columns, lambda rows: change(self.read(rows)))

    def slices(self) -> Iterator[Tensor]:
        step = max(1, _VALUES_AT_ONCE // self.columns)
        for start in range(0, self.rows, step):
            yield self.read(slice(start, min(start + step, self.rows)))


class Affine(NamedTuple):
    """The weights of a linear layer, or of a norm."""

    weight: Tensor
    bias: Tensor | None = None

    def times(self, gain: float) -> "Affine":
        if gain == 1:
            return self
        return Affine(self.weight * gain, None if self.bias is None else self.bias * gain)


def stacked(*linears: Affine) -> Affine:
    """Fuse linear layers that share an input into one, with their outputs side by side."""
    weight = torch.cat([linear.weight for linear in linears])
    if all(linear.bias is None for linear in linears):
        return Affine(weight)
    biases = [torch.zeros(len(w)) if b is None else b for w, b in linears]
    return Affine(weight, torch.cat(biases))


def widened(linear: Affine, outputs: int) -> Affine:
    """Pad a linear layer with outputs that are always zero."""
    missing, inputs = outputs - len(linear.weight), linear.weight.shape[1]
    return stacked(linear, Affine(torch.zeros(missing, inputs))) if missing else linear


class Expert(NamedTuple):
    gate: Affine
    up: Affine
    down: Affine


@dataclass(frozen=True)
class LazyExperts:
    """A layer's experts, too many to hold. `read` takes the number of one.

    If `is_mxfp4`, their weights are values of that format, which the matmul can keep as they are.
    """

    count: int
    read: Callable[[int], Expert]
    is_mxfp4: bool = False


@dataclass(frozen=True)
class Piece:
    """`kind` names one of BLOCKS. `max_rows` bounds one call of a lowered program.

    A gain has a factor for each channel, and stays float32 in every scheme. A linear layer that is
    in `scales` has been rounded already: each output's weights are int8 values times its scale.
    `rewrites` says what the recipe did to each linear layer, which an adapter must undergo too.
    A router's weights are among the gains, so that they are never rounded.
    """

    kind: str
    linears: dict[str, Affine]
    options: dict[str, Any] = field(default_factory=dict)
    max_rows: int = 128
    gains: dict[str, Tensor] = field(default_factory=dict)
    scales: dict[str, Tensor] = field(default_factory=dict)
    rewrites: dict[str, Rewrite] = field(default_factory=dict)
    experts: LazyExperts | None = None

    def module(self) -> TorchBlock:
        return TorchBlock(*self.block_arguments()).eval()

    def block_arguments(self) -> tuple[Any, ...]:
        return self.kind, self.options, self.linears, self.gains, self.experts and self.experts.read

    def gain_tensors(self) -> dict[str, Tensor]:
        return {f"{name}{GAIN}": gain for name, gain in self.gains.items()}

    def tensors(self) -> dict[str, Tensor]:
        """All but the experts'."""
        return self.gain_tensors() | _named(self.linears)

    def expert_tensors(self) -> Iterator[tuple[str, Tensor]]:
        if self.experts is None:
            return
        for number in range(self.experts.count):
            for name, tensor in _named(self.experts.read(number)._asdict()).items():
                yield f"{_EXPERT}{number}.{name}", tensor

    @classmethod
    def from_tensors(
        cls, kind: str, tensors: dict[str, Tensor], options: dict[str, Any]
    ) -> "Piece":
        weights = with_suffix(tensors, ".weight").items()
        linears = {name: Affine(each, tensors.get(f"{name}.bias")) for name, each in weights}
        stored = [
            Expert(*(linears.pop(f"{_EXPERT}{number}.{name}") for name in Expert._fields))
            for number in range(options["experts"]["count"] if "experts" in options else 0)
        ]
        experts = LazyExperts(len(stored), stored.__getitem__) if stored else None
        return cls(kind, linears, options, gains=with_suffix(tensors, GAIN), experts=experts)


def _named(linears: Mapping[str, Affine]) -> dict[str, Tensor]:
    return {
        f"{name}.{part}": tensor
        for name, linear in linears.items()
        for part, tensor in linear._asdict().items()
        if tensor is not None
    }


def with_suffix(tensors: Mapping[str, Tensor], end: str) -> dict[str, Tensor]:
    """The tensors whose names end so, by the rest of the name: "up.weight" gives "up"."""
    return {key.removesuffix(end): each for key, each in tensors.items() if key.endswith(end)}


class Exact(NamedTuple):
    """A small table that stays float32 in every scheme."""

    tensor: Tensor


# A model's pieces and tables by name, read lazily so that only one layer is in memory.
Parts = Iterator[tuple[str, Piece | Tensor | Exact | LazyMatrix]]
