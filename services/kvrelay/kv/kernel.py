"""RoPE and paged attention, compiled as C callbacks so that a native thread pool can run them.

A slab is one layer of one block: float16 keys as [kv_heads, head_dim, BLOCK_SIZE], then values
as [kv_heads, BLOCK_SIZE, head_dim]. Both attention products then run along contiguous rows.
Nothing here checks an index: `attention.py` builds every argument.
"""

import ctypes
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numba import carray, cfunc, njit, types
from numba.core.caching import FunctionCache

from kvrelay.core.config import BLOCK_SIZE
from kvrelay.core.writing import writing_to
from kvrelay.kv.cpu import require_half_floats
from kvrelay.kv.vector import (
    LANES,
    MAX_TILE_ROWS,
    exponentiate,
    floats_at,
    integers_at,
    multiply_add,
    store_half,
)

require_half_floats()  # importing this module compiles it

QUERIES_PER_TASK = 4 * MAX_TILE_ROWS  # they share each block while it is in the L1 cache
TOKENS_PER_STORE = 32


class Call(ctypes.Structure):
    """The arguments of one layer's attention. Arrays are given by address, and 0 means none."""

    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in (
            "heads",
            "kv_heads",
            "head_dim",
            "slabs",  # float16, all slabs
            "layer",  # added to each entry of `tables`
            "rope",  # float32 [position, head_dim]: cosines, then sines
            "bias",  # float32 [key]: added to every query's scores
            "tokens",
            "rows",  # float32 [token, row_size]: queries first, keys and values last
            "row_size",
            "out",  # float32 [token, heads, head_dim]
            "positions",  # int64 [token]
            "visible",  # int64 [token]: how many keys it attends to, rising within a sequence
            "table_starts",  # int64 [token]: where its sequence begins in `tables`
            "tables",  # int64: the slab of each block
            "tasks",  # int64 [task, 3]: KV head, first query, query count
        )
    )


CALL = np.dtype([(field[0], np.int64) for field in Call._fields_])
TASK = types.void(types.voidptr, types.intp)


def _task(function: Callable[[Any, int], None]) -> Any:
    """Compile now, or load what an earlier process compiled."""
    with writing_to(Path(FunctionCache(function).cache_path)):
        return cfunc(TASK, cache=True, error_model="numpy")(function)


@njit(inline="always")
def _head_address(call: Any, token: int, block: int, head: int) -> int:
    """Where a KV head's keys are in a token's block. Its values are at `kv_heads + head`."""
    slab = integers_at(call.tables)[integers_at(call.table_starts)[token] + block] + call.layer
    return call.slabs + 2 * (slab * 2 * call.kv_heads + head) * call.head_dim * BLOCK_SIZE


@njit(inline="always")
def _rotate(call: Any, token: int, offset: int, target: Any) -> None:
    """Copy one head out of a token's row, turned by the token's position."""
    source = floats_at(call.rows + 4 * (token * call.row_size + offset))
    if call.rope == 0:
        for i in range(call.head_dim):
            target[i] = source[i]
        return
    half = call.head_dim // 2
    angles = floats_at(call.rope + 4 * integers_at(call.positions)[token] * call.head_dim)
    for i in range(half):
        target[i] = source[i] * angles[i] - source[half + i] * angles[half + i]
    for i in range(half):
        target[half + i] = source[half + i] * angles[i] + source[i] * angles[half + i]


@_task
def store(arguments: Any, index: int) -> None:
    """Write the keys and values of TOKENS_PER_STORE tokens into their slabs."""
    call = carray(arguments, 1, CALL)[0]
    size = call.head_dim
    key = np.empty(size, np.float32)
    first = index * TOKENS_PER_STORE
    for head in range(call.kv_heads):
        value_offset = call.row_size - (call.kv_heads - head) * size
        for token in range(first, min(first + TOKENS_PER_STORE, call.tokens)):
            block, slot = divmod(integers_at(call.positions)[token], BLOCK_SIZE)
            keys = _head_address(call, token, block, head)
            values = _head_address(call, token, block, call.kv_heads + head)
            _rotate(call, token, value_offset - call.kv_heads * size, floats_at(key.ctypes.data))
            for i in range(size):
                store_half(keys, i * BLOCK_SIZE + slot, key[i])
            value = floats_at(call.rows + 4 * (token * call.row_size + value_offset))
            for i in range(size):
                store_half(values, slot * size + i, value[i])


@njit(inline="always")
def _score(call: Any, token: int, head: int, queries: Any, scores: Any) -> None:
    count, size = queries.shape
    width = scores.shape[1]
    blocks = width // BLOCK_SIZE
    for block in range(blocks):
        keys = _head_address(call, token, block, head)
        if block + 1 < blocks:
            ahead = _head_address(call, token, block + 1, head)
        else:
            ahead = _head_address(call, token, 0, call.kv_heads + head)
        for row in range(0, count, MAX_TILE_ROWS):
            rows = min(MAX_TILE_ROWS, count - row)
            out = np.int64(scores.ctypes.data) + 4 * (row * width + block * BLOCK_SIZE)
            left = np.int64(queries.ctypes.data) + 4 * row * size
            multiply_add(rows, size, BLOCK_SIZE, out, width, left, size, keys, BLOCK_SIZE, ahead)


@njit(inline="always")
def _weigh(call: Any, scores: Any, visible: int) -> float:
    """Turn one query's scores into weights, zero past `visible`, and return their sum."""
    if call.bias != 0:
        bias = floats_at(call.bias)
        for key in range(visible):
            scores[key] += bias[key]
    padded = (visible + LANES - 1) // LANES * LANES
    # Assigned, not added to: the rest of a block can hold any stale bits.
    scores[visible:padded] = -np.inf
    scores[padded:] = 0
    return exponentiate(scores.ctypes.data, padded)


@njit(inline="always")
def _mix(call: Any, token: int, head: int, weights: Any, mixed: Any) -> None:
    count, size = mixed.shape
    width = weights.shape[1]
    blocks = width // BLOCK_SIZE
    for block in range(blocks):
        values = _head_address(call, token, block, call.kv_heads + head)
        ahead = _head_address(call, token, min(block + 1, blocks - 1), call.kv_heads + head)
        # Stop at the last filled position: zero times a stale NaN would poison the row.
        depth = min(BLOCK_SIZE, integers_at(call.visible)[token] - block * BLOCK_SIZE)
        for row in range(0, count, MAX_TILE_ROWS):
            rows = min(MAX_TILE_ROWS, count - row)
            out = np.int64(mixed.ctypes.data) + 4 * row * size
            left = np.int64(weights.ctypes.data) + 4 * (row * width + block * BLOCK_SIZE)
            multiply_add(rows, depth, size, out, size, left, width, values, size, ahead)


@_task
def attend(arguments: Any, index: int) -> None:
    """Attend for consecutive queries of one sequence and one KV head.

    Query q is member `q % group` of the head's group, in token `q // group`.
    """
    call = carray(arguments, 1, CALL)[0]
    task = integers_at(call.tasks + 8 * 3 * index)
    head, first, count = task[0], task[1], task[2]
    size, group = call.head_dim, call.heads // call.kv_heads
    visible = integers_at(call.visible)
    last_token = (first + count - 1) // group

    queries = np.empty((count, size), np.float32)
    for row in range(count):
        token, member = divmod(first + row, group)
        target = floats_at(np.int64(queries.ctypes.data) + 4 * row * size)
        _rotate(call, token, (head * group + member) * size, target)
        for i in range(size):
            target[i] *= np.float32(math.log2(math.e) / math.sqrt(size))

    blocks = (visible[last_token] + BLOCK_SIZE - 1) // BLOCK_SIZE
    scores = np.zeros((count, blocks * BLOCK_SIZE), np.float32)
    _score(call, last_token, head, queries, scores)
    totals = np.empty(count, np.float32)
    for row in range(count):
        totals[row] = _weigh(call, scores[row], visible[(first + row) // group])
    mixed = np.zeros((count, size), np.float32)
    _mix(call, last_token, head, scores, mixed)

    for row in range(count):
        token, member = divmod(first + row, group)
        out = floats_at(call.out + 4 * (token * call.heads + head * group + member) * size)
        for i in range(size):
            out[i] = mixed[row, i] / totals[row]
    # Numba frees an array after its last use, and a raw address does not count as one.
    queries[0, 0] = scores[0, 0]
