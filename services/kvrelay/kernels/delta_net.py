"""Gated DeltaNet (Yang et al. 2024), computed token by token.

The paper's chunked form would round differently for each way of chunking a prompt. A unit of the
state is one key head with its value heads. It holds the convolution's history as
[taps - 1, query + key + values], and then each value head's matrix as [strip, key_size, 32].
Columns do not depend on one another, so a strip stays in L1 for many tokens.
"""

import math
from typing import Any

import numpy as np
from numba import njit, types

from kvrelay.core.layers import STATE_COLUMNS
from kvrelay.kernels.llvm import (
    F32,
    I64,
    at,
    by_sigmoid,
    constant,
    floats_at,
    fma,
    inlined,
    load,
    loop,
    room_for,
    splat,
    store,
    task,
    variable,
)
from kvrelay.kernels.recurrent_kernel import CHANNELS, convolve, run_unit
from kvrelay.kernels.simd import exp, scale, sigmoid, sum_of_products

_TOKENS_AT_ONCE = 16
_LENGTH_EPS = 1e-6
_LEAST_DECAY = 1e-20  # less counts as 0, since subnormal floats are slow


@inlined(types.void, *[types.int64] * 2)
def _silu(builder: Any, count: Any, target: Any) -> None:
    with loop(builder, I64(0), count, CHANNELS) as first:
        values = load(builder, place := at(builder, target, F32, first), CHANNELS)
        store(builder, by_sigmoid(builder, values, values), place)


@inlined(types.void, *[types.int64] * 3, types.float32)
def _times_silu(builder: Any, count: Any, target: Any, gates: Any, factor: Any) -> None:
    with loop(builder, I64(0), count, CHANNELS) as first:
        values = load(builder, place := at(builder, target, F32, first), CHANNELS)
        gate = load(builder, at(builder, gates, F32, first), CHANNELS)
        scaled = builder.fmul(values, splat(builder, factor, CHANNELS))
        store(builder, builder.fmul(scaled, by_sigmoid(builder, gate, gate)), place)


@inlined(types.void, *[types.int64] * 4)
def _recall(builder: Any, depth: Any, strip: Any, key: Any, recalled: Any) -> None:
    """recalled = key @ strip, for a strip of [depth, STATE_COLUMNS]."""
    total = _sum(builder)
    with loop(builder, I64(0), depth, 1) as row:
        _add(builder, total, _columns(builder, strip, row), _factor(builder, key, row))
    store(builder, builder.load(total), at(builder, recalled, F32, 0))


@inlined(types.void, *[types.int64] * 8, types.float32, types.float32)
def _delta_rule(builder: Any, *arguments: Any) -> None:
    """One token of the delta rule, in one pass over a strip.

    Takes (depth, strip, query, key, value, next_key, recalled, out, decay, rate). The strip decays,
    and what it gives for the key moves towards the value. `recalled` is `_recall` for this key
    before, and for the next one after. `out` is what the new strip gives for the query.
    """
    depth, strip, query, key, value, next_key, recalled, out, decay, rate = arguments
    decay, rate = (splat(builder, each, STATE_COLUMNS) for each in (decay, rate))
    known = builder.fmul(_columns(builder, recalled, I64(0)), decay)
    change = builder.fmul(builder.fsub(_columns(builder, value, I64(0)), known), rate)
    read, ahead = _sum(builder), _sum(builder)
    with loop(builder, I64(0), depth, 1) as row:
        decayed = builder.fmul(_columns(builder, strip, row), decay)
        written = fma(builder, _factor(builder, key, row), change, decayed)
        store(builder, written, at(builder, strip, F32, builder.mul(row, I64(STATE_COLUMNS))))
        _add(builder, read, written, _factor(builder, query, row))
        _add(builder, ahead, written, _factor(builder, next_key, row))
    store(builder, builder.load(read), at(builder, out, F32, 0))
    store(builder, builder.load(ahead), at(builder, recalled, F32, 0))


def _sum(builder: Any) -> Any:
    return variable(builder, constant(F32, STATE_COLUMNS, 0.0))


def _add(builder: Any, total: Any, columns: Any, factor: Any) -> None:
    builder.store(fma(builder, columns, factor, builder.load(total)), total)


def _columns(builder: Any, strip: Any, row: Any) -> Any:
    place = at(builder, strip, F32, builder.mul(row, I64(STATE_COLUMNS)))
    return load(builder, place, STATE_COLUMNS)


def _factor(builder: Any, vector: Any, row: Any) -> Any:
    return splat(builder, builder.load(at(builder, vector, F32, row)), STATE_COLUMNS)


@njit(error_model="numpy")
def _prepare(call: Any, unit: int, history: int, token: int, target: int) -> None:
    """Write a token's convolved and normalised query, key and values side by side."""
    size, values = call.key_size, call.out_size // call.units
    width, row = 2 * size + values, call.rows + 4 * token * call.row_size
    for part in range(3):
        count = size if part < 2 else values
        there, here = 4 * (part * call.units * size + unit * count), 4 * part * size
        newest, weights, result = row + there, call.weights + there, target + here
        convolve(count, call.taps, newest, history + here, width, weights, call.channels, result)
    _silu(width, target)
    for part in range(2):
        vector = target + 4 * part * size
        squared = (sum_of_products(vector, vector, size) + _LENGTH_EPS) * (1 if part else size)
        scale(size, vector, vector, np.float32(1 / math.sqrt(squared)))


@njit(inline="always")
def _log1p(x: float) -> float:
    """For x from 0 to 1, as the series of 2 atanh(x / (2 + x)). It is good to 1e-8."""
    ratio, series = x / (2.0 + x), 0.0
    for odd in range(15, 0, -2):
        series = series * ratio * ratio + 2.0 / odd
    return series * ratio


@njit(inline="always")
def _decay_and_rate(call: Any, head: int, token: int) -> tuple[float, float]:
    rates = floats_at(call.rows + 4 * (token * call.row_size + call.channels + call.out_size))
    x = np.float64(rates[call.value_heads + head]) + floats_at(call.decay_biases)[head]
    softplus = max(x, 0.0) + _log1p(exp(-abs(x)))
    decay = exp(-floats_at(call.decay_rates)[head] * softplus)
    return 0.0 if decay < _LEAST_DECAY else decay, sigmoid(rates[head])


@njit(error_model="numpy")
def _run_head(
    call: Any, head: int, matrix: int, first: int, count: int, keys: int, values: int, step: int
) -> None:
    """`keys` and `values` are the first token's, and the next one's are `step` bytes on."""
    depth, size = call.key_size, call.value_size
    factors, recalled = floats_at(room_for(8 * count)), room_for(4 * STATE_COLUMNS)
    for token in range(count):
        factors[2 * token], factors[2 * token + 1] = _decay_and_rate(call, head, first + token)
    results = call.out + 4 * (first * call.out_size + head * size)
    for column in range(0, size, STATE_COLUMNS):
        strip = matrix + 4 * column * depth
        _recall(depth, strip, keys, recalled)
        for token in range(count):
            key, value = keys + token * step, values + token * step + 4 * column
            query, following = key - 4 * depth, keys + min(token + 1, count - 1) * step
            out = results + 4 * (token * call.out_size + column)
            decay, rate = factors[2 * token], factors[2 * token + 1]
            _delta_rule(depth, strip, query, key, value, following, recalled, out, decay, rate)
    for token in range(count):
        out = results + 4 * token * call.out_size
        gates = call.rows + 4 * ((first + token) * call.row_size + call.channels + head * size)
        factor = 1 / math.sqrt(sum_of_products(out, out, size) / size + call.eps)
        _times_silu(size, out, gates, np.float32(factor))


@njit(error_model="numpy")
def _advance(call: Any, unit: int, state: int, start: int, stop: int) -> None:
    depth, size, heads = call.key_size, call.value_size, call.value_heads // call.units
    step = 4 * (2 * depth + heads * size)
    prepared = room_for(_TOKENS_AT_ONCE * step)
    for first in range(start, stop, _TOKENS_AT_ONCE):
        count = min(_TOKENS_AT_ONCE, stop - first)
        for token in range(count):
            _prepare(call, unit, state, first + token, prepared + token * step)
        for member in range(heads):
            matrix = state + (call.taps - 1) * step + 4 * member * depth * size
            keys, values = prepared + 4 * depth, prepared + 4 * (2 * depth + member * size)
            _run_head(call, unit * heads + member, matrix, first, count, keys, values, step)


@task
def mix(arguments: Any, index: int) -> None:
    run_unit(arguments, index, _advance)
