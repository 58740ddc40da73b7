"""Layers that scale and mix a row just before a linear layer rounds it to int8."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from kvrelay.models.modules.base import (
    GAIN,
    GATE_ACTIVATIONS,
    Block,
    Linear,
    Linears,
    Projection,
    mixer_for,
)

MIX_WIDTH = 64


class Mixer(nn.Module):
    """Mixes a row's channels block by block."""

    matrix: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width
        self.register_buffer("matrix", mixer_for(width, MIX_WIDTH))

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(x.view(-1, len(self.matrix)), self.matrix).view(-1, self.width)


class BalancedProjection(Projection):
    """A norm, a gain, mixing and one linear layer, whose outputs are kept within `cap`."""

    project_gain: Tensor

    def __init__(self, linears: Linears, eps: float, cap: float | None = None) -> None:
        super().__init__(linears, eps)
        self.mix = Mixer(self.project.in_features)
        self.cap = cap

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        x = self.project(self.mix(self.norm(x) * self.project_gain))
        return (torch.tanh(x * (1 / self.cap)) * self.cap if self.cap else x,)


class BalancedBlock(Block):
    """A decoder's layer with a gain and mixing before each linear layer that reads the stream.

    Its gains say whether it has post-norms, a factor on the stream, and mixing before `out` too.
    With `extra_gate`, a third input is the token's embedding for this layer.
    """

    mlp_gain: Tensor
    next_gain: Tensor
    extra_gain: Tensor

    def __init__(self, linears: Linears, eps: float, activation: str) -> None:
        super().__init__(linears, eps, centre=False)
        self.gate = Linear(linears["gate"])
        self.activation = GATE_ACTIVATIONS[activation]
        self.mix, self.mix_inner = Mixer(self.gate.in_features), Mixer(self.down.in_features)
        self.mix_out = Mixer(self.out.in_features)
        if "extra_gate" in linears:
            self.extra_gate = Linear(linears["extra_gate"])
            self.extra_out = Linear(linears["extra_out"])
            self.mix_extra = Mixer(self.extra_out.in_features)
            self.input_widths += (self.extra_out.in_features,)

    def forward(
        self, x: Tensor, attended: Tensor, extra: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        if (gain := getattr(self, f"out{GAIN}", None)) is not None:
            attended = self.mix_out(attended * gain)
        x = x + self._post_norm("after_out", self.out(attended))
        mixed = self.mix(self.norm(x) * self.mlp_gain)
        inner = self.activation(self.gate(mixed)) * self.up(mixed)
        x = x + self._post_norm("after_down", self.down(self.mix_inner(inner)))
        if extra is not None:
            gated = self.activation(self.extra_gate(self.mix(x * self.extra_gain))) * extra
            x = x + self._post_norm("after_extra", self.extra_out(self.mix_extra(gated)))
        if (gain := getattr(self, f"stream{GAIN}", None)) is not None:
            x = x * gain
        if self.next is None:
            return (x,)
        return x, self.next(self.mix(self.norm(x) * self.next_gain))

    def _post_norm(self, name: str, change: Tensor) -> Tensor:
        gain = getattr(self, f"{name}{GAIN}", None)
        return change if gain is None else self.norm(change) * gain
