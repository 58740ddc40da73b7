"""int8 weights with one scale for each output channel, times rows quantized as they come."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kvrelay.models.modules.base import Linear, PieceModule
from kvrelay.models.pieces import Piece


@dataclass(frozen=True)
class Int8Scheme:
    name: str = "int8-per-channel-dynamic"
    table_dtype: torch.dtype = torch.float16
    tolerance: float = 0.1

    def tensors(self, piece: Piece) -> dict[str, Tensor]:
        """Each linear's `.weight` as int8, and its `.scale` and any `.bias` as float32."""
        tensors = piece.tensors()
        for name, linear in piece.linears.items():
            low, high = linear.weight.aminmax(dim=1)
            # XNNPACK refuses a scale of zero, which a row of zeros would give.
            scale = (torch.maximum(-low, high) / 127).clamp(min=1e-20)
            tensors[f"{name}.weight"] = (linear.weight / scale[:, None]).round_().to(torch.int8)
            tensors[f"{name}.scale"] = scale
        return tensors

    def quantize(self, module: PieceModule) -> dict[str, Tensor]:
        # torchao takes seconds to import, which an export with its programs cached is spared.
        from torchao.quantization import Int8DynamicActivationIntxWeightConfig, PerAxis, quantize_

        config = Int8DynamicActivationIntxWeightConfig(torch.int8, weight_granularity=PerAxis(0))
        quantize_(module, config)
        tensors: dict[str, Tensor] = {}
        for name, linear in module.named_children():
            if isinstance(linear, Linear):
                weight: Any = linear.weight
                tensors |= {f"{name}.weight": weight.qdata, f"{name}.scale": weight.scale}
                if linear.bias is not None:
                    tensors[f"{name}.bias"] = linear.bias
        return tensors
