"""What the kinds of piece are made of."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

Weights = tuple[Tensor, Tensor | None]  # a matrix and any bias
Linears = Mapping[str, Weights]

GAIN = "_gain"  # ends the name of a gain's buffer
ACTIVATIONS: Mapping[str, Any] = {
    "gelu": functional.gelu,
    "gelu_pytorch_tanh": partial(functional.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
}
GATE_ACTIVATIONS: Mapping[str, Any] = {"silu": lambda x: x * torch.sigmoid(x), **ACTIVATIONS}


class Linear(nn.Linear):
    """Multiplies in the weight's type, and takes and returns float32 whatever that is."""

    def __init__(self, source: Weights) -> None:
        weight, bias = source
        outputs, inputs = weight.shape
        super().__init__(inputs, outputs, bias=False, device="meta")
        self.weight = nn.Parameter(weight, requires_grad=False)
        if bias is not None:
            self.bias = nn.Parameter(bias, requires_grad=False)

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
        linears: Linears,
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

    def __init__(self, linears: Linears, eps: float, centre: bool) -> None:
        super().__init__()
        self.out, self.up, self.down = (Linear(linears[name]) for name in ("out", "up", "down"))
        self.next = Linear(linears["next"]) if "next" in linears else None
        self.norm = Norm(self.out.out_features, eps, centre)
        self.input_widths = (self.out.out_features, self.out.in_features)

    def outputs(self, x: Tensor) -> tuple[Tensor, ...]:
        return (x,) if self.next is None else (x, self.next(self.norm(x)))


def mixer_for(width: int, most: int) -> Tensor:
    """A Hadamard matrix, its own inverse, that spreads a row's spikes before they are rounded."""
    size, signs = math.gcd(width, most), torch.ones(1, 1)
    while len(signs) < size:
        signs = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), signs)
    return signs / math.sqrt(size)
