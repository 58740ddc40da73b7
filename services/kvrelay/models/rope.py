"""The angles by which rotary embeddings turn queries and keys."""

import math

import numpy as np
from numpy.typing import NDArray

from kvrelay.core.layers import RopeScaling, Rotary


def rope_table(rotary: Rotary, head_dim: int, context: int) -> NDArray[np.float32]:
    """For each position, head_dim / 2 cosines and then as many sines."""
    frequencies = rotary.theta ** -(np.arange(0, head_dim, 2) / head_dim)
    if rotary.scaling:
        frequencies = _stretch(frequencies, rotary.scaling)
    angles = np.outer(np.arange(context), frequencies)
    return np.concatenate([np.cos(angles), np.sin(angles)], axis=1).astype(np.float32)


def _stretch(frequencies: NDArray[np.float64], scaling: RopeScaling) -> NDArray[np.float64]:
    """Slow down the waves that the original context was too short for, and blend at the edge."""
    turns = frequencies * scaling.original_context / (2 * math.pi)
    kept = np.interp(turns, [scaling.low_freq_factor, scaling.high_freq_factor], [0, 1])
    return frequencies * (kept + (1 - kept) / scaling.factor)
