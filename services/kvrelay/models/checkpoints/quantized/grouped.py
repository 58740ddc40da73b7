"""AWQ's and GPTQ's layers: unsigned codes, with a scale and a zero point for each group of inputs.

Both store a matrix as [inputs, outputs], with `scales` of [groups, outputs] and `qzeros` packed
along the outputs. Their libraries pin other releases of torch or transformers than kvrelay does.
"""

from abc import abstractmethod

import torch
from torch import Tensor

from kvrelay.models.checkpoints.checkpoint import FolderCheckpoint
from kvrelay.models.checkpoints.quantized.formats import Awq, Gptq
from kvrelay.models.checkpoints.quantized.tensor import (
    FLOATS,
    QuantizedTensor,
    Shape,
    ceil_div,
    unpack,
)

_WORDS = (torch.int32,)
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # where in its word each of eight outputs lies


class _Grouped(QuantizedTensor):
    _group_size: int

    def __init__(self, stored: FolderCheckpoint, name: str) -> None:
        super().__init__(stored, name)
        self._codes_name, self._zeros_name, self._scales_name, self._order = (
            name.removesuffix("weight") + part for part in ("qweight", "qzeros", "scales", "g_idx")
        )

    @abstractmethod
    def _codes(self, outputs: range) -> Tensor:
        """[outputs, inputs]"""

    @abstractmethod
    def _zeros(self) -> Tensor:
        """[groups, outputs]"""

    def read(self, rows: slice) -> Tensor:
        scales, zeros = self._scales(self._scales_name).T[rows], self._zeros().T[rows]
        if self._order in self.parts:
            groups = self._groups(self._order, scales.shape[1])
        else:
            groups = torch.arange(self.shape[1]) // self._group_size
        codes = self._codes(range(self.shape[0])[rows]).contiguous()
        zeros, scales = (
            it.contiguous().gather(1, groups.expand_as(codes)) for it in (zeros, scales)
        )
        return scales.mul_(codes.short().sub_(zeros))


class AwqTensor(_Grouped):
    """The GEMM layout, whose `qweight` is [inputs, outputs / 8]."""

    def __init__(self, stored: FolderCheckpoint, name: str, settings: Awq) -> None:
        super().__init__(stored, name)
        inputs, words = self._claim_matrix(self._codes_name, _WORDS)
        self.shape, self._group_size = (8 * words, inputs), settings.group_size or inputs
        groups = ceil_div(inputs, self._group_size)
        self._claim(self._scales_name, FLOATS, (groups, 8 * words))
        self._claim(self._zeros_name, _WORDS, (groups, words))

    def _codes(self, outputs: range) -> Tensor:
        first, skipped = divmod(outputs.start, 8)
        words = self._stored.read(self._codes_name)[:, first : ceil_div(outputs.stop, 8)]
        return self._unpack(words)[:, skipped : skipped + len(outputs)].T

    def _zeros(self) -> Tensor:
        return self._unpack(self._stored.read(self._zeros_name))

    def _unpack(self, words: Tensor) -> Tensor:
        return unpack(words, 4).unflatten(1, (-1, 8))[..., _AWQ_PLACES].flatten(1)


class GptqTensor(_Grouped):
    """`qweight` is [inputs * bits / 32, outputs], and `g_idx` gives each input's group."""

    def __init__(self, stored: FolderCheckpoint, name: str, settings: Gptq) -> None:
        super().__init__(stored, name)
        self._is_v1 = settings.checkpoint_format == "gptq"
        words, outputs = self._claim_matrix(self._codes_name, _WORDS)
        groups = self._claim_matrix(self._scales_name, FLOATS)[0]
        # Some layers may have other bits than the rest, which their zero points' size gives away.
        overrides = (settings.dynamic or {}).values()
        widths = [*(each.bits for each in overrides if each.bits), settings.bits]
        by_shape: dict[Shape, int] = {(groups, ceil_div(outputs * n, 32)): n for n in widths}
        self._bits = by_shape[self._claim(self._zeros_name, _WORDS, *by_shape)]
        inputs = words * 32 // self._bits
        self.shape, self._group_size = (outputs, inputs), settings.group_size or inputs
        if settings.desc_act or self._order in stored.names():
            self._claim(self._order, (torch.int32, torch.int64), (inputs,))
        if not (overrides and self._order in self.parts):
            groups = ceil_div(inputs, self._group_size)
        if stored.shape(self._scales_name) != (groups, outputs):
            raise self._misshapen(self._scales_name, str((groups, outputs)))

    def _codes(self, outputs: range) -> Tensor:
        words = self._stored.read(self._codes_name)[:, outputs.start : outputs.stop]
        return unpack(words.T, self._bits)[:, : self.shape[1]]

    def _zeros(self) -> Tensor:
        """v1 stores each zero point less one, so a zero point of 0 wraps around.

        GPTQModel subtracts from whole words, where a 0 borrows from its neighbour, except at three
        bits, whose codes cross words.
        """
        words, largest = self._stored.read(self._zeros_name), (1 << self._bits) - 1
        if self._is_v1 and self._bits != 3:
            words += 0xFFFFFFFF // largest  # a one in each code
        zeros = unpack(words, self._bits)[:, : self.shape[0]]
        return (zeros + 1) & largest if self._is_v1 and self._bits == 3 else zeros
