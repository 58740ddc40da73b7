"""Qwen's rotary positions, in which an image is a square beside the text and not a run of it."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from kvrelay.core.job import PlacedImage


def three_part_positions(images: Iterable[PlacedImage], start: int, stop: int) -> NDArray[np.int64]:
    """[stop - start, 3]: text has its position three times, and an image its start, row and column.

    Each span is a row. The text after an image goes on from the greatest of its parts.
    """
    own = np.arange(start, stop)
    places, behind = np.repeat(own[:, None], 3, axis=1), 0
    for image in images:
        (first, columns), rows = image.spans[0], len(image.spans)
        inside = (first <= own) & (own < first + rows * columns)
        row, column = np.divmod(own[inside] - first, columns)
        places[inside] = first - behind + np.stack([0 * row, row, column], axis=1)
        saved = rows * columns - max(rows, columns)
        places[own >= first + rows * columns] -= saved
        behind += saved
    return places
