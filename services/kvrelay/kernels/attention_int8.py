"""Attention in integers over 8-bit keys and values. See `attention_kernel.py` for the whole.

`int8_heads.py` rounds the queries, keys and values. Here the softmax weights become unsigned bytes,
with a scale for each block. Both products are then exact in int32, whichever instructions compute
them.

A value's scale joins its key's score as a logarithm. One maximum then serves both the softmax and
the rounding of its weights.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from llvmlite import ir
from numba import njit, types

from kvrelay.core.cache_layout import BLOCK_SIZE
from kvrelay.kernels.attention_kernel import (
    SPAN_BLOCKS,
    TOP,
    TOTAL,
    attend_task,
    store_task,
)
from kvrelay.kernels.int8_heads import (
    KEYS,
    LOGS,
    QUERY_HEADER,
    QUERY_SCALE,
    QUERY_START,
    SHARES,
    SLOT_QUADS,
    inverse_scales,
    prepare_query,
    restore_result,
    write_position,
)
from kvrelay.kernels.isa import ISA
from kvrelay.kernels.llvm import (
    CACHE_LINE,
    F16,
    F32,
    I8,
    I32,
    I64,
    at,
    constant,
    cover,
    exp2,
    fma,
    fold,
    inlined,
    integers_at,
    larger,
    like,
    load,
    loop,
    moved,
    picked,
    prefetch,
    room_for,
    splat,
    task,
    variable,
    viewed,
)
from kvrelay.kernels.llvm import store as store_vector
from kvrelay.kernels.simd import LANES, LOWEST_SCORE, NARROWEST_TILE

# The left side of a product is kept as the ISA's planes, in rows of 16 quads for each plane.
_PLANE_BYTES = 4 * SLOT_QUADS
_WEIGHTS_BYTES = ISA.planes * _PLANE_BYTES
_QUADS_IN_A_TURN = min(ISA.quads_in_a_load, NARROWEST_TILE // 4)  # which divides every head


def _multiply(
    builder: Any,
    shape: tuple[Any, Any, Any],
    left: tuple[Any, Any, Any],
    right: tuple[Any, Any, Any],
    finish: Callable[[Any, Any, Any], None],
    start: Callable[[Any], Any] | None = None,
) -> None:
    """Multiply bytes, and emit `finish(row, first column, int32 sums)` for each vector.

    `shape` is (rows, quads, columns), and the columns are rounded up to whole vectors. `left` is
    (address, bytes to the next row, bytes to the next plane). `right` is int32 [quads][columns],
    given as (address, columns, the address of one to prefetch). With `start`, which gives a row's
    first sum, the right side is the unsigned one. Otherwise the left is.

    With an `input_offset`, the left is stored flipped, so that both sides are of one kind. One more
    row, of flipped zeros, then gives what that added to each column's sums.
    """
    (rows, quads, columns), (first_row, row_bytes, plane_bytes) = shape, left
    matrix, stride, ahead = right
    dot = ISA.signed_dot if ISA.input_offset and not start else ISA.dot

    def tile(first: Any, count: int, column: Any, width: int) -> None:
        own = [builder.add(first, I64(row)) for row in range(count)]
        places = [builder.add(column, I64(lane)) for lane in range(0, width, ISA.lanes)]
        zeros = [splat(builder, start(row) if start else I32(0), ISA.lanes) for row in own]
        sums = [[variable(builder, zero) for _ in places] for zero in zeros]
        nothing = constant(I32, ISA.lanes, 0)
        excess = [variable(builder, nothing) for _ in places if ISA.input_offset]

        def add(totals: list[Any], ours: Any, vectors: Sequence[Any]) -> None:
            for total, theirs in zip(totals, vectors, strict=True):
                pair = (theirs, ours) if start else (ours, theirs)
                builder.store(dot(builder, builder.load(total), *pair), total)

        def add_quad(first_quad: Any, within: int) -> None:
            quad = builder.add(first_quad, I64(within))
            indices = [moved(builder, place, quad, stride) for place in places]
            for index in indices[:: CACHE_LINE // (4 * ISA.lanes)]:
                prefetch(builder, at(builder, ahead, I32, index))
            stored = (load(builder, at(builder, matrix, I32, i), ISA.lanes) for i in indices)
            split = [ISA.split(builder, each, signed=not start) for each in stored]
            for plane, vectors in enumerate(zip(*split, strict=True)):
                for row, totals in zip(own, sums, strict=True):
                    address = moved(builder, first_row, row, row_bytes)
                    address = moved(
                        builder, moved(builder, address, plane_bytes, plane), first_quad, 4
                    )
                    add(totals, ISA.everywhere(builder, address, within, _QUADS_IN_A_TURN), vectors)
                if excess:
                    add(excess, ISA.flipped(builder, nothing), vectors)

        with loop(builder, I64(0), quads, _QUADS_IN_A_TURN) as first_quad:
            for within in range(_QUADS_IN_A_TURN):
                add_quad(first_quad, within)
        for row, totals in zip(own, sums, strict=True):
            for index, (place, total) in enumerate(zip(places, totals, strict=True)):
                too_much = builder.load(excess[index]) if excess else nothing
                finish(row, place, builder.sub(builder.load(total), too_much))

    def strip(first: Any, count: int) -> None:
        widths = (ISA.attention_columns(count), *(() if start else (ISA.lanes,)))
        whole = builder.add(columns, I64(max(ISA.lanes - NARROWEST_TILE, 0)))
        cover(builder, whole, widths, partial(tile, first, count))

    cover(builder, rows, ISA.attention_rows, strip)


@inlined(types.void, *[types.int64] * 7)
def _multiply_keys(builder: Any, *arguments: Any) -> None:
    """QK for one block, into int32 `sums[count, 64]`.

    Takes (count, head_dim, queries, bytes to the next query, keys, bytes to prefetch, sums).
    """
    count, size, queries, query_bytes, keys, ahead, sums = arguments

    def start(row: Any) -> Any:
        return builder.load(
            at(builder, moved(builder, queries, row, query_bytes), I32, QUERY_START)
        )

    def finish(row: Any, column: Any, own: Any) -> None:
        store_vector(builder, own, at(builder, sums, I32, moved(builder, column, row, BLOCK_SIZE)))

    shape = count, builder.udiv(size, I64(4)), I64(BLOCK_SIZE)
    left = builder.add(queries, I64(QUERY_HEADER)), query_bytes, size
    _multiply(builder, shape, left, (keys, BLOCK_SIZE, ahead), finish, start)


def _row(builder: Any, address: Any, row: Any, width: int) -> Any:
    return at(builder, address, F32, builder.mul(row, I64(width)))


def _quarters(builder: Any, vector: Any) -> list[Any]:
    starts = range(0, BLOCK_SIZE, SLOT_QUADS)
    return [picked(builder, vector, [*range(start, start + SLOT_QUADS)]) for start in starts]


def _widened(builder: Any, scales: Any, part: int) -> Any:
    halves = load(builder, at(builder, scales, F16, part // 2), BLOCK_SIZE)
    return builder.fpext(halves, ir.VectorType(F32, BLOCK_SIZE))


@inlined(types.void, *[types.int64] * 7)
def _score(builder: Any, *arguments: Any) -> None:
    """Turn one block's sums into float32 scores plus the values' log scales, in place.

    Takes (count, queries, bytes to the next query, key scales, masks, sums, tops). `masks` is 0, or
    has an int64 for each query, with a bit for each key that it sees. Each query gets its maximum
    in `tops[count, SPAN_BLOCKS]`.
    """
    count, queries, query_bytes, scales, masks, sums, tops = arguments
    key_scales = load(builder, at(builder, scales, F32, 0), BLOCK_SIZE)
    shares, logs = (_widened(builder, scales, part) for part in (SHARES, LOGS))

    def emit(is_masked: bool) -> None:
        with loop(builder, I64(0), count, 1) as row:
            place = _row(builder, sums, row, BLOCK_SIZE)
            whole = viewed(builder, load(builder, place, BLOCK_SIZE), I32)
            own = builder.fmul(builder.sitofp(whole, logs.type), key_scales)
            own = fma(builder, shares, picked(builder, own, [0] * BLOCK_SIZE), own)
            scale = at(builder, moved(builder, queries, row, query_bytes), F32, QUERY_SCALE)
            own = fma(builder, own, splat(builder, builder.load(scale), BLOCK_SIZE), logs)
            if is_masked:  # assigned, not added to: the rest of a block can hold any stale bits
                bits = builder.load(at(builder, masks, I64, row))
                is_seen = builder.bitcast(bits, ir.VectorType(ir.IntType(1), BLOCK_SIZE))
                own = builder.select(is_seen, own, like(own, -math.inf))
            store_vector(builder, own, place)
            top = larger(builder, fold(builder, own, partial(larger, builder)), F32(LOWEST_SCORE))
            builder.store(top, _row(builder, tops, row, SPAN_BLOCKS))

    with builder.if_else(builder.icmp_signed("==", masks, I64(0))) as branches:
        for is_masked, branch in zip((False, True), branches, strict=True):
            with branch:
                emit(is_masked)


@inlined(types.void, *[types.int64] * 6)
def _weigh(builder: Any, *arguments: Any) -> None:
    """One block's softmax for each query, against that block's own maximum.

    Takes (count, key scales, scores, tops, weights, totals). Each query gets its bytes in
    `weights`, and its sum in the 16 lanes of `totals`.
    """
    count, scales, scores, tops, weights, totals = arguments
    inverses = inverse_scales(builder, _widened(builder, scales, LOGS))
    # A stale scale gets a weight of 0, which it must not turn into NaN.
    is_finite = builder.fcmp_ordered("==", builder.fsub(inverses, inverses), like(inverses, 0.0))
    inverses = _quarters(builder, builder.select(is_finite, inverses, like(inverses, 0.0)))
    with loop(builder, I64(0), count, 1) as row:
        top = splat(builder, builder.load(_row(builder, tops, row, SPAN_BLOCKS)), SLOT_QUADS)
        total, quads = like(top, 0.0), constant(I32, SLOT_QUADS, 0)
        own = _quarters(builder, load(builder, _row(builder, scores, row, BLOCK_SIZE), BLOCK_SIZE))
        for byte, (part, inverse) in enumerate(zip(own, inverses, strict=True)):
            powers = exp2(builder, builder.fsub(part, top), degree=3)
            total = fma(builder, powers, inverse, total)
            # The byte ends up as the lowest bits, under an exponent that the shift pushes out.
            bits = viewed(builder, fma(builder, powers, like(top, 255.0), like(top, 2.0**23)), I32)
            bits = (
                builder.shl(bits, like(bits, 8 * byte))
                if byte
                else builder.and_(bits, like(bits, 255))
            )
            quads = builder.or_(quads, bits)
        store_vector(builder, total, _row(builder, totals, row, SLOT_QUADS))
        for index, plane in enumerate(ISA.split(builder, ISA.flipped(builder, quads), False)):
            target = moved(builder, weights, row, _WEIGHTS_BYTES)
            store_vector(builder, plane, at(builder, target, I32, index * SLOT_QUADS))


@inlined(types.void, *[types.int64] * 8)
def _share(builder: Any, *arguments: Any) -> None:
    """Begin one query's result, and turn its blocks' `tops` into the factors of their bytes.

    Takes (first, stop, tops, biases, totals, bytes to the next block's, result, its width). The
    blocks from `first` to `stop` of the span are in use.
    """
    first, stop, tops, biases, totals, totals_bytes, result, width = arguments
    numbers = ir.VectorType(I64, SPAN_BLOCKS)([*range(SPAN_BLOCKS)])
    is_used = builder.and_(
        builder.icmp_signed(">=", numbers, splat(builder, first, SPAN_BLOCKS)),
        builder.icmp_signed("<", numbers, splat(builder, stop, SPAN_BLOCKS)),
    )
    own, bias = (load(builder, at(builder, each, F32, 0), SPAN_BLOCKS) for each in (tops, biases))
    own = builder.select(is_used, builder.fadd(own, bias), like(own, LOWEST_SCORE))
    top = fold(builder, own, partial(larger, builder))
    shares = exp2(builder, builder.fsub(own, splat(builder, top, SPAN_BLOCKS)))
    store_vector(builder, shares, at(builder, tops, F32, 0))
    total = variable(builder, constant(F32, SLOT_QUADS, 0.0))
    with loop(builder, first, stop, 1) as block:
        share = splat(builder, builder.load(at(builder, tops, F32, block)), SLOT_QUADS)
        part = load(
            builder, at(builder, moved(builder, totals, block, totals_bytes), F32, 0), SLOT_QUADS
        )
        builder.store(fma(builder, part, share, builder.load(total)), total)
    store_vector(builder, builder.fmul(shares, like(shares, 1 / 255)), at(builder, tops, F32, 0))
    with loop(builder, I64(0), width, LANES) as index:
        store_vector(builder, constant(F32, LANES, 0.0), at(builder, result, F32, index))
    end = moved(builder, result, width, 4)
    builder.store(top, at(builder, end, F32, TOP))
    builder.store(fold(builder, builder.load(total), builder.fadd), at(builder, end, F32, TOTAL))


@inlined(types.void, *[types.int64] * 8)
def _add_values(builder: Any, *arguments: Any) -> None:
    """PV for one block. A last vector that is too long ends in a result's padding.

    Takes (count, head_dim, weights, shares, head's address, ahead, results, their width).
    """
    count, size, weights, shares, head, ahead, results, width = arguments

    def finish(row: Any, column: Any, sums: Any) -> None:
        share = builder.load(at(builder, shares, F32, builder.mul(row, I64(SPAN_BLOCKS))))
        place = at(builder, results, F32, moved(builder, column, row, width))
        before = load(builder, place, sums.type.count)
        factor = splat(builder, share, sums.type.count)
        store_vector(
            builder, fma(builder, builder.sitofp(sums, before.type), factor, before), place
        )

    left = weights, _WEIGHTS_BYTES, I64(_PLANE_BYTES)
    _multiply(builder, (count, I64(SLOT_QUADS), size), left, (head, size, ahead), finish)


@inlined(types.void, types.int64)
def _prefetch_scales(builder: Any, scales: Any) -> None:
    for line in range(0, KEYS, CACHE_LINE):
        prefetch(builder, at(builder, scales, I8, line))


@njit(inline="always")
def _bits_below(count: int) -> int:
    return -1 if count >= BLOCK_SIZE else (1 << max(count, 0)) - 1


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
    first, bounds = start % SPAN_BLOCKS, integers_at(seen)
    scales = size * BLOCK_SIZE
    keys = scales + KEYS
    scores, masks = room_for(4 * count * BLOCK_SIZE), room_for(8 * count)
    tops = room_for(4 * count * SPAN_BLOCKS)
    weights_bytes, totals_bytes = count * _WEIGHTS_BYTES, count * 4 * SLOT_QUADS
    weights, totals = room_for(SPAN_BLOCKS * weights_bytes), room_for(SPAN_BLOCKS * totals_bytes)

    # Memory is read as the span's keys and then its values, and prefetched two steps ahead.
    for i in range(length):
        if i + 2 < length:
            ahead = heads[i + 2] + keys
            _prefetch_scales(heads[i + 2] + scales)
        else:
            ahead = heads[max(i + 2 - length, 0) % length]
        _multiply_keys(count, size, queries, 4 * width, heads[i] + keys, ahead, scores)
        base, own = (start + i) * BLOCK_SIZE, first + i
        is_whole = bounds[2 * count - 2] <= base <= bounds[1] - BLOCK_SIZE and call.shown == 0
        for row in range(0 if is_whole else count):
            mask = _bits_below(bounds[2 * row + 1] - base) & ~_bits_below(bounds[2 * row] - base)
            integers_at(masks)[row] = mask & (
                integers_at(call.shown)[start + i] if call.shown else -1
            )
        own_scales, own_tops = heads[i] + scales, tops + 4 * own
        _score(count, queries, 4 * width, own_scales, 0 if is_whole else masks, scores, own_tops)
        own_weights, own_totals = weights + own * weights_bytes, totals + own * totals_bytes
        _weigh(count, own_scales, scores, own_tops, own_weights, own_totals)
    for row in range(count):
        offset, result = 4 * row * SPAN_BLOCKS, results + 4 * row * width
        own = totals + 4 * row * SLOT_QUADS
        _share(
            first, first + length, tops + offset, biases + offset, own, totals_bytes, result, width
        )
    for i in range(length):
        ahead = heads[i + 2]
        if i + 2 >= length:
            _prefetch_scales(ahead + scales)
            ahead += keys
        own = weights + (first + i) * weights_bytes
        _add_values(count, size, own, tops + 4 * (first + i), heads[i], ahead, results, width)


@task
def store(arguments: Any, index: int) -> None:
    store_task(arguments, index, write_position)


@task
def attend(arguments: Any, index: int) -> None:
    attend_task(arguments, index, write_position, prepare_query, _attend_span, restore_result)
