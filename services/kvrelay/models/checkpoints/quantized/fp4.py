"""Four-bit floats (E2M1) with a scale for each few inputs: MXFP4 and NVFP4."""

import numpy as np
import torch
from torch import Tensor

from kvrelay.models.checkpoints.checkpoint import FolderCheckpoint
from kvrelay.models.checkpoints.quantized.tensor import FLOATS, QuantizedTensor

_MAGNITUDES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
_VALUES = np.concatenate([_MAGNITUDES, -_MAGNITUDES])
# The four values in each two bytes, lowest bits first.
_QUADS = _VALUES[np.arange(1 << 16)[:, None] >> np.arange(0, 16, 4) & 15]
_MX_GROUP, _NV_GROUP = 32, 16


def _dequantize(codes: Tensor, scales: Tensor) -> Tensor:
    """Gives [..., inputs] for `scales` of [..., groups], and two codes in each byte."""
    values = torch.from_numpy(_QUADS.take(codes.numpy().view(np.uint16), axis=0))
    per_group = 2 * codes.shape[-1] // scales.shape[-1]
    return values.view(*scales.shape, per_group).mul_(scales[..., None]).flatten(-2)


class Mxfp4Experts(QuantizedTensor):
    """gpt-oss's `NAME_blocks` of [experts, outputs, groups, 16] and `NAME_scales`.

    The unquantized model has [experts, inputs, outputs], so `read` gives a transposed view.
    """

    is_mxfp4 = True

    def __init__(self, stored: FolderCheckpoint, name: str) -> None:
        super().__init__(stored, name)
        shape = self._claim(f"{name}_blocks", (torch.uint8,))
        if len(shape) != 4 or shape[3] != _MX_GROUP // 2 or 0 in shape:
            raise self._misshapen(f"{name}_blocks", "(experts, outputs, groups, 16)")
        self._claim(f"{name}_scales", (torch.uint8, torch.float8_e8m0fnu), shape[:3])
        self.shape = shape[0], shape[2] * _MX_GROUP, shape[1]

    def read(self, rows: slice) -> Tensor:
        blocks, scales = self.parts
        codes = self._stored.read(blocks, rows).flatten(2)
        return _dequantize(codes, self._scales(scales, rows)).mT


class PackedFp4(QuantizedTensor):
    """compressed-tensors' `weight_packed` of [outputs, inputs / 2] bytes.

    MXFP4's scales are powers of two. NVFP4's are FP8, and are divided by one for the tensor.
    """

    def __init__(self, stored: FolderCheckpoint, name: str, group: int | None) -> None:
        super().__init__(stored, name)
        outputs, width = self._claim_matrix(f"{name}_packed", (torch.uint8,))
        self.shape, self.is_mxfp4 = (outputs, 2 * width), group == _MX_GROUP
        group = _MX_GROUP if self.is_mxfp4 else _NV_GROUP
        if 2 * width % group:
            raise self._misshapen(f"{name}_packed", f"whole groups of {group // 2} bytes")
        dtype = torch.uint8 if self.is_mxfp4 else torch.float8_e4m3fn
        self._claim(f"{name}_scale", (dtype,), (outputs, 2 * width // group))
        if not self.is_mxfp4:
            self._claim(f"{name}_global_scale", FLOATS, (1,), ())

    def read(self, rows: slice) -> Tensor:
        scales = self._scales(f"{self.name}_scale", rows)
        if not self.is_mxfp4:
            scales /= self._scales(f"{self.name}_global_scale")
        return _dequantize(self._stored.read(f"{self.name}_packed", rows), scales)
