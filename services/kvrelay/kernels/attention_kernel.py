"""Paged attention (Kwon et al. 2023): the part of the native kernel that every KV type shares.

That is the arguments, the division into tasks, and each head's norms, RoPE, key bias, sink and
gates. `attention_int8.py` and `attention_float16.py` add how KV is stored and multiplied.

The keys are cut into *spans* of 512 at fixed positions. Each span gets a softmax of its own, and
the results are merged in order, as in Flash-Decoding (Dao et al. 2023). So one thread for all the
spans and one thread for each give the same bits.

A key bias can be hundreds of times the rest of the key, which storing would then round away. So a
key is stored minus its bias as RoPE rotates it at the block's first position, and each query's
product with that is added back in float32. Large biases sit in channels that rotate slowly.

Nothing here checks an index: `attention.py` builds every argument.
"""

import ctypes
import math
from typing import Any

import numpy as np
from numba import carray, njit

from kvrelay.core.cache_layout import BLOCK_SIZE
from kvrelay.kernels.llvm import atomic_add, floats_at, integers_at, pointer_to, room_for
from kvrelay.kernels.simd import (
    LANES,
    blend,
    divide,
    power_of_two,
    rotate_pairs,
    scale,
    sigmoid,
    sum_of_products,
    times_sigmoid,
)

SPAN_BLOCKS = 8
SPAN = SPAN_BLOCKS * BLOCK_SIZE
QUERIES_PER_TASK = 24  # they share each block while it is in the L1 cache
HADAMARD_SIZES = (64, 32, 16, 8)  # for int8, a head is cut into the largest of these that fit

OF_A_BATCH = (
    "heads",
    "kv_heads",
    "head_dim",
    "window",  # how many keys a query sees, or 0 for all
    "slabs",  # the address of the first
    "slab_bytes",
    "head_stride",  # the bytes from one KV head to the next in a block
    "rope",  # float32 [row, rope_dim]: cosines, then sines
    "rope_dim",
    "rope_rows",  # int64 [token]
    "query_gains",  # float32 [token]
    "tokens",
    "positions",  # int64 [token]
    "visible",  # int64 [token]: one past the last key that it attends to, rising in a sequence
    "block_tables",  # int64: the slab of each block
    "runs",  # RUN [run + 1]. The last only marks where the tokens and the tasks end
    "task_count",
    "store_tasks",  # run first; 0 if no two tasks read the same keys, so that each stores its own
    "partials",  # float32: the result of each task that has only one of its queries' spans
    "arrivals",  # int64 [task], all 0: counts the spans that are done, at the first span's task
)
_OF_A_LAYER = (
    "layer",  # added to each entry of `block_tables`
    "stores",  # 1 if the rows end with keys and values that are yet to be written
    "query_norm",  # float32 [head_dim]: the weights of an RMSNorm on each head
    "key_norm",  # float32 [head_dim]
    "value_norm",  # 1 for an RMSNorm without weights
    "key_bias",  # float32 [kv_heads, head_dim]: a part of every key; see the top of the file
    "sinks",  # float32 [heads]: a score that joins each softmax, and has no value (gpt-oss)
    "gates",  # how many each head has in a row, after the queries
    "shown",  # int64 [block]: a bit for each key, which is 0 if no query may see it
    "rows",  # float32 [token, row_size]: queries first, keys and values last
    "row_size",
    "out",  # float32 [token, heads, head_dim]
)
_INTEGERS = (*OF_A_BATCH, *_OF_A_LAYER)


class AttentionCall(ctypes.Structure):
    """The arguments of one layer's attention. Arrays are given by address, and 0 means none."""

    _fields_ = (*((name, ctypes.c_int64) for name in _INTEGERS), ("eps", ctypes.c_double))


CALL = np.dtype(AttentionCall)  # the same struct, as Numba reads it

# A run's tasks go by KV head, then by its queries, and then by `parts`.
_RUN_FIELDS = (
    "token",  # its first
    "task",  # its first
    "table",  # where it begins in `block_tables`
    "span",  # the first that it reads
    "parts",  # 1, or the number of spans if each has a task of its own
    "partial",  # where its results begin in `partials`, counted in queries
)
RUN = np.dtype([(name, np.int64) for name in _RUN_FIELDS])
_RUN_BYTES = RUN.itemsize

# A query's result for some keys is float32: the weighted sum of their values, padded to whole
# vectors, and then these. Each weight is 2^(score - top), and `total` is the sum of the weights.
TOP, TOTAL = -2, -1
_LARGEST_SINK = 100  # as a power of two over `top`. It leaves the keys no weight, and is finite


def result_width(head_dim: int) -> int:
    return head_dim + -head_dim % LANES + LANES


_result_width = njit(inline="always")(result_width)


@njit(inline="always")
def _run(call: Any, index: int) -> Any:
    return carray(pointer_to(call.runs + _RUN_BYTES * index), 1, RUN)[0]


@njit(inline="always")
def head_address(call: Any, table: int, block: int, head: int) -> int:
    slab = integers_at(call.block_tables)[table + block] + call.layer
    return call.slabs + slab * call.slab_bytes + head * call.head_stride


@njit(inline="always")
def first_key(call: Any, token: int) -> int:
    return max(integers_at(call.visible)[token] - call.window, 0) if call.window else 0


@njit
def _apply_rope(call: Any, rope_row: int, source: int, target: int) -> None:
    """Copy a head from one address to another, rotated by one row of the RoPE table."""
    rotate_pairs(call.rope_dim // 2, source, call.rope + 4 * rope_row * call.rope_dim, target)
    for i in range(call.rope_dim, call.head_dim):
        floats_at(target)[i] = floats_at(source)[i]


@njit(inline="always")
def _inverse_rms(call: Any, address: int) -> Any:
    mean = sum_of_products(address, address, call.head_dim) / call.head_dim
    return np.float32(1 / math.sqrt(mean + call.eps))


@njit(error_model="numpy")
def _read_head(call: Any, token: int, offset: int, norm: int, target: int) -> None:
    """Copy a query or a key out of a token's row, with its norm and RoPE applied."""
    source = call.rows + 4 * (token * call.row_size + offset)
    if norm != 0:
        factor, weights = _inverse_rms(call, source), floats_at(norm)
        for i in range(call.head_dim):
            floats_at(target)[i] = floats_at(source)[i] * factor * weights[i]
        source = target
    _apply_rope(call, integers_at(call.rope_rows)[token], source, target)


@njit(inline="always")
def _block_bias(call: Any, token: int, head: int, block: int, target: int) -> None:
    """The rotated bias that was subtracted from a KV head's keys in one block."""
    rope_start = integers_at(call.rope_rows)[token] - integers_at(call.positions)[token]
    _apply_rope(
        call, rope_start + block * BLOCK_SIZE, call.key_bias + 4 * head * call.head_dim, target
    )


@njit(error_model="numpy")
def _read_key_and_value(call: Any, token: int, head: int, key: int, value: int) -> None:
    size = call.head_dim
    offset = call.row_size - (call.kv_heads - head) * size
    _read_head(call, token, offset - call.kv_heads * size, call.key_norm, key)
    if call.key_bias != 0:
        _block_bias(call, token, head, integers_at(call.positions)[token] // BLOCK_SIZE, value)
        for i in range(size):
            floats_at(key)[i] -= floats_at(value)[i]
    source = call.rows + 4 * (token * call.row_size + offset)
    scale(size, source, value, _inverse_rms(call, source) if call.value_norm else np.float32(1))


@njit(inline="always")
def _store_token(call: Any, table: int, token: int, head: int, room: int, write: Any) -> None:
    size = call.head_dim
    block, slot = divmod(integers_at(call.positions)[token], BLOCK_SIZE)
    _read_key_and_value(call, token, head, room, room + 4 * size)
    write(call, room, room + 4 * size, head_address(call, table, block, head), slot)


@njit(inline="always")
def store_task(arguments: Any, index: int, write: Any) -> None:
    """`write(call, key, value, head's address, slot)` stores one position of one KV head."""
    call = carray(arguments, 1, CALL)[0]
    head, piece = divmod(index, -(-call.tokens // BLOCK_SIZE))
    room, number = room_for(8 * call.head_dim), 0
    for token in range(piece * BLOCK_SIZE, min((piece + 2) * BLOCK_SIZE, call.tokens)):
        # All the tokens of a block fall to one task.
        if max(token - integers_at(call.positions)[token] % BLOCK_SIZE, 0) // BLOCK_SIZE != piece:
            continue
        while _run(call, number + 1).token <= token:
            number += 1
        _store_token(call, _run(call, number).table, token, head, room, write)


@njit(error_model="numpy")
def _locate(call: Any, index: int) -> tuple[int, int, int, int, int, int]:
    """A task's run, KV head, first query, number of queries, first block and end block.

    Query q is member `q % group` of the head's group, in token `q // group`.
    """
    number, group = 0, call.heads // call.kv_heads
    while _run(call, number + 1).task <= index:
        number += 1
    run, following = _run(call, number), _run(call, number + 1)
    head, rest = divmod(index - run.task, (following.task - run.task) // call.kv_heads)
    tile, part = divmod(rest, run.parts)
    first = run.token * group + tile * QUERIES_PER_TASK
    count = min(QUERIES_PER_TASK, following.token * group - first)
    start = first_key(call, first // group) // BLOCK_SIZE
    stop = -(-integers_at(call.visible)[(first + count - 1) // group] // BLOCK_SIZE)
    if run.parts > 1:
        base = (run.span + part) * SPAN_BLOCKS
        start, stop = max(start, base), min(stop, base + SPAN_BLOCKS)
    return number, head, first, count, start, stop


@njit(error_model="numpy")
def _read_queries(call: Any, head: int, first: int, count: int, queries: int, seen: int) -> None:
    """Scale them so that softmax can use 2^score in place of e^score, and note what each sees."""
    size, group = call.head_dim, call.heads // call.kv_heads
    for row in range(count):
        token, member = divmod(first + row, group)
        target = queries + 4 * row * size
        _read_head(call, token, (head * group + member) * size, call.query_norm, target)
        factor = np.float32(math.log2(math.e) / math.sqrt(size))
        if call.query_gains != 0:
            factor *= floats_at(call.query_gains)[token]
        scale(size, target, target, factor)
        integers_at(seen)[2 * row] = first_key(call, token)
        integers_at(seen)[2 * row + 1] = integers_at(call.visible)[token]


@njit
def _score_biases(
    call: Any, token: int, head: int, start: int, stop: int, count: int, queries: int, biases: int
) -> None:
    """Set float32 `biases[count, SPAN_BLOCKS]` to the queries' products with `_block_bias`."""
    size = call.head_dim
    bias = room_for(4 * size)
    for block in range(start, stop):
        _block_bias(call, token, head, block, bias)
        for row in range(count):
            product = sum_of_products(queries + 4 * row * size, bias, size)
            floats_at(biases)[row * SPAN_BLOCKS + block % SPAN_BLOCKS] = product


@njit
def _merge(count: int, width: int, results: int, later: int) -> None:
    """Add to each query's result that of the next span."""
    for row in range(count):
        ours, theirs = results + 4 * row * width, later + 4 * row * width
        a, b = floats_at(ours + 4 * width), floats_at(theirs + 4 * width)
        top = max(a[TOP], b[TOP])
        blend(width, ours, theirs, power_of_two(a[TOP] - top), power_of_two(b[TOP] - top))
        a[TOP] = top


@njit(error_model="numpy")
def _write_out(call: Any, head: int, query: int, result: int, width: int) -> None:
    size, group = call.head_dim, call.heads // call.kv_heads
    token, own = query // group, head * group + query % group
    out = call.out + 4 * (token * call.heads + own) * size
    sums = floats_at(result + 4 * width)
    total = sums[TOTAL]
    if call.sinks != 0:  # once, after the spans are merged, so that their tasks do not matter
        sink = floats_at(call.sinks)[own] * np.float32(math.log2(math.e))
        total += power_of_two(min(sink - sums[TOP], np.float32(_LARGEST_SINK)))
    divide(size, result, out, total)
    gates = call.rows + 4 * (token * call.row_size + call.heads * size + own * call.gates)
    if call.gates == 1:
        scale(size, out, out, sigmoid(floats_at(gates)[0]))
    elif call.gates:
        times_sigmoid(size, out, gates)


@njit(inline="always")
def attend_task(
    arguments: Any, index: int, write: Any, prepare: Any, attend_span: Any, restore: Any
) -> None:
    """Attend for up to QUERIES_PER_TASK queries of one sequence and one KV head.

    The functions are a KV type's. `prepare(head_dim, query, target)` gives a query the form in
    which it is multiplied, in at most `result_width` floats. `restore(head_dim, result)` undoes
    what `write` did to the values. `attend_span` fills in `results`, and takes:

        call, count, queries    as `prepare` left them
        seen                    int64 [count, 2]: each query's first key, and one past its last
        start, stop             blocks of one span
        blocks                  int64: their heads' addresses, and two more to prefetch
        biases                  float32 [count, SPAN_BLOCKS], to add to each block's scores
        results, width
    """
    call = carray(arguments, 1, CALL)[0]
    number, head, first, count, start, stop = _locate(call, index)
    run, size, group = _run(call, number), call.head_dim, call.heads // call.kv_heads
    width, last_token = _result_width(size), (first + count - 1) // group
    queries, prepared = room_for(4 * (count + 1) * size), room_for(4 * count * width)
    results, later = room_for(4 * count * width), room_for(4 * count * width)
    seen, blocks = room_for(16 * count), room_for(8 * (SPAN_BLOCKS + 2))
    biases = room_for(4 * count * SPAN_BLOCKS)
    for i in range(count * SPAN_BLOCKS):
        floats_at(biases)[i] = 0

    if call.stores and not call.store_tasks:
        for token in range(first // group, last_token + 1):
            if start <= integers_at(call.positions)[token] // BLOCK_SIZE < stop:
                _store_token(call, run.table, token, head, queries, write)
    _read_queries(call, head, first, count, queries, seen)
    for row in range(count):
        prepare(size, queries + 4 * row * size, prepared + 4 * row * width)

    part = (index - run.task) % run.parts
    step = 4 * width * min(QUERIES_PER_TASK, (_run(call, number + 1).token - run.token) * group)
    if run.parts > 1:
        results = call.partials + 4 * width * run.partial + (index - run.task) * step
    then = _locate(call, min(index + 1, call.task_count - 1))
    for span in range(start // SPAN_BLOCKS, max(-(-stop // SPAN_BLOCKS), start // SPAN_BLOCKS + 1)):
        low, high = max(start, span * SPAN_BLOCKS), min(stop, (span + 1) * SPAN_BLOCKS)
        high = max(low, high)
        for block in range(low, high + 2):
            table, own, at = run.table, head, block
            if block >= stop:
                table, own = _run(call, then[0]).table, then[1]
                at = min(then[4] + block - max(stop, low), max(then[5] - 1, 0))
            integers_at(blocks)[block - low] = head_address(call, table, at, own)
        if call.key_bias != 0:
            _score_biases(call, last_token, head, low, high, count, queries, biases)
        target = results if low == start else later
        attend_span(call, count, prepared, seen, low, high, blocks, biases, target, width)
        if low != start:
            _merge(count, width, results, later)

    if run.parts > 1:  # the thread that is the last to finish merges them all
        arrivals = call.arrivals + 8 * (index - part)
        if atomic_add(arrivals, 1) + 1 < run.parts:
            return
        integers_at(arrivals)[0] = 0
        results -= part * step
        for other in range(1, run.parts):
            _merge(count, width, results, results + other * step)
    for row in range(count):
        result = results + 4 * row * width
        restore(size, result)
        _write_out(call, head, first + row, result, width)
