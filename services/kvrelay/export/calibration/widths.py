"""Which outputs of a decoder's matrices get eight bits, where the rest get four."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from kvrelay.backends.packed.matrix import TILE, Bytes
from kvrelay.core.config import TextConfig, head_names
from kvrelay.core.layers import AttentionLayer, DeltaNetLayer
from kvrelay.export.calibration.windows import Window

_LIKELIEST = 0.05  # of the vocabulary
_NEIGHBOURS = 15  # tiles over which tokens are counted


class Widths:
    def __init__(self, config: TextConfig, windows: Sequence[Window]) -> None:
        self._config = config
        self._is_likely = _likeliest(config.vocab_size, windows)

    def of(self, piece: str, linear: str, outputs: int) -> Bytes:
        """The bits of each tile."""
        wide = np.zeros(-(-outputs // TILE) * TILE, np.bool_)
        if piece in (heads := head_names(self._config)):
            own = self._is_likely[heads.index(piece) * outputs :][:outputs]
            wide[: len(own)] = own
        elif linear in ("project", "next"):
            for part in self._wide_parts(int(piece.split(".")[1]) + (linear == "next")):
                wide[part] = True
        return np.where(wide.reshape(-1, TILE).mean(1) >= 0.5, 8, 4).astype(np.uint8)

    def _wide_parts(self, index: int) -> list[slice]:
        """Of a layer's row. Early layers are by far the most sensitive: in attention, their values.

        In a DeltaNet it is queries and keys, and any error in a decay is repeated ever after.
        """
        layer, is_early = self._config.layers[index], 2 * index < len(self._config.layers)
        end = layer.row_width
        if isinstance(layer, DeltaNetLayer):
            rates = slice(layer.channels + layer.result_width, end)
            return [slice(layer.channels - layer.result_width), rates] if is_early else [rates]
        if isinstance(layer, AttentionLayer) and is_early and layer.kv_from is None:
            return [slice(end - layer.heads.kv * layer.heads.size, end)]
        return []


def _likeliest(vocab_size: int, windows: Sequence[Window]) -> NDArray[np.bool_]:
    """A token's error counts as much as its probability, and likely tokens have ids alike.

    Tiles are judged by how many different tokens the text has of them and of their neighbours.
    """
    tiles = -(-vocab_size // TILE)
    seen = np.bincount(np.unique(np.concatenate(windows)) // TILE, minlength=tiles)
    around = np.convolve(seen, np.ones(_NEIGHBOURS, np.int64))[_NEIGHBOURS // 2 :][:tiles]
    chosen = np.zeros(tiles, np.bool_)
    chosen[np.argsort(-around, kind="stable")[: round(tiles * _LIKELIEST)]] = True
    return chosen.repeat(TILE)[:vocab_size]
