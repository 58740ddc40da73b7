"""Which outputs of a decoder's matrices get eight bits, where the rest get four."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from kvrelay.backends.packed.matrix import TILE, Bytes
from kvrelay.core.config import TextConfig
from kvrelay.core.layers import AttentionLayer, DeltaNetLayer
from kvrelay.export.calibration.windows import Window
from kvrelay.models.decoder_parts import head_names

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
            wide[self._first_wide(int(piece.split(".")[1]) + (linear == "next")) : outputs] = True
        return np.where(wide.reshape(-1, TILE).mean(1) >= 0.5, 8, 4).astype(np.uint8)

    def _first_wide(self, index: int) -> int:
        """Of a layer's row. Early attention's values are by far the most sensitive.

        A DeltaNet's rates are few, and an error in a decay is repeated at every later position.
        """
        layer, is_early = self._config.layers[index], 2 * index < len(self._config.layers)
        if isinstance(layer, DeltaNetLayer):
            return layer.channels + layer.result_width
        if isinstance(layer, AttentionLayer) and is_early and layer.kv_from is None:
            return layer.row_width - layer.heads.kv * layer.heads.size
        return layer.row_width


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
