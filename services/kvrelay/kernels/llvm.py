"""Helpers for writing LLVM vector code that Numba functions can call.

Numba has no float16, and vectorises only when it sees fit. When the vector code is written out,
each result is one fixed chain of operations, whichever tile it falls in. That is what makes a row
independent of its batch. Pointers are passed as integer addresses.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from kvrelay.kernels.cpu import is_zen, require_half_floats
from kvrelay.kernels.kernel_cache import CachedCallback

F16, F32 = ir.HalfType(), ir.FloatType()
I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
CACHE_LINE = 64
# Adding this rounds a float to a whole number, which then sits in the low mantissa bits.
ROUNDER = 1.5 * 2**23


def task(function: Callable[[Any, int], None]) -> Any:
    """Compile a C callback for a `ParallelFor`, or load it from the kernel cache."""
    require_half_floats()
    signature = (types.voidptr, types.intp), types.void
    return CachedCallback(function, signature, {"error_model": "numpy"})


def inlined(result: Any, *parameters: Any) -> Callable[[Callable[..., Any]], Any]:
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


@inlined(types.CPointer(types.float32), types.int64)
def floats_at(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, F32.as_pointer())


@inlined(types.CPointer(types.int64), types.int64)
def integers_at(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, I64.as_pointer())


@inlined(types.voidptr, types.int64)
def pointer_to(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, cgutils.voidptr_t)


@inlined(types.int64, types.int64)
def room_for(builder: Any, size: Any) -> Any:
    """The address of so many bytes on the stack, which last until the calling function returns."""
    room = builder.alloca(I8, size)
    room.align = CACHE_LINE
    return builder.ptrtoint(room, I64)


@inlined(types.int64, types.int64, types.int64)
def atomic_add(builder: Any, address: Any, amount: Any) -> Any:
    """Add to an int64, and return what it was."""
    return builder.atomic_rmw("add", at(builder, address, I64, 0), amount, "acq_rel")


@contextmanager
def loop(builder: Any, start: Any, stop: Any, step: Any) -> Iterator[Any]:
    step = I64(step) if isinstance(step, int) else step
    with cgutils.for_range_slice(builder, start, stop, step) as (index, _):
        yield index


def cover(
    builder: Any, width: Any, steps: tuple[int, ...], emit: Callable[[Any, int], None]
) -> None:
    """Emit code for (first, step) over a width, in the longest of the steps that still fits."""
    done = variable(builder, I64(0))
    for step in steps:
        with loop(builder, builder.load(done), builder.sub(width, I64(step - 1)), step) as first:
            emit(first, step)
            builder.store(builder.add(first, I64(step)), done)


def moved(builder: Any, address: Any, index: Any, step: Any) -> Any:
    return builder.add(address, builder.mul(index, I64(step) if isinstance(step, int) else step))


def variable(builder: Any, value: Any) -> Any:
    return cgutils.alloca_once_value(builder, value)


def constant(element: Any, lanes: int, value: float) -> Any:
    return ir.VectorType(element, lanes)([value] * lanes)


def like(vector: Any, value: float) -> Any:
    return constant(vector.type.element, vector.type.count, value)


def at(builder: Any, address: Any, element: Any, index: Any) -> Any:
    index = I64(index) if isinstance(index, int) else index
    return builder.gep(builder.inttoptr(address, element.as_pointer()), [index])


def load(builder: Any, pointer: Any, lanes: int) -> Any:
    vector = ir.VectorType(pointer.type.pointee, lanes)
    return builder.load(builder.bitcast(pointer, vector.as_pointer()), align=1)


def store(builder: Any, vector: Any, pointer: Any) -> None:
    builder.store(vector, builder.bitcast(pointer, vector.type.as_pointer()), align=1)


def viewed(builder: Any, vector: Any, element: Any) -> Any:
    """The same bits, as lanes of another type."""

    def bits(kind: Any) -> int:
        return {F16: 16, F32: 32}.get(kind) or kind.width

    lanes = vector.type.count * bits(vector.type.element) // bits(element)
    return builder.bitcast(vector, ir.VectorType(element, lanes))


def picked(builder: Any, vector: Any, lanes: list[int], second: Any = None) -> Any:
    """The given lanes of a vector, or of two laid end to end."""
    indices = ir.VectorType(I32, len(lanes))(lanes)
    return builder.shuffle_vector(vector, vector if second is None else second, indices)


def joined(builder: Any, vectors: list[Any]) -> Any:
    """Vectors laid end to end. Their number is a power of two."""
    while len(vectors) > 1:
        lanes, pairs = [*range(2 * vectors[0].type.count)], zip(*[iter(vectors)] * 2, strict=True)
        vectors = [picked(builder, first, lanes, second) for first, second in pairs]
    return vectors[0]


def splat(builder: Any, value: Any, lanes: int) -> Any:
    first = builder.insert_element(ir.VectorType(value.type, lanes)(ir.Undefined), value, I32(0))
    return picked(builder, first, [0] * lanes)


def fold(builder: Any, vector: Any, combine: Callable[[Any, Any], Any]) -> Any:
    """Reduce a vector to one value, by combining its low half with its high half."""
    while half := vector.type.count // 2:
        low, high = (picked(builder, vector, [*range(at, at + half)]) for at in (0, half))
        vector = combine(low, high)
    return builder.extract_element(vector, I32(0))


def fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return call(builder, f"llvm.fmuladd.v{a.type.count}f32", a.type, [a, b, c])


def vector_call(builder: Any, name: str, x: Any) -> Any:
    """One of LLVM's functions of floats, such as "sqrt"."""
    return call(builder, f"llvm.{name}.v{x.type.count}f32", x.type, [x])


def larger(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def most(builder: Any, how: str, a: Any, b: Any) -> Any:
    """`how` is "smax" or "umax", for int32 lanes."""
    return call(builder, f"llvm.{how}.v{a.type.count}i32", a.type, [a, b])


def rounded(builder: Any, values: Any, factor: Any) -> Any:
    """values * factor, as the nearest int32."""
    rounder = like(values, ROUNDER)
    shifted = fma(builder, values, factor, rounder)
    return builder.sub(viewed(builder, shifted, I32), viewed(builder, rounder, I32))


def butterfly(builder: Any, x: Any, distance: int) -> Any:
    """One round of the fast Hadamard transform."""
    lanes = range(x.type.count)
    signs = x.type([-1.0 if lane & distance else 1.0 for lane in lanes])
    return fma(builder, x, signs, picked(builder, x, [lane ^ distance for lane in lanes]))


def exp2(builder: Any, x: Any, degree: int = 5) -> Any:
    """2^x for x below 127, to 3e-6, or 8e-4 at degree 3. It is exactly 1 at 0, and 0 below -80."""
    rounder = like(x, ROUNDER + 127)
    shifted = builder.fadd(x, rounder)
    fraction = builder.fsub(x, builder.fsub(shifted, rounder))
    terms = [like(x, math.log(2) ** power / math.factorial(power)) for power in range(degree + 1)]
    series = terms.pop()
    for term in reversed(terms):
        series = fma(builder, series, fraction, term)
    whole = viewed(builder, shifted, I32)
    value = builder.fmul(series, builder.bitcast(builder.shl(whole, like(whole, 23)), x.type))
    return builder.select(builder.fcmp_ordered("<", x, like(x, -80.0)), like(x, 0.0), value)


def by_sigmoid(builder: Any, top: Any, x: Any) -> Any:
    """top / (1 + e^-x)."""
    power = builder.fmul(larger(builder, x, like(x, -80.0)), like(x, -math.log2(math.e)))
    return builder.fdiv(top, builder.fadd(exp2(builder, power), like(x, 1.0)))


def prefetch(builder: Any, pointer: Any) -> None:
    """Prefetch a cache line: into L1 on AMD's Zen, which is up to a tenth faster, or else L2."""
    level = I32(3 if is_zen() else 2)
    address = builder.bitcast(pointer, cgutils.voidptr_t)
    call(builder, "llvm.prefetch.p0", ir.VoidType(), [address, I32(0), level, I32(1)])


def call(builder: Any, name: str, result: Any, values: list[Any]) -> Any:
    signature = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), values)
