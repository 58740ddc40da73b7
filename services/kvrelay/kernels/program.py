"""A block as native code runs it: a list of steps, each either a matmul or a pass over each row."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numba import carray, njit
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from kvrelay.core.errors import BundleError
from kvrelay.kernels.llvm import CACHE_LINE, atomic_add, integers_at, pointer_to, room_for, task
from kvrelay.kernels.low_rank import RowAdapters
from kvrelay.kernels.memory import HUGE_PAGE, empty_rows, huge_pages
from kvrelay.kernels.packed import K_BLOCK, NR, padded
from kvrelay.kernels.stages import Stage, Stages, run_task
from kvrelay.kernels.threads import ParallelFor

MAX_ROWS = 2048  # in one native call. Room for rows that are never used costs no memory
ROWS_PER_TASK = 128  # of a matmul, few enough that their bytes stay in the L2 cache
# Many rows of a small piece go in *bands*: one task takes so many rows through every step, so that
# they stay in its core's L2 cache. Each band reads all the weights, which must stay in the L3.
_BAND_ROWS = 64
_BANDS_FOR_A_THREAD = 4  # at least, or the threads would finish too far apart
_MOST_BAND_WEIGHTS = 12 << 20
_LEAST_MAPPING = 128 * HUGE_PAGE
ROUTER_ROWS = 16  # in one task of a router
_BLOCK_ROWS = 1, ROWS_PER_TASK, _BAND_ROWS, ROUTER_ROWS

# A *frame* is an int64 array of addresses. It begins with these, and the slots follow.
(
    COUNT,  # int64: the number of rows
    QUANTIZED,  # int8: the input of the next matmuls, as [rows / MR][groups][MR][32]
    GROUP_SUMS,  # int32 [rows / MR][groups][MR], only where the matmul reads them
    ROW_SUMS,  # int32 [rows, 2]: each quantized row's shift and sum
    ROW_SCALES,  # float32 [rows]
    ADAPTERS,  # int64 [rows]: the number of each row's adapter, or 0 for none
    RANKS,  # each row times its adapter's `down`: see `low_rank_kernel.py`
    SLOTS,
) = range(8)

_STEP_FIELDS = (
    "task",  # the address of the kernel
    "frame",
    "width",  # of the result, padded
    # Slots of the frame, each with float32 [rows, width]. Slot 0 holds the address 0: none.
    *("source", "times", "plus", "target"),
    # For a pass over each row:
    "norm",  # the width without padding for an RMSNorm of `source`, or 0
    "centres",  # 1 to subtract the mean first, which makes that a LayerNorm
    "activation",  # float32 [5]: see `rows.py`
    "gain",  # float32 [width]
    "shift",  # float32 [width], in place of `plus`, with the Hadamard matrix's factor
    "hadamard",  # the size of the matrix, or 0
    "quantizes",  # 1 to leave the result in QUANTIZED, and not in `target`
    "remainder",  # 1 to quantize instead what quantizing the result would lose
    "gate",  # float32 [width]: the sigmoid of its product with `gated_by` multiplies the row
    "gated_by",  # a slot
    "scaled_by",  # a slot of one number a row. `source` is first multiplied by it, plus `biases`
    "whole_scales",  # such a slot, for the scales with which to round `target`: see `lent.py`
    # For a matmul:
    "panels",
    "k_blocks",
    "data",
    "starts",  # int64 [panels + 1]
    "byte_sums",  # int32 [width]: the sum of each output's weight bytes
    "scales",
    "biases",
    # For a pass that quantizes and for a matmul, if any adapter has a term there:
    "low_rank",  # the table of `downs` or of `ups`: see `low_rank.py`
    "adapters",  # one more than there are
    "rank_bytes",  # of a row of RANKS
    # For each step of a routed MLP:
    "experts",  # its CALL: see `router_kernel.py`
    "tasks",  # for each `per` rows, or if that is 0, for each of `items`
    "per",
    "items",  # which an earlier step may set
)
STEP = np.dtype([*((name, np.int64) for name in _STEP_FIELDS), ("eps", np.float64)])


_STEP_BYTES = STEP.itemsize


@njit(inline="always")
def row_address(frame: Any, slot: int, row: int, width: int, column: int = 0) -> int:
    return frame[SLOTS + slot] + 4 * (row * width + column) if slot else 0


class RowCount:
    """What native code reads: how many rows there are, and how many blocks of each size.

    It also has the number of each row's adapter.
    """

    def __init__(self) -> None:
        self._values = np.zeros(len(_BLOCK_ROWS), np.int64)
        self.rows = self._values.ctypes.data
        self._adapters = np.zeros(MAX_ROWS, np.int64)
        self.adapters = self._adapters.ctypes.data

    def set(self, rows: int, adapters: RowAdapters | None) -> None:
        self._adapters[:rows] = 0 if adapters is None else adapters
        self._values[:] = [-(-rows // size) for size in _BLOCK_ROWS]

    def blocks(self, size: int) -> int:
        """The address of the number of blocks of so many rows."""
        return self.rows + 8 * _BLOCK_ROWS.index(size)


class Workspace:
    """The threads and scratch memory that a model's programs share. One may run at a time."""

    def __init__(self, parallel_for: ParallelFor, threads: int) -> None:
        self.parallel_for = parallel_for
        self.threads = threads
        self._buffers: dict[tuple[int | str, int], Tensor] = {}
        self._free = torch.empty(0, dtype=torch.uint8)

    def take(self, size: int) -> Tensor:
        """Zeroed bytes that follow the last ones taken, so that small arrays share huge pages."""
        if size > len(self._free):
            mapping = huge_pages(max(size + -size % HUGE_PAGE, _LEAST_MAPPING))
            self._free = torch.frombuffer(mapping, dtype=torch.uint8)
        taken, self._free = self._free[:size], self._free[size + -size % CACHE_LINE :]
        return taken

    def address(self, index: int | str, row_bytes: int) -> int:
        """Room for MAX_ROWS rows. Programs that give the same arguments get the same room."""
        key = index, row_bytes
        if key not in self._buffers:
            self._buffers[key] = self.take(MAX_ROWS * row_bytes)
        return self._buffers[key].data_ptr()

    def floats(self, index: int, width: int) -> Tensor:
        """The same room, as float32 [MAX_ROWS, width]."""
        self.address(index, 4 * width)
        return self._buffers[index, 4 * width].view(torch.float32).view(MAX_ROWS, width)


@njit(inline="always")
def _claim(flags: int, count: int) -> int:
    """The index of a flag that was 0, and is now held. There is one for each thread."""
    index = 0
    while atomic_add(flags + index * CACHE_LINE, 1):
        atomic_add(flags + index * CACHE_LINE, -1)
        index = (index + 1) % count
    return index


@task
def _run_band(arguments: Any, band: int) -> None:
    steps_at, step_count, frame_at, places, row_bytes = carray(arguments, 9, np.int64)[:5]
    rooms, room_bytes, flags, threads = carray(arguments, 9, np.int64)[5:]
    first, shared, sizes = band * _BAND_ROWS, integers_at(frame_at), integers_at(row_bytes)
    room = _claim(flags, threads)
    count, own_frame, scratch = room_for(8), room_for(8 * places), rooms + room * room_bytes
    rows = integers_at(count)[0] = min(_BAND_ROWS, integers_at(shared[COUNT])[0] - first)
    frame = integers_at(own_frame)
    for place in range(places):
        if sizes[place] > 0:
            frame[place], scratch = scratch, scratch + _BAND_ROWS * sizes[place]
        else:
            frame[place] = shared[place] - first * sizes[place]
    frame[COUNT], own_step = count, room_for(_STEP_BYTES)
    steps, copy = (
        carray(pointer_to(steps_at), step_count, STEP),
        carray(pointer_to(own_step), 1, STEP),
    )
    for index in range(step_count):
        copy[0] = steps[index]
        step = copy[0]
        step.frame = own_frame
        for item in range(step.panels or rows):
            run_task(step.task, own_step, item)
    atomic_add(flags + room * CACHE_LINE, -1)


class Program:
    """Call it with float32 [rows, width] tensors, or link it into a `Chain`.

    `inputs` and `outputs` give the width of each of their slots. `scratch` gives the bytes that a
    row takes at each other place of the frame.
    """

    def __init__(
        self,
        steps: NDArray[Any],
        scratch: dict[int, int],
        inputs: dict[int, int],
        outputs: dict[int, int],
        workspace: Workspace,
        kept_alive: Sequence[object],
    ) -> None:
        self.threads = workspace.threads
        self.input_widths, self.output_widths = [*inputs.values()], [*outputs.values()]
        # Attention and the recurrences know nothing of padding.
        self.can_be_chained = not any(width % K_BLOCK for width in (inputs | outputs).values())
        self._places = [SLOTS + slot for slot in (*inputs, *outputs)]
        self._row_bytes = np.array([4 * padded(n) for n in (*inputs.values(), *outputs.values())])
        self._max_rows = MAX_ROWS
        frame = np.zeros(max(*scratch, *self._places) + 1, np.int64)
        for place, size in scratch.items():
            frame[place] = workspace.address(place, size)
        self._steps, self._frame = steps, frame
        self._layout = scratch, inputs, outputs, workspace
        self._kept_alive = [workspace, *kept_alive]
        self._count = RowCount()
        stages = self._bound(frame, self._count)
        self._stages = Stages(stages, workspace.parallel_for, self.threads)
        bands = self._in_bands(scratch, workspace)
        self._bands = Stages([bands], workspace.parallel_for, self.threads) if bands else None

    def __call__(self, *inputs: Tensor, adapters: RowAdapters | None = None) -> list[Tensor]:
        """No number in `adapters` may be above the count of those that it was built with."""
        count = inputs[0].shape[0]
        held = [_padded_rows(x, count, n) for x, n in zip(inputs, self.input_widths, strict=True)]
        outputs = [empty_rows(count, padded(width)) for width in self.output_widths]
        starts = [each.data_ptr() for each in (*held, *outputs)]
        for first in range(0, count, self._max_rows):
            rows = min(self._max_rows, count - first)
            self._frame[self._places] = starts + first * self._row_bytes if first else starts
            self._count.set(rows, None if adapters is None else adapters[first : first + rows])
            self._run(rows)
        return [
            each[:, :width].contiguous() if width % K_BLOCK else each
            for each, width in zip(outputs, self.output_widths, strict=True)
        ]

    def _run(self, count: int) -> None:
        is_many = count >= _BAND_ROWS * _BANDS_FOR_A_THREAD * self.threads
        (self._bands if self._bands and is_many else self._stages).run()

    def with_remainders(self) -> "Program":
        """The same, with 16 bits to each activation, for twice the arithmetic.

        Each matmul is followed by another, which adds the product with what rounding left over.
        """
        zeros = np.zeros(self._steps["width"].max(), np.float32)
        steps: list[NDArray[Any]] = []
        for step in np.split(self._steps, len(self._steps)):
            if step["quantizes"]:
                quantizing, remainder = step, step.copy()
                remainder["remainder"] = 1
            elif step["panels"]:
                again = step.copy()
                again["plus"], again["biases"] = step["target"], zeros.ctypes.data
                steps += [quantizing, step, remainder, again]
            else:
                steps.append(step)
        return Program(np.concatenate(steps), *self._layout, [self, zeros])

    def stages(self, count: RowCount, inputs: Sequence[int], outputs: Sequence[int]) -> list[Stage]:
        """`inputs` and `outputs` are the addresses of float32 rows."""
        frame = self._frame.copy()
        frame[self._places] = [*inputs, *outputs]
        return self._bound(frame, count)

    def _in_bands(self, scratch: dict[int, int], workspace: Workspace) -> Stage | None:
        steps, scratch_bytes = self._steps, _BAND_ROWS * sum(scratch.values())
        weights = (steps["panels"] * steps["k_blocks"]).sum() * NR * K_BLOCK
        if weights > _MOST_BAND_WEIGHTS or steps["experts"].any():
            return None
        sizes = np.zeros_like(self._frame)  # of a row, and negative for the inputs and outputs
        sizes[[*scratch, ADAPTERS]] = [*scratch.values(), -8]
        sizes[self._places] = -self._row_bytes
        frame = self._frame.ctypes.data, len(sizes), sizes.ctypes.data
        rooms = workspace.address(COUNT, -(-scratch_bytes * self.threads // MAX_ROWS))
        flags = np.zeros((self.threads, CACHE_LINE // 8), np.int64)
        own = rooms, scratch_bytes, flags.ctypes.data, self.threads
        arguments = np.array([steps.ctypes.data, len(steps), *frame, *own], np.int64)
        self._kept_alive += [sizes, flags, arguments]
        return Stage(_run_band.address, arguments.ctypes.data, self._count.blocks(_BAND_ROWS))

    def _bound(self, frame: NDArray[np.int64], count: RowCount) -> list[Stage]:
        """A matmul has a task for each panel and block of rows, and any other step for each row."""
        steps = self._steps.copy()
        steps["frame"], frame[COUNT] = frame.ctypes.data, count.rows
        frame[ADAPTERS] = count.adapters
        self._kept_alive += [steps, frame]
        stages = []
        for index, step in enumerate(steps):
            if step["panels"]:
                items = count.blocks(ROWS_PER_TASK), step["panels"]
            elif step["experts"] and not step["per"]:
                items = steps["items"][index:].ctypes.data, step["tasks"]
            else:
                items = count.blocks(step["per"] or 1), step["tasks"] or 1
            stages.append(Stage(step["task"], steps[index:].ctypes.data, *items))
        return stages


def require(fits: bool) -> None:
    """The kernels check no index, so every size is checked as a program is built."""
    if not fits:
        raise BundleError("a packed piece has weights whose sizes do not fit together")


def _padded_rows(rows: Tensor, count: int, width: int) -> Tensor:
    if rows.shape != (count, width) or rows.dtype is not torch.float32:
        raise ValueError(f"the piece cannot take {rows.dtype} rows of shape {rows.shape}")
    return (functional.pad(rows, (0, -width % K_BLOCK)) if width % K_BLOCK else rows).contiguous()
