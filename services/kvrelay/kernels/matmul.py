"""The matmul: int8 activations times int8 or int4 weights, summed exactly in int32.

It has the shape of a BLIS microkernel (Van Zee and van de Geijn 2015). A task takes one panel of NR
outputs, which `packed.py` describes, and multiplies it by MR rows at a time. Nothing here checks an
index: `builder.py` builds every argument.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from llvmlite import ir
from numba import carray, njit, types

from kvrelay.kernels.isa import ISA
from kvrelay.kernels.llvm import (
    CACHE_LINE,
    F32,
    I8,
    I16,
    I32,
    I64,
    at,
    constant,
    floats_at,
    fma,
    inlined,
    integers_at,
    joined,
    like,
    load,
    loop,
    moved,
    picked,
    prefetch,
    room_for,
    splat,
    store,
    task,
    variable,
    viewed,
)
from kvrelay.kernels.low_rank_kernel import add_up, prefetch_up
from kvrelay.kernels.packed import (
    GROUP,
    K_BLOCK,
    K_BLOCK_BYTES,
    MXFP4,
    MXFP4_MAGNITUDES,
    NR,
    ZERO_POINT,
)
from kvrelay.kernels.program import (
    COUNT,
    GROUP_SUMS,
    QUANTIZED,
    ROW_SCALES,
    ROW_SUMS,
    ROWS_PER_TASK,
    STEP,
    row_address,
)

MR, BY_NIBBLES = ISA.mr, ISA.by_nibbles
READS_GROUP_SUMS = BY_NIBBLES or ISA.rows_by_codes > 0
_LANES = ISA.lanes  # outputs in a vector
_QUADS = GROUP // 4
_BLOCK_QUADS = K_BLOCK // 4
_QUADS_IN_A_TURN = max(2, ISA.quads_in_a_load)
# Prefetching half as far ahead makes up to 4 rows 1 to 4% faster on Zen 5, and 8 int4 rows slower.
_BYTES_AHEAD, _FEW_ROWS = 8192, 4
_TILES_TO_WIDEN = 3  # from this many tiles of MR rows, unpacking a 4-bit panel once costs less
_ROWS_TO_PAIR = 4  # with fewer, pairing the weights costs what it saves
WIDE_BLOCK = K_BLOCK_BYTES[8]
_DENSE_KINDS = 4, 8
_ALL_KINDS = *_DENSE_KINDS, MXFP4
_MXFP4_ZERO = max(MXFP4_MAGNITUDES)  # is added to each value, since the bytes are unsigned
_MXFP4_TABLE = [_MXFP4_ZERO + sign * each for sign in (1, -1) for each in MXFP4_MAGNITUDES]


@inlined(types.void, *[types.int64] * 9)
def _multiply_tile(builder: Any, *arguments: Any) -> None:
    """Set int32 `sums[rows, NR]` to the rows times the panel's unsigned bytes.

    Takes (kind, rows, k_blocks, panel, inputs_at, group_sums, sums, ahead, ahead_step). The
    inputs are int8 [groups][rows][32], and `group_sums` int32 [groups][rows]. For each K block, as
    many bytes are prefetched from `ahead`, which then moves on by `ahead_step`.
    """
    _microkernel(builder, _DENSE_KINDS, False, *arguments)


@inlined(types.void, *[types.int64] * 9)
def multiply_records(builder: Any, *arguments: Any) -> None:
    """The same, but `inputs_at` holds each row's address, and its group sums follow its bytes."""
    _microkernel(builder, _ALL_KINDS, True, *arguments)


def _microkernel(
    builder: Any, kinds: Sequence[int], apart: bool, kind: Any, rows: Any, *arguments: Any
) -> None:
    for count in range(1, MR + 1):
        with builder.if_then(builder.icmp_signed("==", rows, I64(count))):
            _passes(builder, kinds, apart, kind, count, *arguments)


@inlined(types.void, *[types.int64] * 4)
def sum_bytes(builder: Any, kind: Any, k_blocks: Any, panel: Any, sums: Any) -> None:
    """Set int32 `sums[NR]` to the sum of each output's bytes: its product with a row of ones."""
    depth = builder.mul(k_blocks, I64(K_BLOCK))
    ones, group_sums = builder.alloca(I8, depth), builder.alloca(I32, depth)
    with loop(builder, I64(0), depth, 1) as index:
        builder.store(I8(1), builder.gep(ones, [index]))
        builder.store(I32(GROUP), builder.gep(group_sums, [index]))
    inputs_at = (builder.ptrtoint(each, I64) for each in (ones, group_sums))
    arguments = k_blocks, panel, *inputs_at, sums, panel, I64(0)
    _passes(builder, _ALL_KINDS, False, kind, 1, *arguments)


@inlined(types.void, *[types.int64] * 4)
def _widen(builder: Any, kind: Any, *arguments: Any) -> None:
    """Write a panel of four bits as one of eight. Takes (kind, k_blocks, panel, target)."""
    for each in 4, MXFP4:
        with builder.if_then(builder.icmp_signed("==", kind, I64(each))):
            _widen_kind(builder, each, *arguments)


def _widen_kind(builder: Any, kind: int, k_blocks: Any, panel: Any, target: Any) -> None:
    with loop(builder, I64(0), builder.mul(k_blocks, I64(_BLOCK_QUADS)), _QUADS) as first:
        group, wide = (
            _Group(builder, kind, panel, first, _QUADS, I64(0)),
            moved(builder, target, first, 4 * NR),
        )
        for vector in range(NR // _LANES):
            for quad, pairs in enumerate(group.bytes(vector)):
                index = quad * NR + vector * _LANES
                store(builder, viewed(builder, pairs, I32), at(builder, wide, I32, index))


@inlined(types.void, *[types.int64] * 7, types.float32, types.float32)
def dequantize(builder: Any, *arguments: Any) -> None:
    """out = the sum of (weight - ZERO_POINT) * (input + shift) * scales * factor + bias + plus.

    Takes (sums, byte_sums, shift_and_sum, scales, biases, plus, out, factor, share), for one row of
    a panel. The bias is that share of `biases`, and `plus` may be 0 for none.
    """
    sums, byte_sums, shift_and_sum, scales, biases, plus, out, factor, share = arguments
    shift, total = (
        splat(builder, builder.load(at(builder, shift_and_sum, I32, i)), NR) for i in (0, 1)
    )
    products, weights = (load(builder, at(builder, each, I32, 0), NR) for each in (sums, byte_sums))
    exact = builder.add(products, builder.mul(weights, shift))
    exact = builder.sub(exact, builder.mul(total, like(total, ZERO_POINT)))
    scale, bias = (load(builder, at(builder, each, F32, 0), NR) for each in (scales, biases))
    scale = builder.fmul(scale, splat(builder, factor, NR))
    bias = builder.fmul(bias, splat(builder, share, NR))
    value = variable(builder, fma(builder, builder.sitofp(exact, scale.type), scale, bias))
    with builder.if_then(builder.icmp_signed("!=", plus, I64(0))):
        added = load(builder, at(builder, plus, F32, 0), NR)
        builder.store(builder.fadd(builder.load(value), added), value)
    store(builder, builder.load(value), at(builder, out, F32, 0))


def _passes(
    builder: Any, kinds: Sequence[int], apart: bool, kind: Any, rows: int, *arguments: Any
) -> None:
    for each in kinds:
        with (
            builder.if_then(builder.icmp_signed("==", kind, I64(each))),
            loop(builder, I64(0), I64(NR), ISA.matmul_vectors(rows, each) * _LANES) as column,
        ):
            _pass(builder, each, apart, rows, column, *arguments)


def _pass(builder: Any, kind: int, apart: bool, rows: int, column: Any, *arguments: Any) -> None:
    k_blocks, panel, inputs_at, group_sums, sums, ahead, ahead_step = arguments
    if apart:
        inputs = [builder.load(at(builder, inputs_at, I64, row)) for row in range(rows)]
        input_sums = [moved(builder, each, k_blocks, K_BLOCK) for each in inputs]
    else:
        inputs = [builder.add(inputs_at, I64(row * GROUP)) for row in range(rows)]
        input_sums = [builder.add(group_sums, I64(row * 4)) for row in range(rows)]
    together, zeros = 1 if apart else rows, constant(I32, _LANES, 0)
    count = ISA.matmul_vectors(rows, kind)
    totals = [[variable(builder, zeros) for _ in range(count)] for _ in range(rows)]
    add = _way_to_add(kind, rows)
    # A short loop reads memory in strides that the CPU's own prefetcher follows. With a whole K
    # block in each turn, the arithmetic of 8 rows added to the time of reading, and did not hide.
    quads = _QUADS_IN_A_TURN if kind == 8 and not BY_NIBBLES else _QUADS
    turn_bytes = K_BLOCK_BYTES[abs(kind)] * quads // _BLOCK_QUADS
    # Each pass prefetches its share of a turn's bytes.
    ahead = moved(builder, ahead, column, turn_bytes // NR)
    lines = range(0, turn_bytes * count * _LANES // NR, CACHE_LINE)
    with loop(builder, I64(0), builder.mul(k_blocks, I64(_BLOCK_QUADS)), quads) as quad:
        start = builder.add(ahead, builder.udiv(builder.mul(quad, ahead_step), I64(_BLOCK_QUADS)))
        index, within = builder.udiv(quad, I64(_QUADS)), builder.urem(quad, I64(_QUADS))
        offset = builder.mul(quad, I64(4))
        if not apart:
            offset = moved(builder, builder.mul(within, I64(4)), index, rows * GROUP)
        group = _Group(
            *(builder, kind, panel, quad, quads, column),
            [builder.add(each, offset) for each in inputs],
            [moved(builder, each, index, together * 4) for each in input_sums],
            [at(builder, start, I8, line) for line in lines],
        )
        add(builder, group, totals)
    found = [[*map(builder.load, vectors)] for vectors in totals]
    for row, vectors in enumerate(_unpaired(builder, found) if add is _add_by_pairs else found):
        for vector, total in enumerate(vectors):
            index = builder.add(column, I64(row * NR + vector * _LANES))
            store(builder, total, at(builder, sums, I32, index))


@dataclass(frozen=True)
class _Group:
    """Loads the weights and inputs of `quads` quads of one group, from quad `first` of a panel on.

    Weights come as 16-bit lanes of two bytes.
    """

    builder: Any
    kind: int
    panel: Any
    first: Any
    quads: int
    column: Any
    inputs_at: Sequence[Any] = ()  # of each row
    group_sums: Sequence[Any] = ()
    lines: Sequence[Any] = ()  # to prefetch

    @property
    def bits(self) -> int:
        return abs(self.kind)

    def prefetch(self, quad: int) -> None:
        count = len(self.lines)
        for line in self.lines[count * quad // self.quads : count * (quad + 1) // self.quads]:
            prefetch(self.builder, line)

    def inputs(self, row: int, quad: int) -> Any:
        """Four of a row's bytes, in every lane."""
        return ISA.everywhere(self.builder, self.inputs_at[row], quad, self.quads)

    def paired_inputs(self, row: int, quad: int) -> Any:
        """Eight bytes of a row, and the same eight of the next."""
        places = (at(self.builder, each, I32, quad) for each in self.inputs_at[row : row + 2])
        return joined(self.builder, [load(self.builder, each, 2) for each in places])

    def input_sum(self, row: int) -> Any:
        return ISA.everywhere(self.builder, self.group_sums[row], 0, 1)

    def parameters(self, vector: int) -> tuple[Any, Any]:
        """The group scale in each 16 bits of an output's lane, and the offset in each byte."""
        builder = self.builder
        index = builder.add(self.column, I64(vector * _LANES))
        packed = load(builder, at(builder, self._in_block(NR), I8, index), _LANES)
        spread = viewed(builder, picked(builder, packed, [i // 4 for i in range(4 * _LANES)]), I16)
        low = builder.and_(spread, like(spread, 15))
        if self.kind == MXFP4:
            zeros = builder.mul(low, like(low, _MXFP4_ZERO * 0x0101))
            return low, builder.sub(like(low, ZERO_POINT * 0x0101 - (1 << 16)), zeros)
        offset = builder.mul(ISA.nibbles(self.builder, spread)[1], builder.sub(like(low, 16), low))
        return builder.add(low, like(low, 1)), offset

    def whole_parameters(self, vectors: int) -> list[Any]:
        """The group scale and the offset of each output of these vectors, as int32."""
        builder, outputs = self.builder, vectors * _LANES
        packed = load(builder, at(builder, self._in_block(NR), I8, self.column), outputs)
        low, high = builder.and_(packed, like(packed, 15)), builder.lshr(packed, like(packed, 4))
        both = builder.add(low, like(low, 1)), builder.mul(high, builder.sub(like(low, 16), low))
        return [builder.zext(each, ir.VectorType(I32, outputs)) for each in both]

    def stored(self, vector: int) -> Iterator[Any]:
        """Each quad's bytes, or its codes."""
        if self.bits == 4:
            first, start = K_BLOCK // GROUP * NR, self._in_block(NR * GROUP // 2)
        else:
            first, start = 0, moved(self.builder, self.panel, self.first, NR * 4)
        start = moved(self.builder, start, self.column, 4)
        for row in range(self.quads * self.bits // 8):
            index = (first + (row * NR + vector * _LANES) * 4) // 2
            pairs = load(self.builder, at(self.builder, start, I16, index), 2 * _LANES)
            yield from ISA.nibbles(self.builder, pairs) if self.bits == 4 else [pairs]

    def bytes(self, vector: int) -> Iterator[Any]:
        if self.bits == 8:
            return self.stored(vector)
        # No byte passes 255, so nothing carries from one into the next.
        builder, (scale, offset) = self.builder, self.parameters(vector)
        values = self.stored(vector)
        if self.kind == MXFP4:
            values = (ISA.look_up(builder, _MXFP4_TABLE, codes) for codes in values)
        return (builder.add(builder.mul(each, scale), offset) for each in values)

    def planes(self, vector: int) -> Iterator[tuple[Iterator[Any], Any]]:
        """Each quad's nibbles and their factor: once for codes, and twice for bytes."""
        if self.kind == 4:
            yield self.stored(vector), self.parameters(vector)[0]
            return
        for high in (0, 1):
            nibbles = (ISA.nibbles(self.builder, each)[high] for each in self.bytes(vector))
            yield nibbles, constant(I16, 2 * _LANES, 16**high)

    def _in_block(self, group_bytes: int) -> Any:
        """In a panel of four bits: the group's K block, plus these bytes for its second group."""
        builder, index = self.builder, self.builder.udiv(self.first, I64(_QUADS))
        block = moved(builder, self.panel, builder.udiv(index, I64(2)), K_BLOCK_BYTES[4])
        return moved(builder, block, builder.urem(index, I64(2)), group_bytes)


def _way_to_add(kind: int, rows: int) -> Callable[[Any, _Group, list[list[Any]]], None]:
    if BY_NIBBLES:
        return _add_by_nibbles
    if kind == 4 and rows <= ISA.rows_by_codes:
        return _add_by_codes
    return _add_by_pairs if ISA.by_pairs and rows >= _ROWS_TO_PAIR else _add_by_bytes


def _add_by_codes(builder: Any, group: _Group, totals: list[list[Any]]) -> None:
    """For a few rows, applying a group's scale and offset to its sums costs less than to codes."""
    count = len(totals[0])
    scales, offsets = group.whole_parameters(count)
    for vector in range(count):
        parts = [constant(I32, _LANES, 0)] * len(totals)
        for quad, codes in enumerate(group.stored(vector)):
            if not vector:
                group.prefetch(quad)
            parts = [
                ISA.dot(builder, it, codes, group.inputs(i, quad)) for i, it in enumerate(parts)
            ]
        lanes = [*range(vector * _LANES, (vector + 1) * _LANES)]
        scale, offset = (picked(builder, each, lanes) for each in (scales, offsets))
        for row, (vectors, part) in enumerate(zip(totals, parts, strict=True)):
            total = builder.add(builder.load(vectors[vector]), builder.mul(part, scale))
            builder.store(
                builder.add(total, builder.mul(offset, group.input_sum(row))), vectors[vector]
            )


def _add_by_bytes(builder: Any, group: _Group, totals: list[list[Any]]) -> None:
    columns = range(len(totals[0]))
    for quad, weights in enumerate(zip(*map(group.bytes, columns), strict=True)):
        group.prefetch(quad)
        for row, vectors in enumerate(totals):
            inputs = group.inputs(row, quad)
            for total, each in zip(vectors, weights, strict=True):
                builder.store(ISA.dot(builder, builder.load(total), each, inputs), total)


def _add_by_pairs(builder: Any, group: _Group, totals: list[list[Any]]) -> None:
    """One instruction multiplies two quads of two rows by those of two outputs.

    So two rows share their totals: the first has outputs 0 and 1 of each vector, and the second 2
    and 3, each as [output][row]. A last row that has no partner uses dot products.
    """
    quads = zip(*map(group.bytes, range(len(totals[0]))), strict=True)
    for quad, *both in zip(range(0, group.quads, 2), quads, quads, strict=True):
        for each in quad, quad + 1:
            group.prefetch(each)
        for vector, weights in enumerate(zip(*both, strict=True)):
            first, second = (viewed(builder, each, I32) for each in weights)
            halves = [picked(builder, first, it, second) for it in ([0, 4, 1, 5], [2, 6, 3, 7])]
            for row in range(0, len(totals) - 1, 2):
                inputs = group.paired_inputs(row, quad)
                for vectors, half in zip(totals[row : row + 2], halves, strict=True):
                    added = ISA.multiply_pairs(builder, builder.load(vectors[vector]), half, inputs)
                    builder.store(added, vectors[vector])
            for index, each in enumerate(weights if len(totals) % 2 else (), quad):
                total, inputs = totals[-1][vector], group.inputs(len(totals) - 1, index)
                builder.store(ISA.dot(builder, builder.load(total), each, inputs), total)


def _unpaired(builder: Any, totals: list[list[Any]]) -> list[list[Any]]:
    """From the totals of `_add_by_pairs` to each row's own."""
    rows = list(totals)
    for row in range(len(totals) - len(totals) % 2):
        first, lanes = row - row % 2, [*range(row % 2, 8, 2)]
        halves = zip(*totals[first : first + 2], strict=True)
        rows[row] = [picked(builder, low, lanes, high) for low, high in halves]
    return rows


def _add_by_nibbles(builder: Any, group: _Group, totals: list[list[Any]]) -> None:
    """A group's products with nibbles sum within 16 bits. Widening applies its scale."""

    def add(total: Any, left: Any, right: Any) -> None:
        products = ISA.multiply_words(builder, left, right)
        builder.store(builder.add(builder.load(total), products), total)

    columns = range(len(totals[0]))
    for plane, planes in enumerate(zip(*map(group.planes, columns), strict=True)):
        parts = [[constant(I16, 2 * _LANES, 0)] * len(columns) for _ in totals]
        for quad, weights in enumerate(zip(*(nibbles for nibbles, _ in planes), strict=True)):
            if not plane:
                group.prefetch(quad)
            for row, vectors in enumerate(parts):
                inputs = viewed(builder, group.inputs(row, quad), I8)
                for vector, each in enumerate(weights):
                    nibbles = viewed(builder, each, I8)
                    products = ISA.multiply_bytes(builder, nibbles, inputs)
                    vectors[vector] = _in_order(builder, builder.add(vectors[vector], products))
        for vectors, sums in zip(totals, parts, strict=True):
            for total, part, (_, factor) in zip(vectors, sums, planes, strict=True):
                add(total, part, factor)
    for vector in columns if group.kind == 4 else ():
        spread = viewed(builder, group.parameters(vector)[1], I32)
        offset = viewed(builder, builder.and_(spread, like(spread, 255)), I16)
        for row, vectors in enumerate(totals):
            add(vectors[vector], offset, viewed(builder, group.input_sum(row), I16))


def _in_order(builder: Any, value: Any) -> Any:
    """The same value. LLVM would otherwise regroup a chain of sums, and spill their terms."""
    return builder.asm(ir.FunctionType(value.type, [value.type]), "", "=v,0", [value], True)


@njit(inline="always")
def prepared_panel(
    kind: int, k_blocks: int, panel: int, size: int, following: int, rows: int
) -> tuple[int, int, int, int]:
    """The `kind`, `panel`, `ahead` and `ahead_step` with which to multiply so many rows.

    One tile of MR rows reads the panel as it arrives. Several each fetch a share of the next.
    """
    tiles = (rows + MR - 1) // MR
    is_streamed = tiles == 1 and following == panel + size
    distance = _BYTES_AHEAD // 2 if rows <= _FEW_ROWS else _BYTES_AHEAD
    ahead = panel + distance if is_streamed else following
    if kind != 8 and tiles >= _TILES_TO_WIDEN and not BY_NIBBLES:
        wide = room_for(k_blocks * WIDE_BLOCK)
        _widen(kind, k_blocks, panel, wide)
        kind, panel = 8, wide
    return kind, panel, ahead, size // (k_blocks * tiles)


@task
def sum_panel(arguments: Any, index: int) -> None:
    """Fill in a panel's part of `byte_sums`, once, as the weights are loaded."""
    step = carray(arguments, 1, STEP)[0]
    starts = integers_at(step.starts)
    bits = 8 if starts[index + 1] - starts[index] == step.k_blocks * WIDE_BLOCK else 4
    sum_bytes(bits, step.k_blocks, step.data + starts[index], step.byte_sums + 4 * index * NR)


@task
def multiply_panel(arguments: Any, item: int) -> None:
    step = carray(arguments, 1, STEP)[0]
    row_block, index = divmod(item, step.panels)
    frame, starts, k_blocks = integers_at(step.frame), integers_at(step.starts), step.k_blocks
    start = row_block * ROWS_PER_TASK
    stop = min(integers_at(frame[COUNT])[0], start + ROWS_PER_TASK)
    panel, size = step.data + starts[index], starts[index + 1] - starts[index]
    bits = 8 if size == k_blocks * WIDE_BLOCK else 4
    depth, column = k_blocks * K_BLOCK, index * NR
    scales, biases = step.scales + 4 * column, step.biases + 4 * column
    byte_sums = step.byte_sums + 4 * column
    bits, panel, ahead, ahead_step = prepared_panel(
        bits, k_blocks, panel, size, panel + size, stop - start
    )
    sums = room_for(4 * MR * NR)
    if step.low_rank:
        prefetch_up(step, frame, index, start, stop)
    for first in range(start, stop, MR):
        rows = min(MR, stop - first)
        inputs = frame[QUANTIZED] + first * depth
        group_sums = frame[GROUP_SUMS] + 4 * first * depth // GROUP
        _multiply_tile(bits, rows, k_blocks, panel, inputs, group_sums, sums, ahead, ahead_step)
        ahead += ahead_step * k_blocks
        for row in range(first, first + rows):
            plus = row_address(frame, step.plus, row, step.width, column)
            out = row_address(frame, step.target, row, step.width, column)
            own, shift_and_sum = sums + 4 * NR * (row - first), frame[ROW_SUMS] + 8 * row
            factor = floats_at(frame[ROW_SCALES])[row]
            dequantize(own, byte_sums, shift_and_sum, scales, biases, plus, out, factor, 1.0)
        if step.low_rank:
            add_up(step, frame, index, first, first + rows)
