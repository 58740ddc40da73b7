"""What the readers of all formats share: checks of stored tensors, unpacking and scaling."""

from abc import ABC, abstractmethod

import numpy as np
import torch
from torch import Tensor

from kvrelay.core.errors import ModelError
from kvrelay.models.checkpoints.checkpoint import ALL_ROWS, FolderCheckpoint

Shape = tuple[int, ...]
FLOATS = torch.float32, torch.float16, torch.bfloat16, torch.float64
FP8 = torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz
SCALES = *FLOATS, torch.float8_e4m3fn, torch.float8_e8m0fnu, torch.uint8


class QuantizedTensor(ABC):
    """A tensor of the unquantized model, and the stored `parts` that it is computed from.

    A subclass checks each part's type and shape when it is made, before any weights are read.
    """

    shape: Shape
    is_mxfp4 = False

    def __init__(self, stored: FolderCheckpoint, name: str) -> None:
        self.name, self._stored = name, stored
        self.parts: list[str] = []

    @abstractmethod
    def read(self, rows: slice) -> Tensor:
        """A slice of the first dimension, as float32."""

    def _claim(self, part: str, dtypes: tuple[torch.dtype, ...], *shapes: Shape) -> Shape:
        """Returns the part's shape, which must be one of `shapes` if any are given."""
        if part not in self._stored.names():
            raise ModelError(f"{self.name} is quantized, but the checkpoint has no {part}")
        if (dtype := self._stored.dtype(part)) not in dtypes:
            raise ModelError(f"{part} is {dtype}, but its format stores {dtypes[0]} there")
        shape = self._stored.shape(part)
        if shapes and shape not in shapes:
            raise self._misshapen(part, " or ".join(map(str, dict.fromkeys(shapes))))
        self.parts.append(part)
        return shape

    def _claim_matrix(self, part: str, dtypes: tuple[torch.dtype, ...], most: int = 2) -> Shape:
        """With `most` dimensions of 3, it may also be a stack of experts' matrices."""
        shape = self._claim(part, dtypes)
        if not 2 <= len(shape) <= most or 0 in shape:
            raise self._misshapen(part, "a matrix")
        return shape

    def _misshapen(self, part: str, expected: str) -> ModelError:
        return ModelError(
            f"{part} has shape {self._stored.shape(part)}, but the quantization config and the "
            f"layer's other tensors call for {expected}"
        )

    def _scales(self, part: str, rows: slice = ALL_ROWS) -> Tensor:
        scales = self._stored.read(part, rows)
        if scales.dtype == torch.uint8:  # E8M0: the byte n is 2 ** (n - 127), and 255 is NaN
            scales = scales.view(torch.float8_e8m0fnu)
        if not (scales := scales.float()).isfinite().all():
            raise ModelError(f"{part} has a scale that is NaN or infinite, so it is damaged")
        return scales

    def _groups(self, part: str, count: int) -> Tensor:
        """A `g_idx`: which of `count` groups each input is in."""
        groups = self._stored.read(part).long()
        if groups.min() < 0 or groups.max() >= count:
            raise ModelError(f"{part} names a group outside the layer's {count}, so it is damaged")
        return groups


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def unpack(words: Tensor, bits: int) -> Tensor:
    """The codes that lie end to end in each row, lowest bits first: [rows, codes] of uint8.

    Every `bits` bytes hold eight codes. A row can end with codes that are only padding.
    """
    data = words.contiguous().numpy().view(np.uint8)
    data = np.pad(data, ((0, 0), (0, -data.shape[1] % bits))).reshape(len(data), -1, bits)
    codes = np.empty((*data.shape[:2], 8), np.uint8)
    for place in range(8):
        byte, shift = divmod(place * bits, 8)
        codes[..., place] = data[..., byte] >> shift
        if shift + bits > 8:
            codes[..., place] |= data[..., byte + 1] << 8 - shift
    codes &= (1 << bits) - 1
    return torch.from_numpy(codes).flatten(1)


def spread(grid: Tensor, block: tuple[int, int], rows: range, columns: int) -> Tensor:
    """From one value for each block of a matrix, what broadcasts over some of its rows.

    `grid` is [..., blocks down, blocks across]. The last block each way may be cut short.
    """
    grid = grid[..., torch.arange(rows.start, rows.stop) // block[0], :]
    return grid if grid.shape[-1] == 1 else grid.repeat_interleave(block[1], -1)[..., :columns]
