"""Rotary position embeddings (RoPE; Su et al. 2021): the angles for each position."""

import math
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from kvrelay.core.job import PlacedImage
from kvrelay.core.layers import Llama3Scaling, LongRope, Rotary, Yarn
from kvrelay.kernels.elementary import cosines_and_sines, inverse_powers, log

Floats = NDArray[np.float64]

_POSITIONS_AT_ONCE = 1024


class RopeTable:
    """For each position, a cosine for each pair of rotated channels, and then as many sines.

    A whole context can take hundreds of megabytes, so rows are computed as prompts reach them.
    Under a LongRoPE that switches, the short factors' rows come first. Those of the long factors
    follow from row `long_start`, and begin again at position 0.
    """

    def __init__(self, rotary: Rotary, head_size: int, context: int) -> None:
        channels, scaling = rotary.rotary_dim or head_size, rotary.scaling
        self.long_start = 0
        if isinstance(scaling, LongRope) and scaling.switches:
            self.long_start = scaling.original_context if context > scaling.original_context else 0
        self._short = _frequencies(rotary, channels, self.long_start)
        self._frequencies = _frequencies(rotary, channels, context)
        self._gain = rotary.attention_factor
        self._parts = _parts(rotary, len(self._frequencies))
        self._rows = np.empty((self.long_start + context, 2 * len(self._frequencies)), np.float32)
        self._filled = 0

    def up_to(self, stop: int) -> NDArray[np.float32]:
        """At least the first `stop` rows, or as many as the context has."""
        while self._filled < min(stop, len(self._rows)):
            start, end = self._filled, min(self._filled + _POSITIONS_AT_ONCE, len(self._rows))
            rows = np.arange(start, end)[:, None]
            long = (rows - self.long_start) * self._frequencies
            angles = np.where(rows < self.long_start, rows * self._short, long)
            self._rows[start:end] = cosines_and_sines(angles) * self._gain
            self._filled = end
        return self._rows[: self._filled]

    def at(self, ids: NDArray[np.int64]) -> NDArray[np.float32]:
        """A row for each token, given its M-RoPE position ids as [token, 3]."""
        rows = np.take_along_axis(self.up_to(int(ids.max()) + 1), ids[:, self._parts], 0)
        return np.ascontiguousarray(rows)


def _parts(rotary: Rotary, pairs: int) -> NDArray[np.int64]:
    """Which of M-RoPE's three position ids each column of the table follows."""
    parts = np.zeros(pairs, np.int64)
    for part, count in enumerate(rotary.mrope_section or (), 1):
        parts[part : 3 * count : 3] = part
    return np.tile(parts, 2)


def _frequencies(rotary: Rotary, channels: int, length: int) -> Floats:
    """The frequency of each pair of channels, for a sequence of this length."""
    frequencies = inverse_powers(rotary.theta, channels // 2) / rotary.factor
    frequencies[len(frequencies) - rotary.zero_frequencies :] = 0
    scaling = rotary.scaling
    if scaling is None:
        return frequencies
    if isinstance(scaling, LongRope):
        is_long = length > scaling.original_context
        return frequencies / (scaling.long_factor if is_long else scaling.short_factor)
    if isinstance(scaling, Yarn):
        kept = _kept_by_yarn(scaling, rotary.theta, channels)
    else:
        kept = _kept_by_llama3(scaling, frequencies)
    return frequencies * (kept + (1 - kept) / scaling.factor)


def _kept_by_llama3(scaling: Llama3Scaling, frequencies: Floats) -> Floats:
    """The share of each frequency that is not scaled: 0 for the lowest, and 1 for the highest."""
    turns = frequencies * scaling.original_context / (2 * math.pi)
    low, high = scaling.low_freq_factor, scaling.high_freq_factor
    return np.clip((turns - low) / (high - low or 1e-9), 0, 1)


def _kept_by_yarn(scaling: Yarn, theta: float, channels: int) -> Floats:
    """The share of each frequency that is not scaled. YaRN's ramp is linear in its index."""

    def pair_that_makes(turns: float) -> float:
        return channels / 2 * log(scaling.original_context / (2 * math.pi * turns)) / log(theta)

    first, last = pair_that_makes(scaling.beta_fast), pair_that_makes(scaling.beta_slow)
    if scaling.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, channels - 1)
    return 1 - np.clip((np.arange(channels // 2) - first) / (last - first or 1e-3), 0, 1)


def mrope_position_ids(images: Iterable[PlacedImage], start: int, stop: int) -> NDArray[np.int64]:
    """Qwen's M-RoPE position ids (Wang et al. 2024), as [stop - start, 3].

    Text has its position three times. A patch has its image's start, plus 0, its row and its
    column. Each of an image's spans is one row. The text after it goes on from its greatest id.
    """
    own = np.arange(start, stop)
    ids, behind = np.repeat(own[:, None], 3, axis=1), 0
    for image in images:
        (first, columns), rows = image.spans[0], len(image.spans)
        inside = (first <= own) & (own < first + rows * columns)
        row, column = np.divmod(own[inside] - first, columns)
        ids[inside] = first - behind + np.stack([0 * row, row, column], axis=1)
        saved = rows * columns - max(rows, columns)
        ids[own >= first + rows * columns] -= saved
        behind += saved
    return ids
