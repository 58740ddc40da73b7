"""The token-wise pieces that lie between one attention and the next.

A piece takes flat [rows, width] batches and holds no state. Its only weights are those of its
linear layers, since `folding` moves all else into them. So one lowered program serves every
layer of its shape. The arithmetic keeps to what XNNPACK runs in a single delegate call.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

MIX_WIDTH = 32
ACTIVATIONS: Mapping[str, Any] = {
    "gelu": functional.gelu,
    "gelu_pytorch_tanh": partial(functional.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
}


class Affine(NamedTuple):
    """The weights of a linear layer, or of a norm."""

    weight: Tensor
    bias: Tensor | None = None

    def times(self, gain: float) -> "Affine":
        return Affine(self.weight * gain, None if self.bias is None else self.bias * gain)


@dataclass(frozen=True)
class Piece:
    """One of KINDS with its weights. `max_rows` bounds one call of a lowered program."""

    kind: str
    linears: dict[str, Affine]
    options: dict[str, Any] = field(default_factory=dict)
    max_rows: int = 128

    def module(self) -> "PieceModule":
        return KINDS[self.kind](self.linears, **self.options).eval()

    def tensors(self) -> dict[str, Tensor]:
        return {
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
        return cls(kind, linears, options)


# A model's pieces and tables by name, read lazily so that only one layer is in memory.
Parts = Iterator[tuple[str, Piece | Tensor]]


class Linear(nn.Linear):
    """Multiplies in the weight's type, and takes and returns float32 whatever that is."""

    def __init__(self, source: Affine) -> None:
        outputs, inputs = source.weight.shape
        super().__init__(inputs, outputs, bias=False, device="meta")
        self.weight = nn.Parameter(source.weight, requires_grad=False)
        if source.bias is not None:
            self.bias = nn.Parameter(source.bias, requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        if self.weight.dtype == torch.float32:
            return super().forward(x)
        return super().forward(x.to(self.weight.dtype)).float()


class Norm(nn.Module):
    """RMSNorm, or LayerNorm if `centre`, without weights."""

    average: Tensor

    def __init__(self, width: int, eps: float, centre: bool) -> None:
        super().__init__()
        self.eps, self.centre = eps, centre
        # A product with this row is a mean, which XNNPACK would otherwise leave to slow kernels.
        self.register_buffer("average", torch.full((1, width), 1 / width))

    def forward(self, x: Tensor) -> Tensor:
        if self.centre:
            x = x - functional.linear(x, self.average)
        return x * torch.rsqrt(functional.linear(x * x, self.average) + self.eps)


class PieceModule(nn.Module):
    input_widths: tuple[int, ...]


class Projection(PieceModule):
    """An optional norm, one linear layer and an optional activation."""

    def __init__(
        self,
        linears: dict[str, Affine],
        eps: float | None = None,
        centre: bool = False,
        activation: str | None = None,
    ) -> None:
        super().__init__()
        self.project = Linear(linears["project"])
        self.input_widths = (self.project.in_features,)
        self.norm = nn.Identity() if eps is None else Norm(self.input_widths[0], eps, centre)
        self.activation = activation

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        x = self.project(self.norm(x))
        return (ACTIVATIONS[self.activation](x) if self.activation else x,)


class Block(PieceModule):
    """The rest of a layer after attention. With a `next` linear, also the next layer's QKV."""

    def __init__(self, linears: dict[str, Affine], eps: float, centre: bool) -> None:
        super().__init__()
        self.out, self.up, self.down = (Linear(linears[name]) for name in ("out", "up", "down"))
        self.next = Linear(linears["next"]) if "next" in linears else None
        self.norm = Norm(self.out.out_features, eps, centre)
        self.input_widths = (self.out.out_features, self.out.in_features)

    def outputs(self, x: Tensor) -> tuple[Tensor, ...]:
        return (x,) if self.next is None else (x, self.next(self.norm(x)))


class PlainBlock(Block):
    """A vision transformer's layer: LayerNorm and a two-layer MLP."""

    def __init__(self, linears: dict[str, Affine], eps: float, activation: str) -> None:
        super().__init__(linears, eps, centre=True)
        self.activation = activation

    def forward(self, x: Tensor, attended: Tensor) -> tuple[Tensor, ...]:
        x = x + self.out(attended)
        return self.outputs(x + self.down(ACTIVATIONS[self.activation](self.up(self.norm(x)))))


class GatedBlock(Block):
    """A Llama layer: RMSNorm and SwiGLU. If `masked`, a third input scales each row's MLP."""

    mixer: Tensor

    def __init__(self, linears: dict[str, Affine], eps: float, masked: bool = False) -> None:
        super().__init__(linears, eps, centre=False)
        self.gate = Linear(linears["gate"])
        self.register_buffer("mixer", mixer_for(self.down.in_features))
        if masked:
            self.input_widths += (1,)

    def forward(
        self, x: Tensor, attended: Tensor, keep: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        x = x + self.out(attended)
        normed = self.norm(x)
        gate = self.gate(normed)
        inner = gate * torch.sigmoid(gate) * self.up(normed)
        mixed = functional.linear(inner.view(-1, len(self.mixer)), self.mixer)
        change = self.down(mixed.view(-1, self.down.in_features))
        return self.outputs(x + (change if keep is None else change * keep))


def mixer_for(width: int) -> Tensor:
    """A Hadamard matrix, its own inverse, that spreads an MLP's spikes before they are rounded."""
    size = math.gcd(width, MIX_WIDTH)
    signs = [
        [(-1.0) ** (row & column).bit_count() for column in range(size)] for row in range(size)
    ]
    return torch.tensor(signs) / math.sqrt(size)


KINDS: Mapping[str, Any] = {
    "projection": Projection,
    "plain_block": PlainBlock,
    "gated_block": GatedBlock,
}
