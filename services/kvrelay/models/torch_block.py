"""Interprets the operators of `blocks.py` with torch, in ways that XNNPACK takes as one graph."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from kvrelay.core.layers import ROUTER_GAINS, SIGMOID_EPS, Experts
from kvrelay.kernels.low_rank import RowAdapters, Terms
from kvrelay.models.blocks import BLOCKS, input_widths

GAIN = "_gain"  # ends the name under which a gain is stored
ACTIVATIONS: Mapping[str, Callable[[Tensor], Tensor]] = {
    "silu": lambda x: x * torch.sigmoid(x),
    "gelu": functional.gelu,
    "gelu_pytorch_tanh": partial(functional.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
}

ExpertLinears = Sequence[tuple[Tensor, Tensor | None]]  # gate, up and down, with any biases


def hadamard_matrix(width: int, most: int) -> Tensor:
    """Sylvester's Hadamard matrix of size gcd(width, most), scaled to be its own inverse."""
    size, signs = math.gcd(width, most), torch.ones(1, 1)
    while len(signs) < size:
        signs = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), signs)
    return signs / math.sqrt(size)


class Linear(nn.Linear):
    """Multiplies in the weight's type, and takes and returns float32 whatever that is."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        outputs, inputs = weight.shape
        super().__init__(inputs, outputs, bias=False, device="meta")
        self.weight = nn.Parameter(weight, requires_grad=False)
        if bias is not None:
            self.bias = nn.Parameter(bias, requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        if self.weight.dtype == torch.float32:
            return super().forward(x)
        return super().forward(x.to(self.weight.dtype)).float()


class TorchBlock(nn.Module):
    """One of BLOCKS with its weights, which keep their names in the state dict.

    `expert` gives the gate, up and down of the expert with a number, whenever rows choose it.
    """

    def __init__(
        self,
        kind: str,
        options: Mapping[str, Any],
        linears: Mapping[str, tuple[Tensor, Tensor | None]],
        gains: Mapping[str, Tensor],
        expert: Callable[[int], ExpertLinears] | None = None,
    ) -> None:
        super().__init__()
        self._block, self._options, self._expert = BLOCKS[kind], options, expert
        self.input_widths = input_widths({n: w.shape for n, (w, _) in linears.items()}, options)
        for name, (weight, bias) in linears.items():
            self.add_module(name, Linear(weight, bias))
        for name, gain in gains.items():
            self.register_buffer(f"{name}{GAIN}", gain)
        # A pass with no rows registers the constants, which must exist before torch.export traces.
        self(*(torch.empty(0, width) for width in self.input_widths))

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return self._block(self, *inputs, **self._options)

    def has_linear(self, name: str) -> bool:
        return name in self._modules

    def has_gain(self, name: str) -> bool:
        return f"{name}{GAIN}" in self._buffers

    def matmul(self, x: Tensor, name: str) -> Tensor:
        return getattr(self, name)(x)

    def norm(self, x: Tensor, eps: float, layer_norm: bool = False) -> Tensor:
        # A matmul with this row is a mean, which XNNPACK would otherwise leave to slow kernels.
        width = x.shape[1]
        mean = self._constant(f"mean_{width}", lambda: torch.full((1, width), 1 / width))
        if layer_norm:
            x = x - functional.linear(x, mean)
        return x * torch.rsqrt(functional.linear(x * x, mean) + eps)

    def gain(self, x: Tensor, name: str) -> Tensor:
        return x * getattr(self, f"{name}{GAIN}")

    def shift(self, x: Tensor, name: str) -> Tensor:
        return x + getattr(self, f"{name}{GAIN}")

    def hadamard(self, x: Tensor, size: int) -> Tensor:
        if not size:
            return x
        width, size = x.shape[1], math.gcd(x.shape[1], size)
        matrix = self._constant(f"hadamard_{size}", lambda: hadamard_matrix(width, size))
        return functional.linear(x.view(-1, size), matrix).view(-1, width)

    def activation(self, x: Tensor, name: str) -> Tensor:
        return ACTIVATIONS[name](x)

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        return torch.tanh(x * (1 / cap)) * cap

    def multiply(self, x: Tensor, other: Tensor) -> Tensor:
        return x * other

    def add(self, x: Tensor, other: Tensor) -> Tensor:
        return other + x

    def sigmoid_gate(self, x: Tensor, by: Tensor, name: str) -> Tensor:
        return x * torch.sigmoid(by @ getattr(self, f"{name}{GAIN}"))[:, None]

    def experts(
        self, x: Tensor, by: Tensor, experts: Experts, activation: str, hadamard: int
    ) -> Tensor:
        assert self._expert is not None
        numbers, weights = self.route(by, experts)
        total = torch.zeros_like(x)
        for number in numbers.unique().tolist():
            rows, ranks = (numbers == number).nonzero(as_tuple=True)
            gate, up, down = (Linear(*each) for each in self._expert(number))
            inner = self.expert_inner(gate(x[rows]), up(x[rows]), experts, activation, hadamard)
            total[rows] += down(inner) * weights[rows, ranks, None]
        return total

    def route(self, by: Tensor, experts: Experts) -> tuple[Tensor, Tensor]:
        """The numbers of each row's experts and their weights, both [rows, chosen]."""
        router, bias, choice, gains = (getattr(self, f"{name}{GAIN}") for name in ROUTER_GAINS)
        logits = functional.linear(by, router, bias)
        is_softmax = experts.scoring == "softmax"
        scores = logits.softmax(1) if is_softmax else logits.sigmoid()
        # A softmax keeps the order of its logits, but can round two of them to one score.
        ranked = ((logits if is_softmax else scores) + choice).argsort(stable=True, descending=True)
        weights = scores.gather(1, numbers := ranked[:, : experts.chosen])
        if experts.renormalized:
            weights = weights / (weights.sum(1, keepdim=True) + (0 if is_softmax else SIGMOID_EPS))
        return numbers, weights * gains[numbers]

    def expert_inner(
        self, gate: Tensor, up: Tensor, experts: Experts, activation: str, hadamard: int
    ) -> Tensor:
        """The input of an expert's `down`, from the results of its other two linear layers."""
        if (limit := experts.limit) is not None:
            gate, up = gate.clamp(max=limit), up.clamp(-limit, limit) + 1
        return self.hadamard(self.activation(gate, activation) * up, hadamard)

    def _constant(self, name: str, make: Callable[[], Tensor]) -> Tensor:
        if name not in self._buffers:
            self.register_buffer(name, make())
        return getattr(self, name)


class AdaptedBlock(TorchBlock):
    """A block with LoRA adapters beside its weights. Each row says which of them it has."""

    def __init__(self, terms: Terms, *block: Any) -> None:
        self._terms = terms
        super().__init__(*block)

    def forward(self, *inputs: Tensor, adapters: RowAdapters | None = None) -> tuple[Tensor, ...]:
        numbers = () if adapters is None else np.unique(adapters[adapters > 0])
        self._rows = [(self._terms[n - 1], torch.from_numpy(adapters == n)) for n in numbers]
        return super().forward(*inputs)

    def matmul(self, x: Tensor, name: str) -> Tensor:
        result = super().matmul(x, name)
        for terms, rows in self._rows:
            if term := terms.get(name):
                result[rows] += x[rows] @ term.down.T @ term.up.T
        return result
