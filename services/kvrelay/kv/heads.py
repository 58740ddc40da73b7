"""What the kernel does to one head before it is stored or attends: norms, RoPE and key biases.

A key bias can be hundreds of times the rest of the key, which float16 would then round away. So
keys are stored less their bias as the block's first position turns it, and each query's product
with that is added back in float32. Large biases sit in channels that turn little in a block.
"""

import math
from typing import Any

import numpy as np
from numba import njit

from kvrelay.core.config import BLOCK_SIZE
from kvrelay.kv.vector import floats_at, integers_at, sum_of_squares


@njit
def turn(call: Any, position: int, source: Any, target: Any) -> None:
    """Copy a head, turned by its position."""
    half = call.rope_dim // 2
    angles = floats_at(call.rope + 4 * position * call.rope_dim)
    for i in range(half):
        target[i] = source[i] * angles[i] - source[half + i] * angles[half + i]
    for i in range(half):
        target[half + i] = source[half + i] * angles[i] + source[i] * angles[half + i]
    for i in range(call.rope_dim, call.head_dim):
        target[i] = source[i]


@njit(inline="always")
def inverse_rms(call: Any, address: int) -> Any:
    mean = sum_of_squares(address, call.head_dim) / call.head_dim
    return np.float32(1 / math.sqrt(mean + call.eps))


@njit
def read_head(call: Any, token: int, offset: int, norm: int, spare: Any, target: Any) -> None:
    """Copy a query or a key out of a token's row, normalised and turned."""
    address = call.rows + 4 * (token * call.row_size + offset)
    source = floats_at(address)
    if norm != 0:
        factor, weights = inverse_rms(call, address), floats_at(norm)
        for i in range(call.head_dim):
            spare[i] = source[i] * factor * weights[i]
        source = spare
    turn(call, integers_at(call.positions)[token], source, target)


@njit(inline="always")
def block_bias(call: Any, head: int, block: int, target: Any) -> None:
    """What is left out of a KV head's keys in one block."""
    turn(call, block * BLOCK_SIZE, floats_at(call.key_bias + 4 * head * call.head_dim), target)


@njit
def score_biases(call: Any, head: int, first: int, queries: Any, spare: Any, scores: Any) -> None:
    """Start the scores of the blocks from `first` at the queries' products with `block_bias`."""
    count, size = queries.shape
    blocks = scores.shape[1] // BLOCK_SIZE
    # Blocks run along the rows, so that the sums below are vectorised and keep their order.
    biases = np.empty((size, blocks), np.float32)
    for block in range(blocks):
        block_bias(call, head, first + block, spare)
        for i in range(size):
            biases[i, block] = spare[i]
    for row in range(count):
        products = np.zeros(blocks, np.float32)
        for i in range(size):
            factor = queries[row, i]
            for block in range(blocks):
                products[block] += factor * biases[i, block]
        for block in range(blocks):
            scores[row, block * BLOCK_SIZE : (block + 1) * BLOCK_SIZE] = products[block]
