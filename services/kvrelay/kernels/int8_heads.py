"""Rounds one head's queries, keys and values to int8, for `attention_int8.py`.

Each goes through a Hadamard matrix, which spreads its outliers (QuaRot, Ashkboos et al. 2024), and
then gets a scale of its own. Neighbouring keys are much alike, so a key is stored as a multiple of
its block's first key, the *anchor*, and only the rest of it is rounded. That about halves the
error. No position's bytes depend on a later position, or on how its block was filled.

One KV head's part of a block is below. A dot-product instruction takes a *quad* of four bytes.

    values             int8 [16][head_dim][4]; the quad in row j has slots j, j + 16, j + 32, j + 48
    key scales         float32 [64]
    anchor shares      float16 [64]: the multiples of the anchor; 0 for the anchor itself
    value log scales   float16 [64], to base 2
    keys, plus 128     uint8 [head_dim / 4][64][4]; a quad has four consecutive channels
"""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

from llvmlite import ir
from numba import njit, types

from kvrelay.core.cache_layout import BLOCK_SIZE
from kvrelay.kernels.attention_kernel import (
    HADAMARD_SIZES,
)
from kvrelay.kernels.isa import ISA
from kvrelay.kernels.llvm import (
    F16,
    F32,
    I8,
    I32,
    I64,
    at,
    butterfly,
    constant,
    cover,
    exp2,
    floats_at,
    fold,
    inlined,
    like,
    load,
    loop,
    most,
    moved,
    room_for,
    rounded,
    splat,
    variable,
    viewed,
)
from kvrelay.kernels.llvm import store as store_vector
from kvrelay.kernels.simd import NARROWEST_TILE, sum_of_products

SLOT_QUADS = BLOCK_SIZE // 4  # of slots
# Where the parts after the values begin, in bytes from the key scales.
SHARES, LOGS, KEYS = (size * BLOCK_SIZE for size in (4, 6, 8))
_MOST_SHARE = 1024.0  # an anchor that is far shorter than a key is no help
_LEAST_VALUE_SCALE = 2.0**-30  # far enough from the limits of `exp2`
# A prepared query begins with its scale, and with what the keys' 128 takes from each product.
QUERY_SCALE, QUERY_START, QUERY_HEADER = 0, 1, 8


@inlined(types.void, *[types.int64] * 3)
def _hadamard(builder: Any, size: Any, source: Any, target: Any) -> None:
    """The matrix is orthogonal and its own inverse."""

    def emit(first: Any, lanes: int) -> None:
        x = load(builder, at(builder, source, F32, first), lanes)
        x = builder.fmul(x, like(x, 1 / math.sqrt(lanes)))
        for power in range(lanes.bit_length() - 1):
            x = butterfly(builder, x, 1 << power)
        store_vector(builder, x, at(builder, target, F32, first))

    cover(builder, size, HADAMARD_SIZES, emit)


@inlined(types.float32, types.int64, types.int64)
def _largest(builder: Any, size: Any, source: Any) -> Any:
    """The largest magnitude. Compared as integers, so no NaN is lost."""
    found = variable(builder, constant(I32, NARROWEST_TILE, 0))
    with loop(builder, I64(0), size, NARROWEST_TILE) as first:
        bits = load(builder, at(builder, source, I32, first), NARROWEST_TILE)
        bits = builder.and_(bits, like(bits, 0x7FFFFFFF))
        builder.store(most(builder, "smax", builder.load(found), bits), found)
    return builder.bitcast(fold(builder, builder.load(found), partial(most, builder, "smax")), F32)


@njit
def _spread(size: int, source: int, target: int) -> Any:
    """Apply the Hadamard matrix, and return the result's largest magnitude."""
    _hadamard(size, source, target)
    return _largest(size, target)


def _quantize(
    builder: Any, size: Any, source: Any, inverse: Any, emit: Callable[[Any, Any], None]
) -> None:
    """Emit code for (first channel, int32 [8]), over a head times `inverse`."""
    with loop(builder, I64(0), size, NARROWEST_TILE) as first:
        values = load(builder, at(builder, source, F32, first), NARROWEST_TILE)
        emit(first, rounded(builder, values, splat(builder, inverse, NARROWEST_TILE)))


def _scale_of(builder: Any, largest: Any) -> tuple[Any, Any]:
    scale = builder.fadd(builder.fdiv(largest, F32(127)), F32(1e-30))
    return scale, builder.fdiv(F32(1), scale)


def _as_quads(builder: Any, whole: Any) -> Any:
    return viewed(builder, builder.trunc(whole, ir.VectorType(I8, whole.type.count)), I32)


def inverse_scales(builder: Any, logs: Any) -> Any:
    return exp2(builder, builder.fneg(logs))


def _scales(builder: Any, size: Any, head: Any, part: int = 0) -> Any:
    return builder.add(moved(builder, head, size, BLOCK_SIZE), I64(part))


@inlined(types.void, *[types.int64] * 3)
def _read_anchor(builder: Any, size: Any, head: Any, target: Any) -> None:
    scale = splat(builder, builder.load(at(builder, _scales(builder, size, head), F32, 0)), 4)
    with loop(builder, I64(0), size, 4) as first:
        row = moved(builder, _scales(builder, size, head, KEYS), first, BLOCK_SIZE)
        stored = builder.uitofp(load(builder, at(builder, row, I8, 0), 4), scale.type)
        value = builder.fmul(builder.fsub(stored, like(stored, 128.0)), scale)
        store_vector(builder, value, at(builder, target, F32, first))


@inlined(types.float32, *[types.int64] * 3, types.float32)
def _write_share(builder: Any, size: Any, head: Any, slot: Any, share: Any) -> Any:
    """Returns it as it was stored."""
    half = builder.fptrunc(share, F16)
    builder.store(half, at(builder, _scales(builder, size, head, SHARES), F16, slot))
    return builder.fpext(half, F32)


@inlined(types.void, *[types.int64] * 4, types.float32)
def _write_key(builder: Any, size: Any, key: Any, head: Any, slot: Any, largest: Any) -> None:
    keys = moved(builder, _scales(builder, size, head, KEYS), slot, 4)
    scale, inverse = _scale_of(builder, largest)
    builder.store(scale, at(builder, _scales(builder, size, head), F32, slot))

    def emit(first: Any, whole: Any) -> None:
        quads = _as_quads(builder, builder.add(whole, like(whole, 128)))
        for lane in range(quads.type.count):
            place = at(builder, moved(builder, keys, first, BLOCK_SIZE), I32, lane * BLOCK_SIZE)
            builder.store(builder.extract_element(quads, I32(lane)), place)

    _quantize(builder, size, key, inverse, emit)


@inlined(types.void, *[types.int64] * 4, types.float32)
def _write_value(builder: Any, size: Any, value: Any, head: Any, slot: Any, largest: Any) -> None:
    scale = builder.fadd(builder.fdiv(largest, F32(127)), F32(_LEAST_VALUE_SCALE))
    log = builder.fptrunc(_log2_from_above(builder, scale), F16)
    builder.store(log, at(builder, _scales(builder, size, head, LOGS), F16, slot))
    inverse = inverse_scales(builder, splat(builder, builder.fpext(log, F32), 4))
    row = moved(builder, head, builder.mul(builder.urem(slot, I64(SLOT_QUADS)), size), 4)
    byte = builder.trunc(builder.udiv(slot, I64(SLOT_QUADS)), I32)
    shift = splat(builder, builder.mul(byte, I32(8)), NARROWEST_TILE)
    ours = builder.shl(like(shift, 255), shift)

    def emit(first: Any, whole: Any) -> None:
        place = at(builder, row, I32, first)
        others = builder.and_(load(builder, place, NARROWEST_TILE), builder.not_(ours))
        own = builder.and_(builder.shl(whole, shift), ours)
        store_vector(builder, builder.or_(others, own), place)

    _quantize(builder, size, value, builder.extract_element(inverse, I32(0)), emit)


def _log2_from_above(builder: Any, x: Any) -> Any:
    """A little high, so that it stays so as a float16 within ±32. NaN unless x is finite.

    libm's own logarithm differs between systems.
    """
    bits = builder.bitcast(x, I32)
    whole = builder.sitofp(builder.sub(builder.lshr(bits, I32(23)), I32(127)), F32)
    part = builder.fmul(builder.sitofp(builder.and_(bits, I32(2**23 - 1)), F32), F32(2.0**-23))
    bow = builder.fmul(builder.fmul(part, builder.fsub(F32(1), part)), F32(0.3466))
    return reduce(builder.fadd, (whole, part, bow, F32(0.02), builder.fsub(x, x)))


@njit(error_model="numpy")
def write_position(call: Any, key: int, value: int, head: int, slot: int) -> None:
    """One thread writes a block's positions, in order."""
    size = call.head_dim
    _write_value(size, value, head, slot, _spread(size, value, value))
    largest = _spread(size, key, key)
    _write_share(size, head, slot, 0.0)
    if slot:
        anchor = value  # which is no longer needed
        _read_anchor(size, head, anchor)
        share = sum_of_products(key, anchor, size) / sum_of_products(anchor, anchor, size)
        if abs(share) < _MOST_SHARE:
            share = _write_share(size, head, slot, share)
            for i in range(size):
                floats_at(key)[i] -= share * floats_at(anchor)[i]
            largest = _largest(size, key)
    _write_key(size, key, head, slot, largest)


@inlined(types.void, *[types.int64] * 3, types.float32)
def _write_query(builder: Any, size: Any, query: Any, target: Any, largest: Any) -> None:
    scale, inverse = _scale_of(builder, largest)
    total = variable(builder, constant(I32, NARROWEST_TILE, 0))
    planes = builder.add(target, I64(QUERY_HEADER))

    def emit(first: Any, whole: Any) -> None:
        builder.store(builder.add(builder.load(total), whole), total)
        quads = ISA.flipped(builder, _as_quads(builder, whole))
        for index, plane in enumerate(ISA.split(builder, quads, signed=True)):
            row = builder.add(moved(builder, planes, size, index), first)
            store_vector(builder, plane, at(builder, row, I32, 0))

    _quantize(builder, size, query, inverse, emit)
    builder.store(scale, at(builder, target, F32, QUERY_SCALE))
    start = builder.mul(fold(builder, builder.load(total), builder.add), I32(-128))
    builder.store(start, at(builder, target, I32, QUERY_START))


@njit
def prepare_query(size: int, query: int, target: int) -> None:
    spread = room_for(4 * size)
    _write_query(size, spread, target, _spread(size, query, spread))


@njit(inline="always")
def restore_result(size: int, result: int) -> None:
    _spread(size, result, result)
