"""Codes with a scale for each block of a matrix: FP8, and compressed-tensors' integers.

A block can be a whole tensor, an output's row, a group of that row's inputs, or a rectangle.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from kvrelay.core.errors import ModelError
from kvrelay.models.checkpoints.checkpoint import FolderCheckpoint
from kvrelay.models.checkpoints.quantized.formats import CompressedWeights, Fp8
from kvrelay.models.checkpoints.quantized.tensor import (
    FP8,
    SCALES,
    QuantizedTensor,
    Shape,
    ceil_div,
    spread,
    unpack,
)

Block = tuple[int | None, int | None]  # its rows and columns, where None is all of them


class _BlockScaled(QuantizedTensor):
    """A matrix, or a stack of experts' matrices that each have their own scales."""

    def _claim_scales(self, part: str, blocks: Sequence[Block]) -> None:
        """The scales' shape tells which of `blocks` they are for."""
        *stack, height, width = self.shape
        by_shape: dict[Shape, tuple[int, int]] = {}
        for rows, columns in blocks:
            block = rows or height, columns or width
            grid = ceil_div(height, block[0]), ceil_div(width, block[1])
            by_shape[*stack, *grid] = block
            if grid[1] == 1:  # which some tools leave out
                by_shape[*stack, grid[0]] = block
            if grid == (1, 1):
                by_shape[*stack,] = block
        self._scale_name, self._block = part, by_shape[self._claim(part, SCALES, *by_shape)]
        self._grid = *stack, ceil_div(height, self._block[0]), ceil_div(width, self._block[1])

    def _spread(self, grid: Tensor, rows: slice) -> Tensor:
        grid, (height, width) = grid.reshape(self._grid), self.shape[-2:]
        if len(self.shape) == 3:
            return spread(grid[rows], self._block, range(height), width)
        return spread(grid, self._block, range(height)[rows], width)


class Fp8Tensor(_BlockScaled):
    """Despite its name, `weight_scale_inv` multiplies the weights as `weight_scale` does."""

    def __init__(self, stored: FolderCheckpoint, name: str, settings: Fp8) -> None:
        super().__init__(stored, name)
        self.shape = self._claim_matrix(name, FP8, most=3)
        scale = f"{name}_scale" if f"{name}_scale" in stored.names() else f"{name}_scale_inv"
        blocks: list[Block] = [settings.weight_block_size] if settings.weight_block_size else []
        if not blocks or scale.endswith("_scale"):  # as an embedding table has, among blocks
            blocks += [(None, None), (1, None)]
            if len(self.shape) == 3:
                blocks.append((None, 1))  # some models stack [experts, inputs, outputs]
        if "weight_block_size" not in settings.model_fields_set:
            blocks.append((128, 128))  # transformers' default
        self._claim_scales(scale, blocks)

    def read(self, rows: slice) -> Tensor:
        scales = self._spread(self._scales(self._scale_name), rows)
        return self._stored.read(self.name, rows).float().mul_(scales)


class CompressedTensor(_BlockScaled):
    """compressed-tensors' `weight` of bytes, or its `weight_packed` of signed codes in int32.

    The library's own reader takes whole matrices, and has dropped `weight_g_idx`, which published
    checkpoints with activation order need.
    """

    def __init__(self, stored: FolderCheckpoint, name: str, scheme: CompressedWeights) -> None:
        super().__init__(stored, name)
        self._bits = scheme.num_bits
        self._is_packed = any(f"{name}_{part}" in stored.names() for part in ("packed", "shape"))
        self._zeros, self._order = f"{name}_zero_point", f"{name}_g_idx"
        if self._is_packed:
            self._claim_packed()
        else:
            dtypes = (torch.int8,) if scheme.type == "int" else FP8
            self.shape = self._claim_matrix(name, dtypes, most=3)
        by_row = scheme.strategy == "channel" or scheme.group_size
        whole: list[Block] = [(None, None)] if scheme.strategy else [(None, None), (1, None)]
        block = scheme.block_structure or (by_row and (1, scheme.group_size))
        self._claim_scales(f"{name}_scale", [block] if block else whole)
        if not scheme.symmetric or self._zeros in stored.names():
            self._claim_zeros()
        by_order = scheme.group_size and scheme.actorder in (True, "group", "dynamic")
        if by_order or self._order in stored.names():
            self._claim(self._order, (torch.int32, torch.int64), self.shape[-1:])
            if self._block[0] != 1 or len(self.shape) != 2:
                raise ModelError(f"{self._order} orders groups, but {name} has none")

    def _claim_packed(self) -> None:
        self._claim(f"{self.name}_shape", (torch.int64, torch.int32), (2,))
        self.shape = tuple(self._stored.read(f"{self.name}_shape").tolist())
        words = self.shape[0], ceil_div(self.shape[1] * self._bits, 32)
        if min(self.shape) < 1:
            raise ModelError(f"{self.name}_shape says {self.shape}, so it is damaged")
        self._claim(f"{self.name}_packed", (torch.int32,), words)

    def _claim_zeros(self) -> None:
        """Early releases stored them as bytes, and later ones pack them along the outputs."""
        is_there = self._zeros in self._stored.names()
        if is_there and self._is_packed and self._stored.dtype(self._zeros) == torch.int32:
            words = ceil_div(self._grid[0] * self._bits, 32), self._grid[1]
            self._claim(self._zeros, (torch.int32,), words)
        else:
            self._claim(self._zeros, (torch.int8, *FP8), self._stored.shape(self._scale_name))

    def read(self, rows: slice) -> Tensor:
        if self._is_packed:
            values = self._signed(self._stored.read(f"{self.name}_packed", rows), self.shape[1])
        else:
            values = self._stored.read(self.name, rows).float()
        if self._zeros in self.parts:
            zeros = self._stored.read(self._zeros)
            if zeros.dtype == torch.int32:
                zeros = self._signed(zeros.T, self._grid[0]).T
            values -= self._spread(zeros.float(), rows)
        return values.mul_(self._spread(self._scales(self._scale_name), rows))

    def _signed(self, words: Tensor, count: int) -> Tensor:
        return unpack(words, self._bits)[:, :count].float().sub_(1 << self._bits - 1)

    def _spread(self, grid: Tensor, rows: slice) -> Tensor:
        if self._order not in self.parts:
            return super()._spread(grid, rows)
        return grid.reshape(self._grid)[rows][:, self._groups(self._order, self._grid[1])]
