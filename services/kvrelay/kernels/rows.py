"""The pass over a row between two matmuls: norm, activation, gain, Hadamard and quantization.

Rows are padded with zeros to whole K blocks. Nothing here checks an index: `builder.py` builds
every argument.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from llvmlite import ir
from numba import carray, types

from kvrelay.kernels.isa import ISA
from kvrelay.kernels.llvm import (
    F32,
    I8,
    I32,
    I64,
    at,
    butterfly,
    by_sigmoid,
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
    most,
    room_for,
    rounded,
    splat,
    store,
    task,
    variable,
)
from kvrelay.kernels.low_rank_kernel import prefetch_down, project_down
from kvrelay.kernels.matmul import MR, READS_GROUP_SUMS
from kvrelay.kernels.packed import GROUP, K_BLOCK
from kvrelay.kernels.program import (
    COUNT,
    GROUP_SUMS,
    QUANTIZED,
    ROW_SCALES,
    ROW_SUMS,
    STEP,
    row_address,
)
from kvrelay.kernels.simd import sigmoid, sum_of_products

# The numbers a, b, p, q and r of sigmoid(a x + b x^3) (p x + q) + r.
Activation = tuple[float, float, float, float, float]
ACTIVATIONS: Mapping[str, Activation] = {
    "silu": (1, 0, 1, 0, 0),
    "quick_gelu": (1.702, 0, 1, 0, 0),
    "gelu_pytorch_tanh": (math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi), 1, 0, 0),
    "gelu": (1.5976, 0.070566, 1, 0, 0),  # Page's (1977) fit to the normal CDF, good to 1.4e-4
}


def soft_cap(cap: float) -> Activation:
    """cap * tanh(x / cap)."""
    return 2 / cap, 0, 0, 2 * cap, -cap


@inlined(types.void, *[types.int64] * 8, types.float32)
def transform(builder: Any, *arguments: Any) -> None:
    """target = hadamard(activation(source) * times * gain * factor + plus).

    Takes (width, source, activation, times, gain, plus, hadamard, target, factor), with 0 for a
    part to leave out. `activation` points at an `Activation`. `hadamard` is the size of the matrix,
    whose 1 / sqrt(size) belongs in `factor`.
    """
    width, source, activation, times, gain, plus, hadamard, target, factor = arguments
    # In a loop of its own, since the CPU cannot overlap the turns of a longer one.
    with _if_above(builder, activation, 0):
        numbers = [builder.load(at(builder, activation, F32, index)) for index in range(5)]
        with loop(builder, I64(0), width, K_BLOCK) as index:
            x = load(builder, at(builder, source, F32, index), K_BLOCK)
            store(builder, _activated(builder, x, numbers), at(builder, target, F32, index))
    source = builder.select(builder.icmp_unsigned(">", activation, I64(0)), target, source)
    with loop(builder, I64(0), width, K_BLOCK) as index:

        def read(address: Any) -> Any:
            return load(builder, at(builder, address, F32, index), K_BLOCK)

        value = variable(builder, read(source))
        for address in times, gain:
            with _if_above(builder, address, 0):
                builder.store(builder.fmul(builder.load(value), read(address)), value)
        builder.store(builder.fmul(builder.load(value), splat(builder, factor, K_BLOCK)), value)
        with _if_above(builder, plus, 0):
            builder.store(builder.fadd(builder.load(value), read(plus)), value)
        for distance in (1 << power for power in range(K_BLOCK.bit_length() - 1)):
            with _if_above(builder, hadamard, distance):
                builder.store(butterfly(builder, builder.load(value), distance), value)
        store(builder, builder.load(value), at(builder, target, F32, index))


@inlined(types.float32, *[types.int64] * 6)
def quantize(builder: Any, *arguments: Any) -> Any:
    """Quantize a row to int8, as (byte + shift) * scale, in a tile of `rows`. Returns the scale.

    Takes (width, source, rows, tile, group_sums, shift_and_sum). The addresses are the row's own,
    and the last is of two int32: the shift, and the sum of every byte + shift. If the instruction
    set has an `input_offset`, the shift makes the bytes unsigned.
    """
    width, source, rows, tile, group_sums, shift_and_sum = arguments
    low, high = _extremes(builder, width, source)
    # 254 steps, since rounding the two ends can make them 255.
    scale = builder.fadd(builder.fdiv(builder.fsub(high, low), F32(254)), F32(1e-30))
    factor = splat(builder, builder.fdiv(F32(1), scale), GROUP)
    top = rounded(builder, splat(builder, high, GROUP), factor)
    shift = builder.sub(top, like(top, 127 + ISA.input_offset))
    total = variable(builder, constant(I32, GROUP, 0))
    with loop(builder, I64(0), width, GROUP) as index:
        whole = rounded(builder, load(builder, at(builder, source, F32, index), GROUP), factor)
        builder.store(builder.add(builder.load(total), whole), total)
        small, place = builder.sub(whole, shift), builder.mul(index, rows)
        store(builder, builder.trunc(small, ir.VectorType(I8, GROUP)), at(builder, tile, I8, place))
        if READS_GROUP_SUMS:
            target = at(builder, group_sums, I32, builder.udiv(place, I64(GROUP)))
            builder.store(fold(builder, small, builder.add), target)
    builder.store(builder.extract_element(shift, I32(0)), at(builder, shift_and_sum, I32, 0))
    summed = fold(builder, builder.load(total), builder.add)
    builder.store(summed, at(builder, shift_and_sum, I32, 1))
    return scale


@inlined(types.float32, types.int64, types.int64)
def _make_whole(builder: Any, width: Any, row: Any) -> Any:
    """Round a row to whole numbers that, with zero, span 255. Returns their scale."""
    low, high = _extremes(builder, width, row)
    scale = builder.fadd(builder.fdiv(builder.fsub(high, low), F32(255)), F32(1e-30))
    factor = splat(builder, builder.fdiv(F32(1), scale), GROUP)
    top = rounded(builder, splat(builder, high, GROUP), factor)
    bottom = builder.sub(top, like(top, 255))
    # The least value could round to a neighbour of `bottom`, so it is set. A zero stays one.
    least = splat(builder, builder.fneg(larger(builder, builder.fneg(low), F32(1e-45))), GROUP)
    with loop(builder, I64(0), width, GROUP) as index:
        x = load(builder, place := at(builder, row, F32, index), GROUP)
        whole = most(builder, "smax", rounded(builder, x, factor), bottom)
        whole = builder.select(builder.fcmp_ordered("<=", x, least), bottom, whole)
        store(builder, builder.sitofp(whole, x.type), place)
    return scale


@inlined(types.void, *[types.int64] * 4, types.float32)
def _scale(builder: Any, width: Any, source: Any, biases: Any, target: Any, factor: Any) -> None:
    with loop(builder, I64(0), width, GROUP) as index:
        x, bias = (load(builder, at(builder, it, F32, index), GROUP) for it in (source, biases))
        scaled = fma(builder, x, splat(builder, factor, GROUP), bias)
        store(builder, scaled, at(builder, target, F32, index))


@inlined(types.float32, *[types.int64] * 3, types.float32)
def _centre(builder: Any, width: Any, source: Any, target: Any, count: Any) -> Any:
    """target = source - its mean, where `count` values are no padding. Returns their variance."""
    sums, squares = (variable(builder, constant(F32, K_BLOCK, 0.0)) for _ in range(2))
    with loop(builder, I64(0), width, K_BLOCK) as index:
        x = load(builder, at(builder, source, F32, index), K_BLOCK)
        builder.store(builder.fadd(builder.load(sums), x), sums)
    mean = builder.fdiv(fold(builder, builder.load(sums), builder.fadd), count)
    with loop(builder, I64(0), width, K_BLOCK) as index:
        x = load(builder, at(builder, source, F32, index), K_BLOCK)
        centred = builder.fsub(x, splat(builder, mean, K_BLOCK))
        store(builder, centred, at(builder, target, F32, index))
        # The sum of x (x - mean) is that of (x - mean)^2, and padding adds nothing to it.
        builder.store(fma(builder, x, centred, builder.load(squares)), squares)
    variance = builder.fdiv(fold(builder, builder.load(squares), builder.fadd), count)
    return larger(builder, variance, F32(0))


@inlined(types.void, types.int64, types.int64, types.float32)
def subtract_rounded(builder: Any, width: Any, row: Any, scale: Any) -> None:
    """Leave in a row what `quantize` lost of it, given the scale that it chose."""
    factor = splat(builder, builder.fdiv(F32(1), scale), GROUP)
    with loop(builder, I64(0), width, GROUP) as index:
        x = load(builder, at(builder, row, F32, index), GROUP)
        whole = builder.sitofp(rounded(builder, x, factor), x.type)
        left = fma(builder, whole, splat(builder, builder.fneg(scale), GROUP), x)
        store(builder, left, at(builder, row, F32, index))


def _extremes(builder: Any, width: Any, source: Any) -> list[Any]:
    """The least and the greatest of a row and zero. Compared as integers, so no NaN is lost."""
    starts = {"umax": -(2**31), "smax": 0}  # the bits of -0.0 and 0.0
    found = {how: variable(builder, constant(I32, K_BLOCK, bits)) for how, bits in starts.items()}
    with loop(builder, I64(0), width, K_BLOCK) as index:
        bits = load(builder, at(builder, source, I32, index), K_BLOCK)
        for how, best in found.items():
            builder.store(most(builder, how, builder.load(best), bits), best)
    return [
        builder.bitcast(fold(builder, builder.load(best), partial(most, builder, how)), F32)
        for how, best in found.items()
    ]


@contextmanager
def _if_above(builder: Any, value: Any, least: int) -> Iterator[None]:
    with builder.if_then(builder.icmp_unsigned(">", value, I64(least))):
        yield


def _activated(builder: Any, x: Any, numbers: list[Any]) -> Any:
    a, b, p, q, r = (splat(builder, number, K_BLOCK) for number in numbers)
    inner = builder.fmul(x, fma(builder, builder.fmul(x, x), b, a))
    return builder.fadd(by_sigmoid(builder, fma(builder, x, p, q), inner), r)


@task
def transform_row(arguments: Any, row: int) -> None:
    step = carray(arguments, 1, STEP)[0]
    frame, width = integers_at(step.frame), step.width
    if step.low_rank:
        prefetch_down(step, frame, row)
    source = row_address(frame, step.source, row, width)
    times = row_address(frame, step.times, row, width)
    plus = step.shift or row_address(frame, step.plus, row, width)
    target = room_for(4 * width) if step.quantizes else row_address(frame, step.target, row, width)
    factor = 1 / math.sqrt(max(step.hadamard, 1))
    if step.scaled_by:
        scale = floats_at(row_address(frame, step.scaled_by, row, K_BLOCK))[0]
        _scale(width, source, step.biases, target, scale)
        source = target
    if step.centres:
        factor /= math.sqrt(_centre(width, source, target, step.norm) + step.eps)
        source = target
    elif step.norm:
        factor /= math.sqrt(sum_of_products(source, source, width) / step.norm + step.eps)
    if step.gate:
        by = row_address(frame, step.gated_by, row, width)
        factor *= sigmoid(sum_of_products(by, step.gate, width))
    activation, gain = step.activation, step.gain
    transform(width, source, activation, times, gain, plus, step.hadamard, target, factor)
    if step.whole_scales:
        scales = floats_at(row_address(frame, step.whole_scales, row, K_BLOCK))
        scales[0] = _make_whole(width, target)
    if step.quantizes:
        member = row % MR
        first = row - member
        tile = frame[QUANTIZED] + first * width + member * GROUP
        group_sums = frame[GROUP_SUMS] + 4 * (first * width // GROUP + member)
        rows = min(MR, integers_at(frame[COUNT])[0] - first)
        scale = quantize(width, target, rows, tile, group_sums, frame[ROW_SUMS] + 8 * row)
        if step.remainder:
            subtract_rounded(width, target, scale)
            scale = quantize(width, target, rows, tile, group_sums, frame[ROW_SUMS] + 8 * row)
        floats_at(frame[ROW_SCALES])[row] = scale
        if step.low_rank:
            project_down(step, frame, row, tile, rows)
