"""Vector loops over float32, mostly for attention.

Each sums in one fixed order, so no row depends on its batch. Arguments are raw addresses, and
strides count elements. A `count` is a multiple of NARROWEST_TILE.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import njit, types

from kvrelay.kernels.llvm import (
    F32,
    I32,
    I64,
    at,
    by_sigmoid,
    constant,
    cover,
    exp2,
    fma,
    fold,
    inlined,
    load,
    loop,
    splat,
    store,
    variable,
)

LANES = 16  # softmax works on whole vectors of this many floats
NARROWEST_TILE = 8
LOWEST_SCORE = -1e30  # the maximum of no scores at all. Infinity would give NaN


@inlined(types.float32, types.float32)
def power_of_two(builder: Any, x: Any) -> Any:
    return builder.extract_element(exp2(builder, splat(builder, x, 4)), I32(0))


@njit(inline="always")
def exp(x: float) -> float:
    """For x below 88. libm's own differs between systems."""
    return power_of_two(np.float32(x * np.float32(math.log2(math.e))))


@inlined(types.float32, types.float32)
def sigmoid(builder: Any, x: Any) -> Any:
    ones = constant(F32, 4, 1.0)
    return builder.extract_element(by_sigmoid(builder, ones, splat(builder, x, 4)), I32(0))


@inlined(types.void, *[types.int64] * 3, types.float32, types.float32)
def blend(builder: Any, count: Any, target: Any, other: Any, ours: Any, theirs: Any) -> None:
    """target = target * ours + other * theirs. Here `count` is a multiple of LANES."""
    with loop(builder, I64(0), count, LANES) as first:
        a, b = (load(builder, at(builder, each, F32, first), LANES) for each in (target, other))
        kept = builder.fmul(a, splat(builder, ours, LANES))
        both = fma(builder, b, splat(builder, theirs, LANES), kept)
        store(builder, both, at(builder, target, F32, first))


@inlined(types.float32, *[types.int64] * 3)
def sum_of_products(builder: Any, left: Any, right: Any, count: Any) -> Any:
    total = variable(builder, constant(F32, NARROWEST_TILE, 0.0))
    with loop(builder, I64(0), count, NARROWEST_TILE) as index:
        a, b = (load(builder, at(builder, it, F32, index), NARROWEST_TILE) for it in (left, right))
        builder.store(fma(builder, a, b, builder.load(total)), total)
    return fold(builder, builder.load(total), builder.fadd)


@inlined(types.void, *[types.int64] * 4)
def rotate_pairs(builder: Any, pairs: Any, source: Any, angles: Any, target: Any) -> None:
    """RoPE: rotate the floats i and `pairs + i` by the cosine and the sine at those places."""

    def emit(first: Any, lanes: int) -> None:
        places = first, builder.add(first, pairs)
        x, y = (load(builder, at(builder, source, F32, place), lanes) for place in places)
        cos, sin = (load(builder, at(builder, angles, F32, place), lanes) for place in places)
        left = builder.fsub(builder.fmul(x, cos), builder.fmul(y, sin))
        right = builder.fadd(builder.fmul(y, cos), builder.fmul(x, sin))
        for place, value in zip(places, (left, right), strict=True):
            store(builder, value, at(builder, target, F32, place))

    cover(builder, pairs, (LANES, 1), emit)


@inlined(types.void, *[types.int64] * 3, types.float32)
def scale(builder: Any, count: Any, source: Any, target: Any, factor: Any) -> None:
    _map(builder, count, source, target, factor, builder.fmul)


@inlined(types.void, *[types.int64] * 3, types.float32)
def divide(builder: Any, count: Any, source: Any, target: Any, divisor: Any) -> None:
    _map(builder, count, source, target, divisor, builder.fdiv)


@inlined(types.void, *[types.int64] * 3)
def times_sigmoid(builder: Any, count: Any, target: Any, gates: Any) -> None:
    with loop(builder, I64(0), count, NARROWEST_TILE) as first:
        place = at(builder, target, F32, first)
        gate = load(builder, at(builder, gates, F32, first), NARROWEST_TILE)
        store(builder, by_sigmoid(builder, load(builder, place, NARROWEST_TILE), gate), place)


def _map(
    builder: Any, count: Any, source: Any, target: Any, number: Any, combine: Callable[..., Any]
) -> None:
    with loop(builder, I64(0), count, NARROWEST_TILE) as first:
        values = load(builder, at(builder, source, F32, first), NARROWEST_TILE)
        result = combine(values, splat(builder, number, NARROWEST_TILE))
        store(builder, result, at(builder, target, F32, first))
