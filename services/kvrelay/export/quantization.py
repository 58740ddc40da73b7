"""Quantization schemes: how a piece's weights are rounded and stored.

A scheme's `name` says all that decides the stored numbers: fingerprints and cached programs go by
it. `table_dtype` is the type of tables such as the embeddings. `tolerance` is the relative error
that a stored piece may have against its float32 source. `tensors` gives what is stored of a piece.
"""

from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from kvrelay.hub.options import DType
from kvrelay.kernels.packed import PackedMatrix
from kvrelay.models.pieces import Affine, Piece
from kvrelay.models.torch_block import Linear, TorchBlock

_TOLERANCES = {DType.FLOAT32: 1e-3, DType.FLOAT16: 0.02, DType.BFLOAT16: 0.05}


@dataclass(frozen=True)
class FloatScheme:
    """Weights that are not quantized."""

    dtype: DType

    @property
    def name(self) -> str:
        return str(self.dtype)

    @property
    def table_dtype(self) -> torch.dtype:
        """Tables are only looked up, so of the two small types they take the more precise."""
        return torch.float32 if self.dtype == DType.FLOAT32 else torch.float16

    @property
    def tolerance(self) -> float:
        return _TOLERANCES[self.dtype]

    def tensors(self, piece: Piece) -> dict[str, Tensor]:
        dtype = getattr(torch, self.dtype)
        weights = chain(piece.tensors().items(), piece.expert_tensors())
        tensors = {name: tensor.to(dtype) for name, tensor in weights}
        return {name: each.contiguous() for name, each in (tensors | piece.gain_tensors()).items()}


def to_int8(weight: Tensor, scale: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Round [outputs, inputs] to the nearest int8, symmetrically. Also returns each row's scale."""
    if scale is None:  # XNNPACK refuses a scale of zero, which a row of zeros would give
        scale = (torch.maximum(-weight.amin(1), weight.amax(1)) / 127).clamp(min=1e-20)
    return (weight / scale[:, None]).round_().to(torch.int8), scale


def packed_int8(linear: Affine) -> PackedMatrix:
    values, scale = to_int8(linear.weight)
    return PackedMatrix.of_int8(values.numpy(), scale, linear.bias)


@dataclass(frozen=True)
class Int8Scheme:
    """int8 weights with a scale for each output, times activations that are quantized by row."""

    name: str = "int8-per-channel-dynamic"
    table_dtype: torch.dtype = torch.float16
    tolerance: float = 0.1

    def tensors(self, piece: Piece) -> dict[str, Tensor]:
        """Each linear's `.weight` as int8, and its `.scale` and any `.bias` as float32."""
        tensors = piece.tensors()
        for name, linear in piece.linears.items():
            rounded = to_int8(linear.weight, piece.scales.get(name))
            tensors[f"{name}.weight"], tensors[f"{name}.scale"] = rounded
        return tensors

    def quantize(self, module: TorchBlock) -> dict[str, Tensor]:
        """Make the module ready to lower. Returns its new tensors, named as `tensors` does."""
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


Scheme = FloatScheme | Int8Scheme
