"""What the recurrent kernels share: their arguments, their tasks and the causal convolution.

A layer's state divides into *units* that do not depend on one another, and a task advances one
unit through one sequence's tokens. Each float goes through the same operations however the prompt
is chunked. Nothing here checks an index: `recurrence.py` builds every argument.
"""

import ctypes
from typing import Any

import numpy as np
from numba import carray, njit, types

from kvrelay.kernels.llvm import (
    F32,
    I64,
    at,
    constant,
    floats_at,
    fma,
    inlined,
    integers_at,
    load,
    loop,
    pointer_to,
    room_for,
    store,
    variable,
)

OF_A_BATCH = (
    "runs",  # RUN [run]
    "blocks",  # int64: the address of each block of each run's state
    "task_count",  # one for each unit of each run
    "units_in_a_block",
)
_OF_A_MODEL = (
    "units",  # of one layer
    "unit_size",  # in floats
    "channels",  # that are convolved
    "taps",
    "key_size",
    "value_size",
    "value_heads",
    "row_size",
    "out_size",
)
_OF_A_LAYER = (
    "layer",  # its number among the recurrent ones
    "weights",  # float32 [taps, channels], the oldest position's first
    "biases",  # float32 [channels]
    "decay_rates",  # float32 [value_heads]
    "decay_biases",  # float32 [value_heads]
    "rows",  # float32 [token, row_size]
    "out",  # float32 [token, out_size]
)
_INTEGERS = (*OF_A_BATCH, *_OF_A_MODEL, *_OF_A_LAYER)
_OF_A_RUN = (
    "first",  # its first row
    "count",
    "kept",  # how many of its rows the state keeps
    "table_start",  # where its state begins in `blocks`
    "replay_inputs",  # float32 [layer, count - kept, row_size]: a copy of the other rows
)


class RecurrentCall(ctypes.Structure):
    """The arguments of one recurrent layer. Arrays are given by address, and 0 means none."""

    _fields_ = (*((name, ctypes.c_int64) for name in _INTEGERS), ("eps", ctypes.c_double))


CALL = np.dtype(RecurrentCall)  # the same struct, as Numba reads it
RUN = np.dtype([(name, np.int64) for name in _OF_A_RUN])


@njit(inline="always")
def run_unit(arguments: Any, index: int, advance: Any) -> None:
    """`advance(call, unit, state, first, stop)` moves the state at an address on by those rows."""
    call = carray(arguments, 1, CALL)[0]
    number, unit = divmod(index, call.units)
    run = carray(pointer_to(call.runs), number + 1, RUN)[number]
    block, place = divmod(call.layer * call.units + unit, call.units_in_a_block)
    state = integers_at(call.blocks)[run.table_start + block] + 4 * place * call.unit_size
    settled = run.first + run.kept
    advance(call, unit, state, run.first, settled)
    if run.kept < run.count:
        _record(call, run, unit)
        spare = room_for(4 * call.unit_size)
        _copy(call.unit_size, state, spare)
        advance(call, unit, spare, settled, run.first + run.count)


@njit(inline="always")
def _record(call: Any, run: Any, unit: int) -> None:
    """Copy this unit's share of the rows that the state does not keep."""
    size = (run.count - run.kept) * call.row_size
    first, stop = size * unit // call.units, size * (unit + 1) // call.units
    rows = call.rows + 4 * (run.first + run.kept) * call.row_size
    _copy(stop - first, rows + 4 * first, run.replay_inputs + 4 * (call.layer * size + first))


@njit
def _copy(count: int, source: int, target: int) -> None:
    for i in range(count):
        floats_at(target)[i] = floats_at(source)[i]


CHANNELS = 16  # in one vector. Every count of floats is a multiple of it


@inlined(types.void, *[types.int64] * 8)
def convolve(builder: Any, *arguments: Any) -> None:
    """Give each channel its newest value, and set `target` to its weighted sum of the last `taps`.

    Takes (count, taps, newest, history, history_stride, weights, weight_stride, target).
    `history` has the values before, the oldest first.
    """
    count, taps, newest, history, history_stride, weights, weight_stride, target = arguments
    last, before_last = builder.sub(taps, I64(1)), builder.sub(taps, I64(2))
    with loop(builder, I64(0), count, CHANNELS) as first:

        def cell(address: Any, stride: Any, tap: Any) -> Any:
            return at(builder, address, F32, builder.add(builder.mul(tap, stride), first))

        def add(value: Any, tap: Any) -> None:
            weight = load(builder, cell(weights, weight_stride, tap), CHANNELS)
            builder.store(fma(builder, value, weight, builder.load(total)), total)

        total = variable(builder, constant(F32, CHANNELS, 0.0))
        add(load(builder, cell(history, history_stride, I64(0)), CHANNELS), I64(0))
        with loop(builder, I64(1), last, 1) as tap:
            value = load(builder, cell(history, history_stride, tap), CHANNELS)
            add(value, tap)
            store(builder, value, cell(history, history_stride, builder.sub(tap, I64(1))))
        value = load(builder, at(builder, newest, F32, first), CHANNELS)
        add(value, last)
        store(builder, value, cell(history, history_stride, before_last))
        store(builder, builder.load(total), at(builder, target, F32, first))
