"""A routed MLP's grouped matmuls, which read only the experts that `router_kernel.py` chose.

Rows are not gathered. Each is quantized once into a *record*, and the microkernel is given the
addresses of a tile's records. A record has the row's bytes, an int32 sum for each group of them,
and at its end the row's shift, sum and scale. Nothing here checks an index: `experts.py` builds
every argument.
"""

import math
from typing import Any

import numpy as np
from numba import njit, types

from kvrelay.kernels.llvm import (
    CACHE_LINE,
    F32,
    I64,
    at,
    constant,
    floats_at,
    inlined,
    integers_at,
    larger,
    like,
    load,
    loop,
    room_for,
    splat,
    store,
    task,
    variable,
)
from kvrelay.kernels.matmul import (
    MR,
    WIDE_BLOCK,
    dequantize,
    multiply_records,
    prepared_panel,
    sum_bytes,
)
from kvrelay.kernels.packed import GROUP, K_BLOCK, NR
from kvrelay.kernels.program import ROWS_PER_TASK, row_address
from kvrelay.kernels.router_kernel import GROUP_FIELDS, call_of, choose
from kvrelay.kernels.rows import quantize, subtract_rounded, transform

_PAIR = K_BLOCK // NR  # panels
_ROW_BYTES = 4 * K_BLOCK
_NUMBERS_BYTES = 12


@njit(inline="always")
def record_bytes(width: int) -> int:
    size = width + 4 * width // GROUP + _NUMBERS_BYTES
    return size + -size % CACHE_LINE


@njit(inline="always")
def _numbers_at(width: int) -> int:
    return record_bytes(width) - _NUMBERS_BYTES


@njit(inline="always")
def _write_records(width: int, row: int, records: int, terms: int) -> None:
    """With two terms, `row` is left with its remainder."""
    for term in range(terms):
        record = records + term * record_bytes(width)
        numbers = record + _numbers_at(width)
        scale = floats_at(numbers)[2] = quantize(width, row, 1, record, record + width, numbers)
        if term + 1 < terms:
            subtract_rounded(width, row, scale)


@inlined(types.void, *[types.int64] * 4)
def _copy(builder: Any, count: Any, source: Any, plus: Any, target: Any) -> None:
    """target = source + plus, where either of those may be 0 for none."""
    with loop(builder, I64(0), count, NR) as first:
        total = variable(builder, constant(F32, NR, 0.0))
        for address in source, plus:
            with builder.if_then(builder.icmp_signed("!=", address, I64(0))):
                values = load(builder, at(builder, address, F32, first), NR)
                builder.store(builder.fadd(builder.load(total), values), total)
        store(builder, builder.load(total), at(builder, target, F32, first))


@inlined(types.void, *[types.int64] * 3, types.float32)
def _clamp(builder: Any, count: Any, gate: Any, up: Any, limit: Any) -> None:
    """gate = min(gate, limit), and up = clamp(up, -limit, limit) + 1. A NaN stays one."""
    least = splat(builder, builder.fneg(limit), NR)

    def capped(x: Any) -> Any:
        return builder.fneg(larger(builder, least, builder.fneg(x)))

    with loop(builder, I64(0), count, NR) as first:
        gates, ups = (at(builder, each, F32, first) for each in (gate, up))
        store(builder, capped(load(builder, gates, NR)), gates)
        clamped = capped(larger(builder, least, load(builder, ups, NR)))
        store(builder, builder.fadd(clamped, like(clamped, 1.0)), ups)


@njit(inline="always")
def _panel(call: Any, expert: int, index: int) -> int:
    """A panel's number among those of all experts."""
    return expert * (2 * call.size + call.hidden) // NR + index


@njit(inline="always")
def _kind(call: Any, panel: int, width: int) -> int:
    starts = integers_at(call.starts)
    return 8 if starts[panel + 1] - starts[panel] == width // K_BLOCK * WIDE_BLOCK else call.narrow


@njit(inline="always")
def _group(call: Any, index: int) -> tuple[int, int, int]:
    fields = integers_at(call.groups + 8 * (1 + GROUP_FIELDS * index))
    return fields[0], fields[1], fields[2]


@njit(error_model="numpy")
def _multiply(
    call: Any,
    panel: int,
    following: int,
    width: int,
    records: int,
    count: int,
    outs: int,
    offset: int,
    weights: int,
) -> None:
    """Multiply `count` slots by a panel, and prefetch the panel `following`.

    `records` and `outs` hold the addresses of their records, and of their results less `offset`.
    With `weights`, each result is multiplied by its own, and added to what is there.
    """
    starts, k_blocks, terms = integers_at(call.starts), width // K_BLOCK, call.terms
    count *= terms
    kind, data, ahead, ahead_step = prepared_panel(
        _kind(call, panel, width),
        k_blocks,
        call.data + starts[panel],
        starts[panel + 1] - starts[panel],
        call.data + starts[following],
        count,
    )
    column, sums = 4 * panel * NR, room_for(4 * MR * NR)
    byte_sums, scales, biases = call.byte_sums + column, call.scales + column, call.biases + column
    for first in range(0, count, MR):
        rows = min(MR, count - first)
        multiply_records(
            kind, rows, k_blocks, data, records + 8 * first, 0, sums, ahead, ahead_step
        )
        ahead += ahead_step * k_blocks
        for row in range(first, first + rows):
            slot, is_remainder = row >> (terms - 1), row & (terms - 1)
            numbers = integers_at(records)[row] + _numbers_at(width)
            weight = floats_at(weights)[slot] if weights else np.float32(1)
            out, own = integers_at(outs)[slot] + offset, sums + 4 * NR * (row - first)
            plus = out if weights or is_remainder else 0
            factor = floats_at(numbers)[2] * weight
            share = np.float32(0) if is_remainder else weight
            dequantize(own, byte_sums, numbers, scales, biases, plus, out, factor, share)


@task
def sum_expert_panel(arguments: Any, panel: int) -> None:
    """Fill in a panel's part of `byte_sums`, once, as the weights are loaded."""
    call = call_of(arguments)[1]
    width = call.hidden if panel % _panel(call, 1, 0) < 2 * call.size // NR else call.size
    data = call.data + integers_at(call.starts)[panel]
    sum_bytes(_kind(call, panel, width), width // K_BLOCK, data, call.byte_sums + 4 * panel * NR)


@task
def choose_and_quantize(arguments: Any, row: int) -> None:
    step, call, frame, _ = call_of(arguments)
    choose(call, row)
    records = call.inputs + row * call.terms * record_bytes(call.hidden)
    source = row_address(frame, step.source, row, call.hidden)
    _write_records(call.hidden, source, records, call.terms)


@task
def multiply_up(arguments: Any, item: int) -> None:
    """One group's gate, up, activation and Hadamard transform, for 64 of the inner channels."""
    call = call_of(arguments)[1]
    blocks, terms, size = call.size // K_BLOCK, call.terms, record_bytes(call.hidden)
    group, block = divmod(item, blocks)
    expert, first, count = _group(call, group)
    records, outs = room_for(8 * terms * ROWS_PER_TASK), room_for(8 * ROWS_PER_TASK)
    gate = room_for(2 * count * _ROW_BYTES)
    up = gate + count * _ROW_BYTES
    for slot in range(count):
        integers_at(outs)[slot] = gate + slot * _ROW_BYTES
        own = call.inputs + integers_at(call.slot_rows)[first + slot] * terms * size
        for term in range(terms):
            integers_at(records)[slot * terms + term] = own + term * size
    for index in range(2 * _PAIR):
        panel = _panel(call, expert, 2 * _PAIR * block + index)
        following = panel + 1
        if block + 1 == blocks and index + 1 == 2 * _PAIR:
            last = integers_at(call.groups)[0] - 1
            following = _panel(call, _group(call, min(group + 1, last))[0], 0)
        offset = index // _PAIR * (up - gate) + index % _PAIR * 4 * NR
        _multiply(call, panel, following, call.hidden, records, count, outs, offset, 0)
    if call.limit:
        _clamp(count * K_BLOCK, gate, up, call.limit)
    factor = 1 / math.sqrt(max(call.hadamard, 1))
    transform(count * K_BLOCK, gate, call.activation, up, 0, 0, call.hadamard, gate, factor)
    for slot in range(count):
        target = call.inner + 4 * ((first + slot) * call.size + block * K_BLOCK)
        _copy(K_BLOCK, gate + slot * _ROW_BYTES, 0, target)


@task
def quantize_inner(arguments: Any, group: int) -> None:
    call = call_of(arguments)[1]
    _, first, count = _group(call, group)
    for slot in range(first, first + count):
        records = call.inner_inputs + slot * call.terms * record_bytes(call.size)
        _write_records(call.size, call.inner + 4 * slot * call.size, records, call.terms)


@task
def multiply_down(arguments: Any, item: int) -> None:
    """A few panels of every chosen expert's `down`.

    One task owns those outputs, and takes the experts in the order of their numbers. So each row's
    sum has one order, and stays in this core's cache.
    """
    step, call, frame, rows = call_of(arguments)
    terms, size, groups = call.terms, record_bytes(call.size), integers_at(call.groups)[0]
    column = item * call.down_panels * NR
    width = min(call.down_panels * NR, call.hidden - column)
    totals, start = call.totals + 4 * rows * column, (2 * call.size + column) // NR
    _copy(rows * width, 0, 0, totals)
    records, outs = room_for(8 * terms * ROWS_PER_TASK), room_for(8 * ROWS_PER_TASK)
    for group in range(groups):
        expert, first, count = _group(call, group)
        for slot in range(count):
            integers_at(outs)[slot] = totals + 4 * width * integers_at(call.slot_rows)[first + slot]
        for row in range(count * terms):
            integers_at(records)[row] = call.inner_inputs + (first * terms + row) * size
        weights = call.slot_weights + 4 * first
        for index in range(width // NR):
            panel = _panel(call, expert, start + index)
            following = panel + 1
            if index + 1 == width // NR:
                is_last = group + 1 == groups
                following = _panel(call, _group(call, 0 if is_last else group + 1)[0], start)
                following += is_last * width // NR
            _multiply(
                call, panel, following, call.size, records, count, outs, 4 * NR * index, weights
            )
    for row in range(rows):
        plus = row_address(frame, step.plus, row, call.hidden, column)
        target = row_address(frame, step.target, row, call.hidden, column)
        _copy(width, totals + 4 * row * width, plus, target)
