"""How a linear layer's weights are stored in four or eight bits.

Every weight is `(byte - 128) * scale`, with a scale for each output. A *tile* of 32 outputs holds
its bytes either as they are, or as four-bit levels. Then each output's *group* of 32 inputs has a
*grid*, itself one byte, which gives `byte = level * step + base`. So a product is an exact integer
whichever instructions compute it, and a row's result cannot depend on its batch.

A tile is a run of *strips* of 64 inputs. Four consecutive inputs of one output lie side by side:

    eight bits: bytes [16 quads][32 outputs][4]
    four bits:  grids [2 groups][32 outputs], then [8 pairs of quads][32 outputs][4], with the
                second quad of a pair in the high nibbles
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Bytes = NDArray[np.uint8]

TILE = 32
GROUP = 32
STRIP = 2 * GROUP
ZERO = 128
STRIP_BYTES = {8: TILE * STRIP, 4: TILE * (STRIP // 2 + STRIP // GROUP)}


def steps_and_bases(grids: Bytes) -> tuple[Bytes, Bytes]:
    """A grid's low nibble sets the step. Its high one slides the 16 levels along 0 to 255."""
    steps = (grids & 15) + 1
    return steps, (grids >> 4) * (17 - steps)


@dataclass(frozen=True)
class PackedMatrix:
    """`data` is the tiles in turn, and `bits` says which kind each is. Both are uint8."""

    inputs: int
    data: Tensor
    bits: Tensor
    scale: Tensor
    bias: Tensor | None = None

    @classmethod
    def pack(
        cls, levels: Bytes, grids: Bytes, bits: Bytes, scale: Tensor, bias: Tensor | None = None
    ) -> "PackedMatrix":
        """`levels` is [outputs, inputs], and holds the bytes themselves in tiles of eight bits.

        `grids` is [outputs, groups], and is not read in those. The last tile and group may be part.
        """
        inputs = levels.shape[1]
        width = -(-inputs // STRIP) * STRIP
        tiles = []
        for index, kind in enumerate(bits):
            rows = slice(index * TILE, (index + 1) * TILE)
            quads = _padded(levels[rows], width).view(np.uint32).T
            if kind == 4:
                sides = _padded(grids[rows], width // GROUP).T.reshape(width // STRIP, -1)
                pairs = (quads[0::2] | quads[1::2] << 4).reshape(len(sides), -1)
                tiles.append(np.hstack([sides, pairs.copy().view(np.uint8)]).ravel())
            else:
                tiles.append(quads.ravel().view(np.uint8))
        data = torch.from_numpy(np.concatenate(tiles))
        return cls(inputs, data, torch.tensor(bits, dtype=torch.uint8), scale.float(), bias)

    @classmethod
    def of_int8(
        cls, values: NDArray[np.int8], scale: Tensor, bias: Tensor | None
    ) -> "PackedMatrix":
        levels, bits = (
            values.view(np.uint8) ^ np.uint8(ZERO),
            np.full(-(-len(values) // TILE), 8, np.uint8),
        )
        return cls.pack(levels, levels[:, :0], bits, scale, bias)

    @classmethod
    def from_tensors(cls, name: str, tensors: Mapping[str, Tensor]) -> "PackedMatrix":
        data, bits, scale = (tensors[f"{name}.{part}"] for part in ("data", "bits", "scale"))
        return cls(int(tensors[f"{name}.inputs"]), data, bits, scale, tensors.get(f"{name}.bias"))

    def tensors(self, name: str) -> dict[str, Tensor]:
        parts = vars(self) | {"inputs": torch.tensor(self.inputs)}
        return {f"{name}.{part}": each for part, each in parts.items() if each is not None}

    @property
    def outputs(self) -> int:
        return len(self.scale)

    @property
    def strips(self) -> int:
        return -(-self.inputs // STRIP)

    @property
    def starts(self) -> NDArray[np.int64]:
        """Where in `data` each tile begins, and where the last ends."""
        sizes = [STRIP_BYTES[kind] * self.strips for kind in self.bits.tolist()]
        return np.cumsum([0, *sizes], dtype=np.int64)

    def weight(self) -> Tensor:
        """The float32 matrix that this stands for."""
        tiles = np.split(self.data.numpy(), self.starts[1:-1])
        rows = np.vstack([_bytes_of(tile.reshape(self.strips, -1)) for tile in tiles])
        whole = torch.from_numpy(rows[: self.outputs, : self.inputs].astype(np.float32))
        return whole.sub_(ZERO).mul_(self.scale[:, None])


def _padded(rows: Bytes, width: int) -> Bytes:
    """What lies in the padding is multiplied by zero, or never stored."""
    padded = np.zeros((TILE, width), np.uint8)
    padded[: len(rows), : rows.shape[1]] = rows
    return padded


def _bytes_of(strips: Bytes) -> Bytes:
    """One tile as [outputs, inputs]."""
    if strips.shape[1] == STRIP_BYTES[4]:
        steps, bases = steps_and_bases(strips[:, : 2 * TILE].reshape(-1, 1, TILE, 1))
        pairs = strips[:, 2 * TILE :].reshape(-1, TILE, 4)
        levels = np.stack([pairs & 15, pairs >> 4], axis=1).reshape(-1, GROUP // 4, TILE, 4)
        strips = levels * steps + bases
    return strips.reshape(-1, TILE, 4).transpose(1, 0, 2).reshape(TILE, -1)
