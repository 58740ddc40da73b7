"""The attention kernel's inner loops, as LLVM vector code that Numba functions can call.

Numba has no float16 and vectorises only when it sees fit. Written out, each result is one
fixed chain of operations, whatever the tile that it falls in. That is what makes a row's
attention independent of the batch around it. Arguments are raw addresses; strides count elements.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

LANES = 16  # softmax works on whole vectors of this many floats
MAX_TILE_ROWS = 6
NARROWEST_TILE = 8

F16, F32, I32, I64 = ir.HalfType(), ir.FloatType(), ir.IntType(32), ir.IntType(64)


def _inlined(result: Any, *parameters: Any) -> Callable[[Callable[..., Any]], Any]:
    """Make `emit(builder, *values)` callable from Numba code, under the given signature."""

    def decorate(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
            values = cgutils.unpack_tuple(builder, packed[0])
            typed = zip(values, signature.args[0], parameters, strict=True)
            value = emit(builder, *(context.cast(builder, *each) for each in typed))
            return context.get_dummy_value() if value is None else value

        def type_call(context: Any, *arguments: Any) -> Any:
            return result(types.StarArgTuple.from_types(arguments)), generate

        return intrinsic(type_call)

    return decorate


@_inlined(types.CPointer(types.float32), types.int64)
def floats_at(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, F32.as_pointer())


@_inlined(types.CPointer(types.int64), types.int64)
def integers_at(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, I64.as_pointer())


@_inlined(types.void, types.int64, types.int64, types.float32)
def store_half(builder: Any, address: Any, index: Any, value: Any) -> None:
    builder.store(builder.fptrunc(value, F16), _element(builder, address, F16, index))


@_inlined(types.void, *[types.int64] * 10)
def multiply_add(builder: Any, *arguments: Any) -> None:
    """out[rows, width] += left[rows, depth] @ right[depth, width], for up to MAX_TILE_ROWS rows.

    Takes (rows, depth, width, out, out_stride, left, left_stride, right, right_stride, ahead).
    `right` is float16. The matrix of the same shape at `ahead` is prefetched meanwhile.
    """
    rows, depth, width, *matrices = arguments
    column = cgutils.alloca_once_value(builder, I64(0))
    for count in range(1, MAX_TILE_ROWS + 1):
        with builder.if_then(builder.icmp_signed("==", rows, I64(count))):
            for step in (_widest_tile(count), NARROWEST_TILE):
                stop = builder.sub(width, I64(step - 1))
                with _loop(builder, builder.load(column), stop, step) as first:
                    _tile(builder, count, step, depth, first, *matrices)
                    builder.store(builder.add(first, I64(step)), column)


def _widest_tile(rows: int) -> int:
    """As many columns as keep the tile's sums in registers."""
    if binding.get_host_cpu_features().get("avx512f", False):
        return 64
    return 32 if rows <= 3 else 16


def _tile(builder: Any, rows: int, width: int, depth: Any, column: Any, *matrices: Any) -> None:
    out, out_stride, left, left_stride, right, right_stride, ahead = matrices

    def at(address: Any, element: Any, stride: Any, row: Any, offset: Any) -> Any:
        return _element(builder, address, element, builder.add(builder.mul(row, stride), offset))

    targets = [at(out, F32, out_stride, I64(row), column) for row in range(rows)]
    sums = [cgutils.alloca_once_value(builder, _load(builder, each, width)) for each in targets]
    with _loop(builder, I64(0), depth, 1) as k:
        for line in range(0, width, 32):
            _prefetch(builder, at(ahead, F16, right_stride, k, builder.add(column, I64(line))))
        halves = _load(builder, at(right, F16, right_stride, k, column), width)
        widened = builder.fpext(halves, ir.VectorType(F32, width))
        for row, total in enumerate(sums):
            factor = _splat(builder, builder.load(at(left, F32, left_stride, I64(row), k)), width)
            builder.store(_fma(builder, factor, widened, builder.load(total)), total)
    for target, total in zip(targets, sums, strict=True):
        _store(builder, builder.load(total), target)


@_inlined(types.float32, types.int64, types.int64)
def exponentiate(builder: Any, address: Any, count: Any) -> Any:
    """Replace each of `count` floats by 2^(x - their maximum), and return their sum."""
    top = cgutils.alloca_once_value(builder, _constant(-math.inf))
    total = cgutils.alloca_once_value(builder, _constant(0.0))

    def larger(a: Any, b: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", a, b), a, b)

    with _loop(builder, I64(0), count, LANES) as index:
        scores = _load(builder, _element(builder, address, F32, index), LANES)
        builder.store(larger(scores, builder.load(top)), top)
    maximum = _fold(builder, builder.load(top), larger)
    with _loop(builder, I64(0), count, LANES) as index:
        pointer = _element(builder, address, F32, index)
        weights = _exp2(builder, builder.fsub(_load(builder, pointer, LANES), maximum))
        _store(builder, weights, pointer)
        builder.store(builder.fadd(builder.load(total), weights), total)
    return builder.extract_element(_fold(builder, builder.load(total), builder.fadd), I32(0))


@_inlined(types.float32, types.int64, types.int64)
def sum_of_squares(builder: Any, address: Any, count: Any) -> Any:
    """Of `count` floats, which must be a multiple of NARROWEST_TILE."""
    zeros = ir.VectorType(F32, NARROWEST_TILE)([0.0] * NARROWEST_TILE)
    total = cgutils.alloca_once_value(builder, zeros)
    with _loop(builder, I64(0), count, NARROWEST_TILE) as index:
        values = _load(builder, _element(builder, address, F32, index), NARROWEST_TILE)
        builder.store(_fma(builder, values, values, builder.load(total)), total)
    return builder.extract_element(_fold(builder, builder.load(total), builder.fadd), I32(0))


def _exp2(builder: Any, x: Any) -> Any:
    """2^x for x <= 0, to about 3e-6. Exactly 0 far down, so that masked keys add nothing."""
    # Adding 1.5 * 2^23 rounds to a whole number, which then sits in the low mantissa bits.
    rounder = _constant(1.5 * 2**23 + 127)
    shifted = builder.fadd(x, rounder)
    fraction = builder.fsub(x, builder.fsub(shifted, rounder))
    series = _constant(math.log(2) ** 5 / 120)
    for power in range(4, -1, -1):
        coefficient = _constant(math.log(2) ** power / math.factorial(power))
        series = _fma(builder, series, fraction, coefficient)
    integers = ir.VectorType(I32, LANES)
    exponent = builder.shl(builder.bitcast(shifted, integers), integers([23] * LANES))
    value = builder.fmul(series, builder.bitcast(exponent, x.type))
    return builder.select(builder.fcmp_ordered("<", x, _constant(-80.0)), _constant(0.0), value)


def _fold(builder: Any, vector: Any, combine: Callable[[Any, Any], Any]) -> Any:
    """Combine all lanes pairwise, leaving the result in each."""
    distance = lanes = vector.type.count
    while distance := distance // 2:
        partners = ir.VectorType(I32, lanes)([lane ^ distance for lane in range(lanes)])
        vector = combine(vector, builder.shuffle_vector(vector, vector, partners))
    return vector


@contextmanager
def _loop(builder: Any, start: Any, stop: Any, step: int) -> Iterator[Any]:
    with cgutils.for_range_slice(builder, start, stop, I64(step)) as (index, _):
        yield index


def _constant(value: float) -> Any:
    return ir.VectorType(F32, LANES)([value] * LANES)


def _element(builder: Any, address: Any, element: Any, index: Any) -> Any:
    return builder.gep(builder.inttoptr(address, element.as_pointer()), [index])


def _load(builder: Any, pointer: Any, width: int) -> Any:
    vector = ir.VectorType(pointer.type.pointee, width)
    return builder.load(builder.bitcast(pointer, vector.as_pointer()), align=2)


def _store(builder: Any, vector: Any, pointer: Any) -> None:
    builder.store(vector, builder.bitcast(pointer, vector.type.as_pointer()), align=4)


def _splat(builder: Any, value: Any, width: int) -> Any:
    first = builder.insert_element(ir.VectorType(F32, width)(ir.Undefined), value, I32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(I32, width)([0] * width))


def _fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return _call(builder, f"llvm.fmuladd.v{a.type.count}f32", a.type, [a, b, c])


def _prefetch(builder: Any, pointer: Any) -> None:
    address = builder.bitcast(pointer, cgutils.voidptr_t)
    _call(builder, "llvm.prefetch.p0", ir.VoidType(), [address, I32(0), I32(2), I32(1)])


def _call(builder: Any, name: str, result: Any, values: list[Any]) -> Any:
    signature = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), values)
