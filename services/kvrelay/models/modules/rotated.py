"""Layers over a rotated stream, whose norms' weights are folded into the linear layers."""

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.models.modules.base import ACTIVATIONS, Block, Linear, Linears, mixer_for

MIX_WIDTH = 32


class PlainBlock(Block):
    """A vision transformer's layer: LayerNorm and a two-layer MLP."""

    def __init__(self, linears: Linears, eps: float, activation: str) -> None:
        super().__init__(linears, eps, centre=True)
        self.activation = activation

    def forward(self, x: Tensor, attended: Tensor) -> tuple[Tensor, ...]:
        x = x + self.out(attended)
        return self.outputs(x + self.down(ACTIVATIONS[self.activation](self.up(self.norm(x)))))


class GatedBlock(Block):
    """A Llama layer: RMSNorm and SwiGLU. If `masked`, a third input scales each row's MLP."""

    mixer: Tensor

    def __init__(self, linears: Linears, eps: float, masked: bool = False) -> None:
        super().__init__(linears, eps, centre=False)
        self.gate = Linear(linears["gate"])
        self.register_buffer("mixer", mixer_for(self.down.in_features, MIX_WIDTH))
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
