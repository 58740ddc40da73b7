"""A routed MLP's router: it scores the experts, chooses each row's, and sorts the rows by expert.

A *slot* is one row's visit to one expert, and a *group* is a run of one expert's slots. Scores and
choices depend on the row alone. Nothing here checks an index: `experts.py` builds every argument.
"""

from typing import Any

import numpy as np
from numba import carray, njit, types

from kvrelay.core.layers import SIGMOID_EPS
from kvrelay.kernels.llvm import (
    F32,
    I64,
    at,
    constant,
    floats_at,
    fma,
    fold,
    inlined,
    integers_at,
    load,
    loop,
    moved,
    pointer_to,
    room_for,
    task,
    variable,
)
from kvrelay.kernels.program import COUNT, ROUTER_ROWS, ROWS_PER_TASK, STEP, row_address
from kvrelay.kernels.simd import LANES, exp, sigmoid

ROUTER_EXPERTS = 8  # in one task

_CALL_FIELDS = (
    *("count", "chosen"),
    *("hidden", "size"),  # both padded
    # The router, in float32:
    "router",  # [count, hidden], padded to whole tasks
    *("router_shift", "choice", "expert"),  # [count]
    *("is_sigmoid", "renormalized"),
    # The experts: see `packed_experts.py`, and STEP for the same names.
    *("data", "starts", "byte_sums", "scales", "biases", "activation", "hadamard"),
    "narrow",  # the kind of the panels of four bits
    "terms",  # 2 if activations are multiplied together with their remainders, or else 1
    "down_panels",  # of one task
    # Scratch memory:
    "logits",  # float32 [rows, count]
    "numbers",  # int64 [rows, chosen]: each row's experts
    "weights",  # float32, the same
    "slot_rows",  # int64 [slots]
    "slot_weights",  # float32 [slots]
    "groups",  # int64: their count, and then each one's expert, first slot and slots
    "inputs",  # records [rows, terms]: see `expert_kernel.py`
    "inner",  # float32 [slots, size]
    "inner_inputs",  # records [slots, terms]
    "totals",  # float32 [tasks, rows, down_panels * NR]
)
CALL = np.dtype([*((name, np.int64) for name in _CALL_FIELDS), ("limit", np.float64)])
GROUP_FIELDS = 3


@njit(inline="always")
def call_of(arguments: Any) -> Any:
    """A step, its CALL, its frame and the number of rows."""
    step = carray(arguments, 1, STEP)[0]
    frame = integers_at(step.frame)
    return step, carray(pointer_to(step.experts), 1, CALL)[0], frame, integers_at(frame[COUNT])[0]


@inlined(types.void, *[types.int64] * 4)
def _dots(builder: Any, width: Any, row: Any, matrix: Any, out: Any) -> None:
    """A row's products with ROUTER_EXPERTS rows of a matrix."""
    totals = [variable(builder, constant(F32, LANES, 0.0)) for _ in range(ROUTER_EXPERTS)]
    with loop(builder, I64(0), width, LANES) as first:
        x = load(builder, at(builder, row, F32, first), LANES)
        for index, total in enumerate(totals):
            own = at(builder, moved(builder, matrix, width, 4 * index), F32, first)
            builder.store(fma(builder, x, load(builder, own, LANES), builder.load(total)), total)
    for index, total in enumerate(totals):
        builder.store(
            fold(builder, builder.load(total), builder.fadd), at(builder, out, F32, index)
        )


@task
def score_experts(arguments: Any, item: int) -> None:
    step, call, frame, rows = call_of(arguments)
    block, first = divmod(item, -(-call.count // ROUTER_EXPERTS))
    first *= ROUTER_EXPERTS
    products, matrix = room_for(4 * ROUTER_EXPERTS), call.router + 4 * first * call.hidden
    for row in range(block * ROUTER_ROWS, min(rows, (block + 1) * ROUTER_ROWS)):
        _dots(call.hidden, row_address(frame, step.source, row, call.hidden), matrix, products)
        for number in range(first, min(call.count, first + ROUTER_EXPERTS)):
            logit = floats_at(products)[number - first] + floats_at(call.router_shift)[number]
            floats_at(call.logits)[row * call.count + number] = logit


@njit(inline="always")
def choose(call: Any, row: int) -> None:
    """Fill in a row's `numbers` and `weights`. The numbers are distinct even if a score is NaN."""
    count, chosen = call.count, call.chosen
    scores, ranks = floats_at(call.logits + 4 * row * count), floats_at(room_for(4 * chosen))
    numbers = integers_at(call.numbers + 8 * row * chosen)
    weights = floats_at(call.weights + 4 * row * chosen)
    for number in range(count):
        if call.is_sigmoid:
            scores[number] = sigmoid(scores[number])
        rank, place = scores[number] + floats_at(call.choice)[number], min(number, chosen)
        while place and rank > ranks[place - 1]:
            if place < chosen:
                ranks[place], numbers[place] = ranks[place - 1], numbers[place - 1]
            place -= 1
        if place < chosen:
            ranks[place], numbers[place] = rank, number
    best, total = scores[numbers[0]], np.float32(SIGMOID_EPS if call.is_sigmoid else 0)
    for place in range(chosen):
        score = scores[numbers[place]]
        weights[place] = score if call.is_sigmoid else exp(score - best)
        total += weights[place]
    if not call.renormalized:
        total = np.float32(1 if call.is_sigmoid else 0)
        for number in range(0 if call.is_sigmoid else count):
            total += exp(scores[number] - best)
    for place in range(chosen):
        weights[place] = weights[place] / total * floats_at(call.expert)[numbers[place]]


@task
def sort_slots(arguments: Any, _: int) -> None:
    """Fill in the slots and the groups, and tell the next two steps how many groups there are."""
    _step, call, _frame, rows = call_of(arguments)
    numbers, ends = integers_at(call.numbers), integers_at(room_for(8 * call.count))
    for number in range(call.count):
        ends[number] = 0
    for index in range(rows * call.chosen):
        ends[numbers[index]] += 1
    groups, count, slot = integers_at(call.groups + 8), 0, 0
    for number in range(call.count):
        slots, ends[number] = ends[number], slot
        for first in range(0, slots, ROWS_PER_TASK):
            place = count * GROUP_FIELDS
            groups[place], groups[place + 1] = number, slot + first
            groups[place + 2] = min(ROWS_PER_TASK, slots - first)
            count += 1
        slot += slots
    for row in range(rows):
        for index in range(row * call.chosen, (row + 1) * call.chosen):
            slot = ends[numbers[index]]
            ends[numbers[index]] += 1
            integers_at(call.slot_rows)[slot] = row
            floats_at(call.slot_weights)[slot] = floats_at(call.weights)[index]
    # A thread that comes late still reads a step's count, so no other layer may write to it.
    steps = carray(arguments, 3, STEP)
    integers_at(call.groups)[0] = steps[1].items = steps[2].items = count
