"""Packs weights that are MXFP4 already, so that they keep their own values in four bits.

An output has one float scale, and a group multiplies its codes by 1, 2, 4 or 8. So a group is exact
unless its scale is under an eighth of its output's largest, and is then rounded as int8 would be.
"""

from typing import Any

import numpy as np
import torch

from kvrelay.export.gptq import compiled
from kvrelay.kernels.packed import GROUP, MXFP4_MAGNITUDES, NR, PackedMatrix
from kvrelay.models.pieces import Affine

_MOST_GROUP_SCALE = 8
_LARGEST = MXFP4_MAGNITUDES[-1]
_HALFWAYS = tuple(np.convolve(MXFP4_MAGNITUDES, [0.5, 0.5], "valid").astype(np.float32))


def pack_mxfp4(linear: Affine) -> PackedMatrix:
    weight = linear.weight.contiguous().numpy()
    (outputs, inputs), scale = weight.shape, torch.empty(len(weight))
    codes = np.empty((outputs, inputs), np.uint8)
    groups = np.empty((outputs, inputs // GROUP), np.uint8)
    _encode(weight.reshape(*groups.shape, GROUP), codes, groups, scale.numpy())
    bits = np.full(-(-outputs // NR), 4, np.uint8)
    return PackedMatrix.pack(codes, groups, bits, scale, linear.bias)


@compiled
def _encode(weight: Any, codes: Any, groups: Any, scales: Any) -> None:
    """`weight` is [outputs, groups, GROUP]. Scales are the least powers of two that will do."""
    largest, factors = np.empty_like(weight[0, :, 0]), np.empty_like(weight[0]).reshape(-1)
    for output, row in enumerate(weight):
        for group, values in enumerate(row):
            most = np.float32(0)
            for value in values:
                most = max(most, abs(value))
            largest[group] = most
        needed = max(largest.max() / (_LARGEST * _MOST_GROUP_SCALE), 2.0**-100)
        scale = scales[output] = 2.0 ** np.ceil(np.log2(needed))
        for group, most in enumerate(largest):
            own = 1
            while own < _MOST_GROUP_SCALE and most > _LARGEST * own * scale:
                own *= 2
            groups[output, group] = own
            factors[group * GROUP : (group + 1) * GROUP] = 1 / (own * scale)
        flat, target = weight[output].reshape(-1), codes[output]
        for index in range(len(flat)):
            size, code = abs(flat[index]) * factors[index], np.int32(8 * (flat[index] < 0))
            for halfway in _HALFWAYS:
                code += np.int32(size > halfway)
            target[index] = code
