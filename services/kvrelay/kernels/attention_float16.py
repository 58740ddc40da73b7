"""Attention in float32 over float16 keys and values. See `attention_kernel.py` for the whole.

One layer's part of a block is its keys as [kv_heads, head_dim, BLOCK_SIZE], and then its values as
[kv_heads, BLOCK_SIZE, head_dim], so that both QK and PV run along contiguous rows.
"""

from functools import partial
from typing import Any

import numpy as np
from llvmlite import ir
from numba import carray, njit, types

from kvrelay.core.cache_layout import BLOCK_SIZE
from kvrelay.kernels.attention_kernel import (
    SPAN,
    SPAN_BLOCKS,
    TOP,
    TOTAL,
    attend_task,
    store_task,
)
from kvrelay.kernels.isa import ISA
from kvrelay.kernels.llvm import (
    F16,
    F32,
    I32,
    I64,
    at,
    constant,
    cover,
    exp2,
    floats_at,
    fma,
    fold,
    inlined,
    integers_at,
    larger,
    load,
    loop,
    prefetch,
    room_for,
    splat,
    task,
    variable,
)
from kvrelay.kernels.llvm import store as store_vector
from kvrelay.kernels.simd import LANES, LOWEST_SCORE, NARROWEST_TILE, scale

_MAX_TILE_ROWS = 6


@inlined(types.void, *[types.int64] * 10)
def _multiply_add(builder: Any, *arguments: Any) -> None:
    """out[rows, width] += left[rows, depth] @ right[depth, width].

    Takes (rows, depth, width, out, out_stride, left, left_stride, right, right_stride, ahead).
    `right` is float16. The matrix of the same shape at `ahead` is prefetched meanwhile.
    """
    rows, depth, width, *matrices = arguments

    def emit(first: Any, count: int) -> None:
        steps = ISA.attention_columns(count), NARROWEST_TILE
        cover(builder, width, steps, partial(_tile, builder, first, count, depth, matrices))

    cover(builder, rows, (_MAX_TILE_ROWS, 3, 2, 1), emit)


def _tile(
    builder: Any, first: Any, count: int, depth: Any, matrices: Any, column: Any, width: int
) -> None:
    out, out_stride, left, left_stride, right, right_stride, ahead = matrices

    def cell(address: Any, element: Any, stride: Any, row: Any, offset: Any) -> Any:
        return at(builder, address, element, builder.add(builder.mul(row, stride), offset))

    rows = [builder.add(first, I64(row)) for row in range(count)]
    targets = [cell(out, F32, out_stride, row, column) for row in rows]
    sums = [variable(builder, load(builder, each, width)) for each in targets]
    with loop(builder, I64(0), depth, 1) as k:
        for line in range(0, width, 32):
            prefetch(builder, cell(ahead, F16, right_stride, k, builder.add(column, I64(line))))
        halves = load(builder, cell(right, F16, right_stride, k, column), width)
        widened = builder.fpext(halves, ir.VectorType(F32, width))
        for row, total in zip(rows, sums, strict=True):
            factor = splat(builder, builder.load(cell(left, F32, left_stride, row, k)), width)
            builder.store(fma(builder, factor, widened, builder.load(total)), total)
    for target, total in zip(targets, sums, strict=True):
        store_vector(builder, builder.load(total), target)


@inlined(types.void, *[types.int64] * 3)
def _exponentiate(builder: Any, address: Any, count: Any, result_end: Any) -> None:
    """Replace each of `count` floats by 2^(x - their maximum), and note TOP and TOTAL."""
    top = variable(builder, constant(F32, LANES, LOWEST_SCORE))
    total = variable(builder, constant(F32, LANES, 0.0))
    with loop(builder, I64(0), count, LANES) as index:
        scores = load(builder, at(builder, address, F32, index), LANES)
        builder.store(larger(builder, scores, builder.load(top)), top)
    maximum = fold(builder, builder.load(top), partial(larger, builder))
    with loop(builder, I64(0), count, LANES) as index:
        pointer = at(builder, address, F32, index)
        scores = load(builder, pointer, LANES)
        weights = exp2(builder, builder.fsub(scores, splat(builder, maximum, LANES)))
        store_vector(builder, weights, pointer)
        builder.store(builder.fadd(builder.load(total), weights), total)
    builder.store(maximum, at(builder, result_end, F32, TOP))
    summed = fold(builder, builder.load(total), builder.fadd)
    builder.store(summed, at(builder, result_end, F32, TOTAL))


@inlined(types.void, *[types.int64] * 5)
def _write_halves(builder: Any, size: Any, key: Any, value: Any, column: Any, row: Any) -> None:
    with loop(builder, I64(0), size, NARROWEST_TILE) as first:
        keys, own = (
            builder.fptrunc(
                load(builder, at(builder, each, F32, first), NARROWEST_TILE),
                ir.VectorType(F16, NARROWEST_TILE),
            )
            for each in (key, value)
        )
        store_vector(builder, own, at(builder, row, F16, first))
        for lane in range(NARROWEST_TILE):
            channel = builder.add(first, I64(lane))
            place = at(builder, column, F16, builder.mul(channel, I64(BLOCK_SIZE)))
            builder.store(builder.extract_element(keys, I32(lane)), place)


@njit(inline="always")
def _write(call: Any, key: int, value: int, head: int, slot: int) -> None:
    row = head + call.kv_heads * call.head_stride + 2 * slot * call.head_dim
    _write_halves(call.head_dim, key, value, head + 2 * slot, row)


@njit(inline="always")
def _prepare(size: int, query: int, target: int) -> None:
    scale(size, query, target, 1.0)


@njit(inline="always")
def _restore(size: int, result: int) -> None:
    """The values are stored as they come."""


@njit
def _attend_span(
    call: Any,
    count: int,
    queries: int,
    seen: int,
    start: int,
    stop: int,
    blocks: int,
    biases: int,
    results: int,
    width: int,
) -> None:
    size, heads, length = call.head_dim, integers_at(blocks), stop - start
    base, values = start * BLOCK_SIZE, call.kv_heads * call.head_stride
    room = room_for(4 * count * SPAN)
    scores = carray(floats_at(room), (count, SPAN))
    for row in range(count):
        for i in range(length):
            bias = floats_at(biases)[row * SPAN_BLOCKS + (start + i) % SPAN_BLOCKS]
            for key in range(i * BLOCK_SIZE, (i + 1) * BLOCK_SIZE):
                scores[row, key] = bias
    for i in range(length):
        ahead = heads[i + 1] if i + 1 < length else heads[0] + values
        out = room + 4 * i * BLOCK_SIZE
        _multiply_add(
            count, size, BLOCK_SIZE, out, SPAN, queries, width, heads[i], BLOCK_SIZE, ahead
        )

    keys = length * BLOCK_SIZE
    for row in range(count):
        # Assigned, not added to: the rest of a block can hold any stale bits.
        for key in range(min(integers_at(seen)[2 * row] - base, keys)):
            scores[row, key] = -np.inf
        for key in range(max(integers_at(seen)[2 * row + 1] - base, 0), keys):
            scores[row, key] = -np.inf
        for key in range(keys if call.shown != 0 else 0):
            if not integers_at(call.shown)[start + key // BLOCK_SIZE] >> key % BLOCK_SIZE & 1:
                scores[row, key] = -np.inf
        for i in range(width):
            floats_at(results)[row * width + i] = 0
        _exponentiate(room + 4 * row * SPAN, keys, results + 4 * (row + 1) * width)

    for i in range(length):
        ahead = heads[i + 1] + values * (i + 1 < length)
        # Stop at the last filled position: zero times a stale NaN would poison the row.
        depth = min(BLOCK_SIZE, integers_at(seen)[2 * count - 1] - base - i * BLOCK_SIZE)
        weights = room + 4 * i * BLOCK_SIZE
        _multiply_add(
            count, depth, size, results, width, weights, SPAN, heads[i] + values, size, ahead
        )


@task
def store(arguments: Any, index: int) -> None:
    store_task(arguments, index, _write)


@task
def attend(arguments: Any, index: int) -> None:
    attend_task(arguments, index, _write, _prepare, _attend_span, _restore)
