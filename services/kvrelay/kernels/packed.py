"""The layout in which the matmul reads a linear layer's weights, in four or eight bits.

Every weight is `(byte - 128) * scale`, with a float scale for each output. A *panel* of NR outputs
holds either its bytes themselves or 4-bit *codes*. With codes, each output's *group* of 32 inputs
has one more byte, its *group parameters*, which give `byte = code * group scale + group offset`.
Both are integers. So a dot product is the same exact integer whichever instructions compute it,
and a row's result cannot depend on its batch.

A panel is a run of *K blocks* of 64 inputs. Each *quad* of four consecutive inputs of one output
lies together, because that is what a dot-product instruction takes. One K block is:

    eight bits: bytes [16 quads][NR][4]
    four bits:  group parameters [2 groups][NR], then codes [8 pairs of quads][NR][4], with the
                second quad of a pair in the high nibbles

Experts that were published in MXFP4 keep its codes. Their group parameter is a power of two, and
`byte = 128 + the code's value * group parameter`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Bytes = NDArray[np.uint8]

NR = 32
GROUP = 32
K_BLOCK = 2 * GROUP
ZERO_POINT = 128
K_BLOCK_BYTES = {8: NR * K_BLOCK, 4: NR * (K_BLOCK // 2 + K_BLOCK // GROUP)}
MXFP4 = -4  # a panel's *kind* is its bits, or this
MXFP4_MAGNITUDES = 0, 1, 2, 3, 4, 6, 8, 12  # twice those of E2M1. A code's top bit is its sign


def padded(width: int) -> int:
    """The kernels pad every row of activations with zeros, to whole K blocks."""
    return width + -width % K_BLOCK


def scales_and_offsets(groups: Bytes) -> tuple[Bytes, Bytes]:
    """The low nibble sets a group's scale. The high one slides its 16 values along 0 to 255."""
    scales = (groups & 15) + 1
    return scales, (groups >> 4) * (17 - scales)


@dataclass(frozen=True)
class PackedMatrix:
    inputs: int
    data: Tensor  # uint8: the panels, one after another
    bits: Tensor  # uint8 [panels]: 4 or 8
    scale: Tensor  # float32 [outputs]
    bias: Tensor | None = None

    @classmethod
    def pack(
        cls, codes: Bytes, groups: Bytes, bits: Bytes, scale: Tensor, bias: Tensor | None = None
    ) -> "PackedMatrix":
        """`codes` is [outputs, inputs], and `groups` [outputs, groups]. Neither need be padded.

        In a panel of eight bits, `codes` holds the bytes themselves and `groups` is not read.
        """
        inputs = codes.shape[1]
        width, panels = padded(inputs), []
        for index, kind in enumerate(bits):
            rows = slice(index * NR, (index + 1) * NR)
            quads = _panel(codes[rows], width).view(np.uint32).T
            if kind == 4:
                heads = _panel(groups[rows], width // GROUP).T.reshape(width // K_BLOCK, -1)
                pairs = (quads[0::2] | quads[1::2] << 4).reshape(len(heads), -1)
                panels.append(np.hstack([heads, pairs.copy().view(np.uint8)]).ravel())
            else:
                panels.append(quads.ravel().view(np.uint8))
        data, widths = torch.from_numpy(np.concatenate(panels)), torch.tensor(bits)
        return cls(inputs, data, widths, scale.float(), bias).with_padding()

    @classmethod
    def of_int8(
        cls, values: NDArray[np.int8], scale: Tensor, bias: Tensor | None = None
    ) -> "PackedMatrix":
        codes = values.view(np.uint8) ^ np.uint8(ZERO_POINT)
        bits = np.full(-(-len(values) // NR), 8, np.uint8)
        return cls.pack(codes, codes[:, :0], bits, scale, bias)

    @classmethod
    def from_tensors(cls, name: str, tensors: Mapping[str, Tensor]) -> "PackedMatrix":
        data, bits, scale = (tensors[f"{name}.{part}"] for part in ("data", "bits", "scale"))
        return cls(int(tensors[f"{name}.inputs"]), data, bits, scale, tensors.get(f"{name}.bias"))

    def tensors(self, name: str) -> dict[str, Tensor]:
        parts = vars(self) | {"inputs": torch.tensor(self.inputs)}
        return {f"{name}.{part}": each for part, each in parts.items() if each is not None}

    def with_padding(self) -> "PackedMatrix":
        """Add an empty panel if the matmul needs one to write the zeros that pad its result."""
        if len(self.bits) * NR >= padded(self.outputs):
            return self
        empty = torch.zeros(K_BLOCK_BYTES[4] * self.k_blocks, dtype=torch.uint8)
        bits = torch.cat([self.bits, self.bits.new_tensor([4])])
        return replace(self, data=torch.cat([self.data, empty]), bits=bits)

    @property
    def outputs(self) -> int:
        return len(self.scale)

    @property
    def k_blocks(self) -> int:
        return padded(self.inputs) // K_BLOCK

    @property
    def starts(self) -> NDArray[np.int64]:
        """Where in `data` each panel begins, and where the last ends."""
        sizes = [K_BLOCK_BYTES[kind] * self.k_blocks for kind in self.bits.tolist()]
        return np.cumsum([0, *sizes], dtype=np.int64)

    def weight(self) -> Tensor:
        """Dequantize to float32 [outputs, inputs]."""
        panels = np.split(self.data.numpy(), self.starts[1:-1])
        rows = np.vstack([_bytes_of(panel.reshape(self.k_blocks, -1)) for panel in panels])
        whole = torch.from_numpy(rows[: self.outputs, : self.inputs].astype(np.float32))
        return whole.sub_(ZERO_POINT).mul_(self.scale[:, None])


def _panel(rows: Bytes, width: int) -> Bytes:
    """Pad to [NR, width]. What lies in the padding is multiplied by zero."""
    panel = np.zeros((NR, width), np.uint8)
    panel[: len(rows), : rows.shape[1]] = rows
    return panel


def _bytes_of(blocks: Bytes) -> Bytes:
    """Unpack one panel, given as [K blocks, bytes], to [NR, inputs]."""
    if blocks.shape[1] == K_BLOCK_BYTES[4]:
        scales, offsets = scales_and_offsets(blocks[:, : 2 * NR].reshape(-1, 1, NR, 1))
        pairs = blocks[:, 2 * NR :].reshape(-1, NR, 4)
        codes = np.stack([pairs & 15, pairs >> 4], axis=1).reshape(-1, GROUP // 4, NR, 4)
        blocks = codes * scales + offsets
    return blocks.reshape(-1, NR, 4).transpose(1, 0, 2).reshape(NR, -1)
