"""The native task of `text_attention.py`.

A task is one head for a block of one text's queries, so no bit depends on the other texts. Queries
lie in the lanes of a vector, so a softmax needs no sum across lanes. Both products are exact sums
of int16. Nothing here checks an index: `TextAttention` builds every argument.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import carray, njit, types

from kvrelay.kernels.isa import ISA
from kvrelay.kernels.llvm import (
    CACHE_LINE,
    F32,
    I16,
    I32,
    I64,
    ROUNDER,
    at,
    constant,
    exp2,
    floats_at,
    fma,
    fold,
    inlined,
    integers_at,
    joined,
    larger,
    like,
    load,
    loop,
    moved,
    picked,
    prefetch,
    room_for,
    rounded,
    splat,
    store,
    task,
    variable,
    vector_call,
    viewed,
)
from kvrelay.kernels.simd import LOWEST_SCORE, rotate_pairs, scale, sum_of_products

QUERY_BLOCK = 256  # queries in a task, which share the rounding of the keys and values
_SPAN = 128  # keys that have one softmax and one scale
_LANES = ISA.lanes
_TILE = 8  # sums in registers at once
_LONGEST = 32_000  # of a rounded query or key, so that their product fits an int32
# A span's weights times its values fit an int32 too.
_WEIGHT_BITS, _GREATEST_VALUE = 13, 2047
_TINY = 1e-30

CALL = np.dtype(
    [
        (name, np.int64)
        for name in (
            "rows",  # float32 [rows, queries + keys + values]
            "out",
            "blocks",
            "tasks",
            *("heads", "kv_heads", "size"),
            *("before", "after"),  # how many keys a query sees on each side of its own
            "biases",  # 0, or where head 0 has the bias of a key on its query's own position
            "bias_stride",
            *("query_norm", "key_norm"),  # 0, or float32 [size]
            *("angles", "pairs"),  # RoPE's table
        )
    ]
    + [("eps", np.float64)]
)


def _vector(builder: Any, address: Any, element: Any, index: Any) -> Any:
    """The vector with this index, in an array of whole vectors."""
    return load(
        builder, at(builder, moved(builder, address, index, 4 * _LANES), element, 0), _LANES
    )


def _put(builder: Any, vector: Any, address: Any, index: Any) -> None:
    place = moved(builder, address, index, 4 * _LANES)
    store(builder, vector, at(builder, place, vector.type.element, 0))


def _everywhere(builder: Any, address: Any, element: Any, index: Any) -> Any:
    return splat(builder, builder.load(at(builder, address, element, index)), _LANES)


def _paired(builder: Any, low: Any, high: Any) -> Any:
    """The low 16 bits of each, in one lane."""
    return builder.or_(builder.and_(low, like(low, 0xFFFF)), builder.shl(high, like(high, 16)))


def _transpose(builder: Any, read: Callable[[int], Any], write: Callable[[int, Any], None]) -> None:
    vectors, half = [read(index) for index in range(_LANES)], _LANES // 2
    orders = [[first + i // 2 + i % 2 * _LANES for i in range(_LANES)] for first in (0, half)]
    for _ in range(half.bit_length()):
        halves = zip(vectors[:half], vectors[half:], strict=True)
        vectors = [picked(builder, a, order, b) for a, b in halves for order in orders]
    for index, vector in enumerate(vectors):
        write(index, vector)


def _products(
    builder: Any, start: Any, stop: Any, vectors: Any, word: Callable[[Any, int], Any]
) -> list[Any]:
    """A tile of sums over the vectors from `start` to `stop`, each times `word(index, member)`."""
    totals = [variable(builder, constant(I32, ISA.word_lanes, 0)) for _ in range(_TILE)]
    with loop(builder, start, stop, 1) as index:
        pairs = viewed(builder, _vector(builder, vectors, I32, index), I16)
        for member, total in enumerate(totals):
            words = viewed(builder, word(index, member), I16)
            builder.store(ISA.add_words(builder, builder.load(total), pairs, words), total)
    floats = constant(F32, _LANES, 0).type
    return [builder.sitofp(ISA.word_sums(builder, builder.load(it)), floats) for it in totals]


def _greatest(builder: Any, count: Any, size: Any, rows: Any, channel: Any) -> Any:
    """The greatest magnitude in each of a vector of channels, over float32 [count, size]."""
    best = variable(builder, constant(F32, _LANES, _TINY))
    with loop(builder, channel, builder.mul(count, size), size) as index:
        sizes = vector_call(builder, "fabs", load(builder, at(builder, rows, F32, index), _LANES))
        builder.store(larger(builder, sizes, builder.load(best)), best)
    return builder.load(best)


@inlined(types.void, *[types.int64] * 5)
def _round_queries(builder: Any, size: Any, rows: Any, turned: Any, out: Any, scales: Any) -> None:
    """From float32 [lanes, size] to pairs of channels, [size / 2][lanes], with a scale for each."""
    with loop(builder, I64(0), size, _LANES) as channel:
        _transpose(
            builder,
            lambda i: load(
                builder, at(builder, rows, F32, moved(builder, channel, size, i)), _LANES
            ),
            lambda i, vector: _put(builder, vector, turned, builder.add(channel, I64(i))),
        )
    squares = [variable(builder, constant(F32, _LANES, _TINY)) for _ in range(4)]
    with loop(builder, I64(0), size, len(squares)) as channel:
        for index, total in enumerate(squares):
            x = _vector(builder, turned, F32, builder.add(channel, I64(index)))
            builder.store(fma(builder, x, x, builder.load(total)), total)
    a, b, c, d = map(builder.load, squares)
    length = vector_call(builder, "sqrt", builder.fadd(builder.fadd(a, b), builder.fadd(c, d)))
    factor = builder.fdiv(like(length, _LONGEST), length)
    _put(builder, builder.fmul(length, like(length, 1 / _LONGEST)), scales, I64(0))
    with loop(builder, I64(0), size, 2) as channel:
        both = (_vector(builder, turned, F32, builder.add(channel, I64(i))) for i in (0, 1))
        pair = _paired(builder, *(rounded(builder, each, factor) for each in both))
        _put(builder, pair, out, builder.lshr(channel, I64(1)))


@inlined(types.float32, *[types.int64] * 4)
def _round_keys(builder: Any, count: Any, size: Any, rows: Any, out: Any) -> Any:
    """From float32 [count, size] to int16. Returns their one scale."""
    squares = variable(builder, F32(_TINY))
    with loop(builder, I64(0), size, 16) as channel:  # 16 at a time, for the same sum on any ISA
        firsts = (builder.add(channel, I64(first)) for first in range(0, 16, _LANES))
        best = joined(builder, [_greatest(builder, count, size, rows, first) for first in firsts])
        total = fold(builder, builder.fmul(best, best), builder.fadd)
        builder.store(builder.fadd(builder.load(squares), total), squares)
    length = vector_call(builder, "sqrt", splat(builder, builder.load(squares), _LANES))
    factor = builder.fdiv(like(length, _LONGEST), length)
    with loop(builder, I64(0), builder.mul(count, size), _LANES) as index:
        whole = rounded(builder, load(builder, at(builder, rows, F32, index), _LANES), factor)
        words = builder.trunc(whole, constant(I16, _LANES, 0).type)
        store(builder, words, at(builder, out, I16, index))
    return builder.fmul(builder.extract_element(length, I32(0)), F32(1 / _LONGEST))


@inlined(types.void, *[types.int64] * 5)
def _round_values(builder: Any, count: Any, size: Any, rows: Any, out: Any, scales: Any) -> None:
    """From float32 [count, size] to pairs of keys, [count / 2, size]. Each channel has a scale."""
    with loop(builder, I64(0), size, _LANES) as channel:
        best = _greatest(builder, count, size, rows, channel)
        step = builder.fmul(best, like(best, 1 / _GREATEST_VALUE))
        store(builder, step, at(builder, scales, F32, channel))
        factor = builder.fdiv(like(step, 1), step)
        with loop(builder, I64(0), builder.lshr(count, I64(1)), 1) as pair:
            place = moved(builder, channel, pair, size)
            first = moved(builder, place, pair, size)
            indices = first, builder.add(first, size)
            both = (load(builder, at(builder, rows, F32, index), _LANES) for index in indices)
            words = _paired(builder, *(rounded(builder, each, factor) for each in both))
            store(builder, words, at(builder, out, I32, place))


@inlined(types.void, *[types.int64] * 10, types.float32)
def _score(builder: Any, *arguments: Any) -> None:
    """Set `scores[key][lanes]` for the keys from `start` to `stop`, and `top` to their greatest.

    `floors` has 0 for each real key. `biases` is 0, or the address of the first query's bias for
    key 0: later queries' lie after it, and later keys' before it.
    """
    start, stop, size, queries, scales, keys, floors, biases, scores, top, factor = arguments
    factors = builder.fmul(_vector(builder, scales, F32, I64(0)), splat(builder, factor, _LANES))
    pairs, best = builder.lshr(size, I64(1)), variable(builder, like(factors, LOWEST_SCORE))
    with loop(builder, start, stop, _TILE) as first:
        places = [builder.add(first, I64(member)) for member in range(_TILE)]
        rows = [moved(builder, keys, builder.mul(key, pairs), 4) for key in places]
        sums = _products(
            builder, I64(0), pairs, queries, lambda i, key: _everywhere(builder, rows[key], I32, i)
        )
        floor = [_everywhere(builder, floors, F32, key) for key in places]
        tile = [
            variable(builder, fma(builder, each, factors, low))
            for each, low in zip(sums, floor, strict=True)
        ]
        with builder.if_then(builder.icmp_signed("!=", biases, I64(0))):
            for key, score in zip(places, tile, strict=True):
                bias = load(builder, at(builder, biases, F32, builder.neg(key)), _LANES)
                builder.store(builder.fadd(builder.load(score), bias), score)
        found = [*map(builder.load, tile)]
        for key, score in zip(places, found, strict=True):
            _put(builder, score, scores, key)
        while len(found) > 1:
            found = [larger(builder, a, b) for a, b in zip(found[::2], found[1::2], strict=True)]
        builder.store(larger(builder, found[0], builder.load(best)), best)
    _put(builder, builder.load(best), top, I64(0))


@inlined(types.void, *[types.int64] * 9)
def _accumulate(builder: Any, *arguments: Any) -> None:
    """Add a span's share to `state`: vectors of the top score, the total and each channel's sum."""
    start, stop, size, scores, top, weights, values, scales, state = arguments
    top, start, stop = (
        _vector(builder, top, F32, I64(0)),
        *(builder.lshr(each, I64(1)) for each in (start, stop)),
    )
    total = variable(builder, constant(I32, _LANES, 0))
    shift, rounder = builder.fsub(top, like(top, _WEIGHT_BITS)), like(top, ROUNDER)
    with loop(builder, start, stop, 1) as pair:
        both = (_vector(builder, scores, F32, moved(builder, I64(i), pair, 2)) for i in (0, 1))
        powers = (exp2(builder, builder.fsub(each, shift), 3) for each in both)
        words = _paired(
            builder, *(viewed(builder, builder.fadd(it, rounder), I32) for it in powers)
        )
        _put(builder, words, weights, pair)
        ones = constant(I16, 2 * _LANES, 1)
        summed = ISA.multiply_words(builder, viewed(builder, words, I16), ones)
        builder.store(builder.add(builder.load(total), summed), total)
    earlier = _vector(builder, state, F32, I64(0))
    highest = larger(builder, top, earlier)
    kept, added = (exp2(builder, builder.fsub(each, highest)) for each in (earlier, top))
    _put(builder, highest, state, I64(0))

    def merge(index: Any, sums: Any, factor: Any) -> None:
        old = builder.fmul(_vector(builder, state, F32, index), kept)
        _put(builder, fma(builder, sums, factor, old), state, index)

    merge(I64(1), builder.sitofp(builder.load(total), top.type), added)
    with loop(builder, I64(0), size, _TILE) as first:

        def word(pair: Any, member: int) -> Any:
            row = moved(builder, values, moved(builder, first, pair, size), 4)
            return _everywhere(builder, row, I32, member)

        for member, sums in enumerate(_products(builder, start, stop, weights, word)):
            channel = builder.add(first, I64(member))
            factor = builder.fmul(added, _everywhere(builder, scales, F32, channel))
            merge(builder.add(channel, I64(2)), sums, factor)


@inlined(types.void, *[types.int64] * 3)
def _finish(builder: Any, size: Any, state: Any, rows: Any) -> None:
    """From a state to float32 [lanes, size]."""
    total = _vector(builder, state, F32, I64(1))
    factor = builder.fdiv(like(total, 1), total)
    with loop(builder, I64(0), size, _LANES) as first:
        _transpose(
            builder,
            lambda i: builder.fmul(
                _vector(builder, state, F32, builder.add(first, I64(i + 2))), factor
            ),
            lambda i, row: store(
                builder, row, at(builder, rows, F32, moved(builder, first, size, i))
            ),
        )


@inlined(types.void, *[types.int64] * 3)
def _copy(builder: Any, count: Any, source: Any, target: Any) -> None:
    with loop(builder, I64(0), count, _LANES) as index:
        vector = load(builder, at(builder, source, F32, index), _LANES)
        store(builder, vector, at(builder, target, F32, index))


@inlined(types.void, types.int64, types.int64, types.float32)
def _fill(builder: Any, count: Any, target: Any, value: Any) -> None:
    with loop(builder, I64(0), count, _LANES) as index:
        store(builder, splat(builder, value, _LANES), at(builder, target, F32, index))


@inlined(types.void, *[types.int64] * 4)
def _prefetch(builder: Any, first: Any, stride: Any, count: Any, size: Any) -> None:
    """So many rows of float32 [size]."""
    rows = loop(builder, first, moved(builder, first, count, stride), stride)
    with rows as row, loop(builder, I64(0), size, CACHE_LINE // 4) as index:
        prefetch(builder, at(builder, row, F32, index))


@njit(error_model="numpy")
def _gather(
    call: Any, text: int, first: int, count: int, room: int, norm: int, turns: bool, target: int
) -> None:
    """Copy one head of `count` positions to float32 [room, size], with any norm and RoPE."""
    size = call.size
    stride = 4 * size * (call.heads + 2 * call.kv_heads)
    for position in range(first, first + count):
        _copy(size, text + position * stride, target)
        if norm:
            mean = sum_of_products(target, target, size) / size
            scale(size, target, target, 1 / math.sqrt(mean + call.eps))
            row, weights = floats_at(target), floats_at(norm)
            for channel in range(size):
                row[channel] *= weights[channel]
        if turns and call.pairs:
            rotate_pairs(call.pairs, target, call.angles + 8 * position * call.pairs, target)
        target += 4 * size
    _fill((room - count) * size, target, 0)


@task
def attend(arguments: Any, item: int) -> None:
    call = carray(arguments, 1, CALL)[0]
    index, head = divmod(item, call.heads)
    block = integers_at(call.blocks + 40 * index)
    length, first, count, size = block[1], block[2], block[3], call.size
    row_bytes, out_bytes = 4 * size * (call.heads + 2 * call.kv_heads), 4 * size * call.heads
    text, out = call.rows + block[0] * row_bytes, call.out + block[4] * out_bytes + 4 * size * head
    own_queries = text + 4 * size * head
    own_keys = text + 4 * size * (call.heads + head * call.kv_heads // call.heads)
    own_values = own_keys + 4 * size * call.kv_heads
    # For each vector of queries: their state, their scales and their pairs of channels.
    vector, vectors = 4 * _LANES, (count + _LANES - 1) // _LANES
    scales_at, pairs_at, stride = (2 + size) * vector, (3 + size) * vector, (3 + 2 * size) * vector
    queries, rows = room_for(vectors * stride), room_for(4 * _SPAN * size)
    keys, values = room_for(2 * _SPAN * size), room_for(2 * _SPAN * size)
    scores, weights = room_for(_SPAN * vector), room_for(_SPAN * vector // 2)
    floors, value_scales, top = room_for(4 * _SPAN), room_for(4 * size), room_for(vector)
    for group in range(vectors):
        own, done = queries + group * stride, group * _LANES
        some = min(_LANES, count - done)
        _gather(call, own_queries, first + done, some, _LANES, call.query_norm, True, rows)
        _round_queries(size, rows, rows + size * vector, own + pairs_at, own + scales_at)
        _fill(_LANES, own, LOWEST_SCORE)
        _fill((1 + size) * _LANES, own + vector, 0)
    last = min(length, first + count + call.after)
    for span in range(max(0, first - call.before), last, _SPAN):
        real = min(_SPAN, last - span)
        room = real + -real % _TILE
        _gather(call, own_keys, span, real, room, call.key_norm, True, rows)
        factor = _round_keys(room, size, rows, keys) * math.log2(math.e) / math.sqrt(size)
        _gather(call, own_values, span, real, room, 0, False, rows)
        _round_values(room, size, rows, values, value_scales)
        _fill(_SPAN, floors, 0)
        for key in range(real, room):
            floats_at(floors)[key] = 2 * LOWEST_SCORE
        for group in range(vectors):
            own, offset = queries + group * stride, first + group * _LANES - span
            start = max(0, offset - call.before) // _TILE * _TILE
            stop = min(real, offset + _LANES + call.after)
            stop += -stop % _TILE
            if start < stop:
                biases = call.biases + 4 * (head * call.bias_stride + offset) if call.biases else 0
                pairs, scales = own + pairs_at, own + scales_at
                # A head's rows are too far apart for the CPU to read ahead. The next task is the
                # next head, and each vector of queries fetches its own rows of that.
                if 0 <= offset < _SPAN:
                    ahead = (span + offset) * row_bytes + 4 * size
                    _prefetch(own_keys + ahead, row_bytes, _LANES, size)
                    _prefetch(own_values + ahead, row_bytes, _LANES, size)
                _score(start, stop, size, pairs, scales, keys, floors, biases, scores, top, factor)
                if 0 <= offset < _SPAN:
                    _prefetch(own_queries + ahead, row_bytes, _LANES, size)
                    _prefetch(out + group * _LANES * out_bytes, out_bytes, _LANES, size)
                _accumulate(start, stop, size, scores, top, weights, values, value_scales, own)
    for group in range(vectors):
        _finish(size, queries + group * stride, rows)
        for lane in range(min(_LANES, count - group * _LANES)):
            _copy(size, rows + 4 * size * lane, out + (group * _LANES + lane) * out_bytes)
