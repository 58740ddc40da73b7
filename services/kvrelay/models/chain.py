"""Runs a decoder's leading layers in one native call, with no Python between them.

After a layer's weights have passed through the caches, even a few lines of Python take a tenth of
a millisecond. The engine also lets go of the GIL once for the pass, and not twice in every layer.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvrelay.kv.attention import Attention, HeadWeights, LayerCalls
from kvrelay.kv.stages import Stages
from kvrelay.models.backend import Backend, PieceFunction, StagedPiece


@dataclass(frozen=True)
class LoadedLayer:
    """A self-attention layer, ready to run."""

    kind: int
    slab: int  # where in a block the KV that it reads begins
    stores: bool
    head_weights: HeadWeights | None  # None if no layer has any
    project: PieceFunction | None  # None where the layer before gives this one's QKV
    finish: PieceFunction


class Chain:
    """Gives the same rows as calling each piece would."""

    def __init__(
        self, opening: StagedPiece, blocks: list[tuple[LoadedLayer, StagedPiece]], backend: Backend
    ) -> None:
        self.layers = len(blocks)
        self.max_rows = opening.max_rows
        self._rows = np.zeros(1, np.int64)
        self._width, self._qkv_width = opening.input_widths[0], opening.output_widths[0]
        pieces = [opening, *(piece for _, piece in blocks)]
        widest = max(
            width for each in pieces for width in (*each.input_widths, *each.output_widths)
        )
        self._buffers = torch.empty(4, self.max_rows * widest).numpy()  # which torch aligns
        x, other, qkv, attended = (each.ctypes.data for each in self._buffers)
        self._attention = LayerCalls(len(blocks), qkv, attended)
        stages = opening.stages(self._rows.ctypes.data, [x], [qkv])
        for layer, piece in blocks:
            stages += self._attention.add(
                layer.kind, layer.slab, self._qkv_width, layer.stores, layer.head_weights
            )
            stages += piece.stages(self._rows.ctypes.data, [x, attended], [other, qkv])
            x, other, self._qkv_width = other, x, piece.output_widths[1]
        self._stages = Stages(stages, backend.parallel_for, opening.threads)

    @classmethod
    def of(cls, layers: Sequence[LoadedLayer], backend: Backend) -> "Chain | None":
        """Of as many of the layers as have staged pieces that give the next layer's QKV."""
        opening = layers[0].project if layers else None
        if not (isinstance(opening, StagedPiece) and opening.can_be_staged):
            return None
        pairs = takewhile(lambda pair: _continues(pair[1]), ((a, a.finish) for a in layers))
        blocks = [(layer, piece) for layer, piece in pairs if isinstance(piece, StagedPiece)]
        return cls(opening, blocks, backend) if blocks else None

    def run(self, x: Tensor, plans: Sequence[Attention]) -> tuple[Tensor, Tensor]:
        """The stream after the last layer, and the next one's QKV. The next run reuses both."""
        self._rows[0] = count = x.shape[0]
        self._view(0, count, self._width)[:] = x.numpy()
        self._attention.plan(plans)
        self._stages.run()
        stream = self._view(self.layers % 2, count, self._width)
        return torch.from_numpy(stream), torch.from_numpy(self._view(2, count, self._qkv_width))

    def _view(self, buffer: int, count: int, width: int) -> NDArray[np.float32]:
        return self._buffers[buffer, : count * width].reshape(count, width)


def _continues(piece: PieceFunction) -> bool:
    if not (isinstance(piece, StagedPiece) and piece.can_be_staged):
        return False
    return len(piece.input_widths) == len(piece.output_widths) == 2
