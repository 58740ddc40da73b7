"""The angles by which rotary embeddings turn queries and keys."""

import math

import numpy as np
from numpy.typing import NDArray

from kvrelay.core.config import RopeScaling, TextConfig


def rope_table(config: TextConfig) -> NDArray[np.float32]:
    """For each position, head_dim / 2 cosines and then as many sines."""
    frequencies = config.rope_theta ** -(np.arange(0, config.head_dim, 2) / config.head_dim)
    if config.rope_scaling:
        frequencies = _stretch(frequencies, config.rope_scaling)
    angles = np.outer(np.arange(config.context), frequencies)
    return np.concatenate([np.cos(angles), np.sin(angles)], axis=1).astype(np.float32)


def _stretch(frequencies: NDArray[np.float64], scaling: RopeScaling) -> NDArray[np.float64]:
    """Slow down the waves that the original context was too short for, and blend at the edge."""
    turns = frequencies * scaling.original_context / (2 * math.pi)
    kept = np.interp(turns, [scaling.low_freq_factor, scaling.high_freq_factor], [0, 1])
    return frequencies * (kept + (1 - kept) / scaling.factor)
