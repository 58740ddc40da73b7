"""Kernels on float32 arrays, for what NumPy and BLAS would round differently on each CPU."""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import carray, types
from numpy.typing import NDArray

from kvrelay.kernels.elementary import Doubles
from kvrelay.kernels.llvm import (
    F32,
    at,
    constant,
    cover,
    exp2,
    floats_at,
    fold,
    inlined,
    load,
    pointer_to,
    splat,
    store,
    task,
    variable,
)
from kvrelay.kernels.simd import LANES, NARROWEST_TILE, sum_of_products
from kvrelay.kernels.threads import run_in_turn

Floats = NDArray[np.float32]

RUN = 512
_F64 = ir.DoubleType()
_SOFTMAX = np.dtype(
    [
        *((name, np.int64) for name in ("count", "logits", "weights", "totals")),
        *((name, np.float64) for name in ("top", "sharpness")),
    ]
)


@inlined(types.float64, *[types.int64] * 3, types.float32, types.float32)
def _exponentiate(builder: Any, count: Any, source: Any, target: Any, top: Any, factor: Any) -> Any:
    """target = 2^((source - top) * factor). Returns their sum."""
    totals = {lanes: variable(builder, constant(_F64, lanes, 0.0)) for lanes in (LANES, 1)}

    def emit(first: Any, lanes: int) -> None:
        x = load(builder, at(builder, source, F32, first), lanes)
        x = builder.fmul(builder.fsub(x, splat(builder, top, lanes)), splat(builder, factor, lanes))
        store(builder, weights := exp2(builder, x, degree=7), at(builder, target, F32, first))
        total = builder.load(totals[lanes])
        builder.store(builder.fadd(total, builder.fpext(weights, total.type)), totals[lanes])

    cover(builder, count, (LANES, 1), emit)
    return builder.fadd(*(fold(builder, builder.load(it), builder.fadd) for it in totals.values()))


@task
def _weigh(arguments: Any, _: int) -> None:
    call = carray(arguments, 1, _SOFTMAX)[0]
    factor = call.sharpness * math.log2(math.e)
    totals, total = carray(pointer_to(call.totals), -(-call.count // RUN), np.float64), 0.0
    for run in range(len(totals)):
        source, target = call.logits + 4 * RUN * run, call.weights + 4 * RUN * run
        total += _exponentiate(min(RUN, call.count - RUN * run), source, target, call.top, factor)
        totals[run] = total


def softmax_weights(logits: Floats, sharpness: float = 1.0) -> tuple[Floats, Doubles]:
    """exp((logits - their greatest) * sharpness), or 0 if under 2^-80, and their running totals.

    Those are the sums up to the end of each RUN of weights, so the last is the sum of them all.
    """
    logits = np.ascontiguousarray(logits, np.float32)
    weights, totals = np.empty_like(logits), np.empty(-(-len(logits) // RUN))
    addresses = (each.ctypes.data for each in (logits, weights, totals))
    call = np.array([(len(logits), *addresses, logits.max(), sharpness)], _SOFTMAX)
    run_in_turn(_weigh.address, call.ctypes.data, 1)
    return weights, totals


@task
def _multiply(arguments: Any, _: int) -> None:
    count, outputs, width, rows, weight, out = carray(arguments, 6, np.int64)
    for output in range(outputs):
        for row in range(count):
            left, right = rows + 4 * row * width, weight + 4 * output * width
            floats_at(out)[row * outputs + output] = sum_of_products(left, right, width)


def linear(rows: Floats, weight: Floats) -> Floats:
    """rows[count, inputs] @ weight[outputs, inputs].T, with each sum in one order."""
    if rows.shape[1] != weight.shape[1]:
        raise ValueError(f"a matrix of shape {weight.shape} cannot take rows of {rows.shape}")
    if missing := -rows.shape[1] % NARROWEST_TILE:
        rows, weight = (np.pad(each, ((0, 0), (0, missing))) for each in (rows, weight))
    out = np.empty((len(rows), len(weight)), np.float32)
    held = [*(np.ascontiguousarray(each, np.float32) for each in (rows, weight)), out]
    call = np.array([*out.shape, rows.shape[1], *(each.ctypes.data for each in held)], np.int64)
    run_in_turn(_multiply.address, call.ctypes.data, 1)
    return out
