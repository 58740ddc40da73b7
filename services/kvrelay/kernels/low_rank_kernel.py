"""The two products of a LoRA adapter's term, in the layout of `low_rank.py`.

They run inside the matmul's own tasks, so an adapter adds no stage and no barrier. Each takes one
row and sums exact integers. So no bit depends on a neighbour or its adapter, and a row with no
adapter is not touched. Nothing here checks an index.

Between the two, a row of the frame's RANKS has a float32 scale and then an int16 for each rank.
"""

from functools import partial
from typing import Any

from llvmlite import ir
from numba import njit, types

from kvrelay.kernels.isa import ISA
from kvrelay.kernels.llvm import (
    CACHE_LINE,
    F32,
    I8,
    I16,
    I32,
    I64,
    at,
    constant,
    floats_at,
    fma,
    fold,
    inlined,
    integers_at,
    larger,
    like,
    load,
    loop,
    moved,
    prefetch,
    room_for,
    rounded,
    splat,
    store,
    variable,
    vector_call,
    viewed,
)
from kvrelay.kernels.low_rank import DOWN_FIELDS, PAIR_BYTES, RANKS_AT_ONCE, UP_FIELDS
from kvrelay.kernels.packed import GROUP, NR, ZERO_POINT
from kvrelay.kernels.program import ADAPTERS, RANKS, ROW_SCALES, ROW_SUMS, row_address

_LANES = ISA.lanes
_QUAD_BYTES = 4 * RANKS_AT_ONCE
_SCALES_BYTES = 4 * NR
_LARGEST = 8191  # of a rank's int16, so that 2,048 products with bytes sum within 32 bits
_BYTES_AHEAD = 4096
_PANELS_AHEAD = 2


@inlined(types.void, *[types.int64] * 6)
def _down(builder: Any, *arguments: Any) -> None:
    """Set float32 `target[RANKS_AT_ONCE]` to those ranks times a quantized row, without its scale.

    Takes (width, down, tile, rows, shift_and_sum, target). The middle three are `_quantize`'s.
    """
    width, down, tile, rows, shift_and_sum, target = arguments
    vectors = range(0, RANKS_AT_ONCE, _LANES)
    # Several sums for each vector, since a dot product must wait for the one before it.
    totals = [[variable(builder, constant(I32, _LANES, 0)) for _ in range(4)] for _ in vectors]
    with loop(builder, I64(0), width, GROUP) as column:
        group, inputs = (
            moved(builder, down, column, RANKS_AT_ONCE),
            moved(builder, tile, column, rows),
        )
        for quad in range(GROUP // 4):
            prefetch(builder, at(builder, group, I8, _BYTES_AHEAD + quad * _QUAD_BYTES))
            signed = ISA.everywhere(builder, inputs, quad, GROUP // 4)
            for first, sums in zip(vectors, totals, strict=True):
                place = at(builder, group, I32, (1 + quad) * RANKS_AT_ONCE + first)
                weights, total = load(builder, place, _LANES), sums[quad % len(sums)]
                planes = ISA.split(builder, weights, False), ISA.split(builder, signed, True)
                for plane in zip(*planes, strict=True):
                    builder.store(ISA.dot(builder, builder.load(total), *plane), total)
    shift, summed = (
        splat(builder, builder.load(at(builder, shift_and_sum, I32, i)), _LANES) for i in (0, 1)
    )
    for first, sums in zip(vectors, totals, strict=True):
        exact = builder.mul(load(builder, at(builder, down, I32, first), _LANES), shift)
        exact = builder.sub(exact, builder.mul(summed, like(summed, ZERO_POINT)))
        for total in sums:
            exact = builder.add(exact, builder.load(total))
        floats = builder.sitofp(exact, ir.VectorType(F32, _LANES))
        store(builder, floats, at(builder, target, F32, first))


@inlined(types.float32, *[types.int64] * 3)
def _to_words(builder: Any, ranks: Any, source: Any, target: Any) -> Any:
    """Round float32 `source[ranks]`, which are whole numbers, to int16. Returns their scale."""
    top = variable(builder, constant(F32, RANKS_AT_ONCE, 1.0))
    with loop(builder, I64(0), ranks, RANKS_AT_ONCE) as first:
        values = load(builder, at(builder, source, F32, first), RANKS_AT_ONCE)
        builder.store(larger(builder, builder.load(top), vector_call(builder, "fabs", values)), top)
    scale = builder.fdiv(fold(builder, builder.load(top), partial(larger, builder)), F32(_LARGEST))
    factor = splat(builder, builder.fdiv(F32(1), scale), RANKS_AT_ONCE)
    with loop(builder, I64(0), ranks, RANKS_AT_ONCE) as first:
        values = load(builder, at(builder, source, F32, first), RANKS_AT_ONCE)
        words = builder.trunc(rounded(builder, values, factor), ir.VectorType(I16, RANKS_AT_ONCE))
        store(builder, words, at(builder, target, I16, first))
    return scale


@inlined(types.void, *[types.int64] * 4, types.float32)
def _add_up(builder: Any, pairs: Any, panel: Any, source: Any, target: Any, factor: Any) -> None:
    """target[NR] += panel @ source[2 * pairs] * factor."""
    vectors = range(0, NR, _LANES)
    totals = [variable(builder, constant(I32, ISA.word_lanes, 0)) for _ in vectors]
    with loop(builder, I64(0), pairs, 1) as pair:
        inputs = splat(builder, builder.load(at(builder, source, I32, pair)), _LANES)
        words, weights = viewed(builder, inputs, I16), moved(builder, panel, pair, PAIR_BYTES)
        for first, total in zip(vectors, totals, strict=True):
            codes = load(builder, at(builder, weights, I8, _SCALES_BYTES + 2 * first), 2 * _LANES)
            codes = builder.sext(codes, words.type)
            builder.store(ISA.add_words(builder, builder.load(total), codes, words), total)
    for first, total in zip(vectors, totals, strict=True):
        scales, old = (load(builder, at(builder, it, F32, first), _LANES) for it in (panel, target))
        scales = builder.fmul(scales, splat(builder, factor, _LANES))
        sums = builder.sitofp(ISA.word_sums(builder, builder.load(total)), scales.type)
        new = fma(builder, sums, scales, old)
        store(builder, new, at(builder, target, F32, first))


@inlined(types.void, types.int64, types.int64)
def _fetch(builder: Any, address: Any, size: Any) -> None:
    with loop(builder, I64(0), size, CACHE_LINE) as offset:
        prefetch(builder, at(builder, address, I8, offset))


@njit(inline="always")
def _up_fields(step: Any, panel: int, adapter: int) -> int:
    return step.low_rank + 8 * UP_FIELDS * (panel * step.adapters + adapter)


@njit(inline="always")
def _down_fields(step: Any, frame: Any, row: int) -> Any:
    return integers_at(step.low_rank + 8 * DOWN_FIELDS * integers_at(frame[ADAPTERS])[row])


@njit(inline="always")
def prefetch_down(step: Any, frame: Any, row: int) -> None:
    """Ask for the first bytes that `project_down` will read, while the row is being quantized."""
    fields = _down_fields(step, frame, row)
    if fields[1]:
        _fetch(fields[0], _BYTES_AHEAD)


@njit(inline="always")
def project_down(step: Any, frame: Any, row: int, tile: int, rows: int) -> None:
    """Takes a row that has just been quantized, at the address `tile` in a tile of `rows`."""
    fields = _down_fields(step, frame, row)
    down, ranks = fields[0], fields[1]
    if ranks:
        sums, target = room_for(4 * ranks), frame[RANKS] + row * step.rank_bytes
        for first in range(0, ranks, RANKS_AT_ONCE):
            own, shift_and_sum = down + first * (4 + step.width), frame[ROW_SUMS] + 8 * row
            _down(step.width, own, tile, rows, shift_and_sum, sums + 4 * first)
        scale = _to_words(ranks, sums, target + 4)
        floats_at(target)[0] = scale * floats_at(frame[ROW_SCALES])[row]


@njit(inline="always")
def prefetch_up(step: Any, frame: Any, panel: int, first: int, stop: int) -> None:
    """Ask for what `add_up` will read, which then arrives while the base's panel is multiplied."""
    adapters, previous = integers_at(frame[ADAPTERS]), 0
    for row in range(first, stop):
        if adapters[row] and adapters[row] != previous:
            previous = adapters[row]
            fields = integers_at(_up_fields(step, panel, previous))
            _fetch(fields[0], _SCALES_BYTES + PAIR_BYTES * fields[2])
            _fetch(_up_fields(step, panel + _PANELS_AHEAD, previous), 1)


@njit(inline="always")
def add_up(step: Any, frame: Any, panel: int, first: int, stop: int) -> None:
    """Add their adapters' terms to these rows of a panel's result."""
    adapters = integers_at(frame[ADAPTERS])
    for row in range(first, stop):
        fields = integers_at(_up_fields(step, panel, adapters[row]))
        if fields[2]:
            source = frame[RANKS] + row * step.rank_bytes
            target = row_address(frame, step.target, row, step.width, panel * NR)
            _add_up(
                fields[2], fields[0], source + 4 * (1 + fields[1]), target, floats_at(source)[0]
            )
