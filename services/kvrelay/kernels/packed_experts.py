"""The layout of a layer's experts: panels as in `packed.py`, one expert after another.

An expert begins with 64 outputs of its gate and the same 64 of its `up` in turn, which is the order
in which the kernel reads them. Its `down` follows.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from kvrelay.kernels.packed import K_BLOCK, K_BLOCK_BYTES, NR, PackedMatrix, padded

EXPERT_PANELS = "experts.panels"
_PAIR = K_BLOCK // NR


@dataclass(frozen=True)
class PackedExperts:
    panels: Tensor  # uint8
    bits: Tensor  # uint8 [experts, panels of one]: 4 or 8
    scale: Tensor  # float32 [experts, panels of one * NR]
    bias: Tensor  # the same
    mxfp4: Tensor  # bool []: whether the panels of four bits hold MXFP4's codes

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> "PackedExperts | None":
        if EXPERT_PANELS not in tensors:
            return None
        return cls(*(tensors[f"experts.{name}"] for name in cls.__annotations__))

    def starts(self, hidden: int, size: int) -> NDArray[np.int64]:
        """Where in `panels` each one begins, and where the last ends."""
        counts = 2 * padded(size) // NR, padded(hidden) // NR
        k_blocks = np.repeat([padded(hidden) // K_BLOCK, padded(size) // K_BLOCK], counts)
        sizes = np.where(self.bits.numpy() == 8, K_BLOCK_BYTES[8], K_BLOCK_BYTES[4]) * k_blocks
        return np.concatenate([[0], sizes.cumsum()]).astype(np.int64)


def expert_tensors(
    experts: Iterable[Sequence[PackedMatrix]], is_mxfp4: bool
) -> Iterator[tuple[str, Tensor]]:
    """What is stored of experts, given as gate, up and down. EXPERT_PANELS comes in many parts."""
    bits, scales, biases = (list[Tensor]() for _ in range(3))
    for gate, up, down in experts:
        pairs = chain(*zip(_pairs(gate), _pairs(up), strict=True), _pairs(down))
        data, *others = map(torch.cat, zip(*pairs, strict=True))
        yield EXPERT_PANELS, data
        for kept, each in zip((bits, scales, biases), others, strict=True):
            kept.append(each)
    for name, kept in ("bits", bits), ("scale", scales), ("bias", biases):
        yield f"experts.{name}", torch.stack(kept)
    yield "experts.mxfp4", torch.tensor(is_mxfp4)


def _pairs(matrix: PackedMatrix) -> Iterator[tuple[Tensor, ...]]:
    """The bytes, bits, scales and biases of each two panels."""
    bias = torch.zeros(matrix.outputs) if matrix.bias is None else matrix.bias
    vectors = (functional.pad(each, (0, -len(each) % K_BLOCK)) for each in (matrix.scale, bias))
    data = matrix.data.split(np.diff(matrix.starts[::_PAIR]).tolist())
    return zip(data, matrix.bits.split(_PAIR), *(it.split(K_BLOCK) for it in vectors), strict=True)
