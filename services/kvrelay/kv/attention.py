"""Attention over paged keys and values, planned once for a batch and run for each layer."""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from kvrelay.core.config import BLOCK_SIZE
from kvrelay.core.layers import Heads
from kvrelay.kv import kernel
from kvrelay.kv.threads import ParallelFor


@dataclass(frozen=True)
class Run:
    """Consecutive tokens of one sequence, and the slab of each of the sequence's blocks.

    Each token attends to itself and all before it, or to the first `visible` keys if that is set.
    """

    slabs: Sequence[int]
    start: int
    count: int
    visible: int | None = None


class Attention:
    """Rows are the runs' tokens in order. A row's result does not depend on the other rows.

    `storage` is contiguous float16 that divides into slabs; see `kernel` for their layout.
    """

    def __init__(
        self,
        heads: Heads,
        storage: NDArray[np.float16],
        runs: Sequence[Run],
        parallel_for: ParallelFor,
        rope: NDArray[np.float32] | None = None,
    ) -> None:
        arrays = _plan(heads, runs)
        self._heads = heads
        self._parallel_for = parallel_for
        self._tokens = len(arrays["positions"])
        self._tasks = len(arrays["tasks"]) // 3
        self._out = torch.empty(self._tokens, heads.queries * heads.size)
        self._kept_alive = (arrays, storage, rope)
        self._call = kernel.Call(
            heads=heads.queries,
            kv_heads=heads.kv,
            head_dim=heads.size,
            slabs=storage.ctypes.data,
            rope=0 if rope is None else rope.ctypes.data,
            tokens=self._tokens,
            out=self._out.data_ptr(),
            **{name: array.ctypes.data for name, array in arrays.items()},
        )
        self._address = ctypes.addressof(self._call)
        slab_count = storage.size // (2 * heads.kv * heads.size * BLOCK_SIZE)
        self._layers = slab_count - int(arrays["tables"].max())
        if rope is not None and arrays["positions"].max() >= len(rope):
            raise IndexError("a position lies past the end of the context")

    def store(self, rows: torch.Tensor, layer: int = 0) -> None:
        """Write the keys and values with which each row ends, into each slab plus `layer`."""
        self._point_at(rows, layer, 2 * self._heads.kv)
        tasks = -(-self._tokens // kernel.TOKENS_PER_STORE)
        self._parallel_for(kernel.store.address, self._address, tasks)

    def attend(
        self, rows: torch.Tensor, layer: int = 0, hidden_keys: NDArray[np.bool_] | None = None
    ) -> torch.Tensor:
        """Attend with the queries with which each row begins. The next call reuses the result.

        `hidden_keys` has an entry for each visible key, and is true for those to leave out.
        """
        self._point_at(rows, layer, self._heads.queries)
        bias = None if hidden_keys is None else np.where(hidden_keys, -np.inf, 0).astype(np.float32)
        self._call.bias = 0 if bias is None else bias.ctypes.data
        self._parallel_for(kernel.attend.address, self._address, self._tasks)
        return self._out

    def _point_at(self, rows: torch.Tensor, layer: int, least_heads: int) -> None:
        tokens, width = rows.shape
        fits = tokens == self._tokens and width >= least_heads * self._heads.size
        if not (fits and rows.dtype is torch.float32 and rows.is_contiguous()):
            raise ValueError(f"attention cannot take {rows.dtype} rows of shape {rows.shape}")
        if not 0 <= layer < self._layers:
            raise IndexError("a block lies outside the KV storage")
        call = self._call
        call.rows, call.row_size, call.layer = rows.data_ptr(), width, layer


def _plan(heads: Heads, runs: Sequence[Run]) -> dict[str, NDArray[np.int64]]:
    positions: list[int] = []
    visible: list[int] = []
    table_starts: list[int] = []
    tables: list[int] = []
    tasks: list[int] = []
    group = heads.queries // heads.kv
    for run in runs:
        stop = run.start + run.count
        if max(stop if run.visible is None else run.visible, 1) > len(run.slabs) * BLOCK_SIZE:
            raise IndexError("a sequence has more positions than its blocks hold")
        queries = range(len(positions) * group, (len(positions) + run.count) * group)
        for head in range(heads.kv):
            for first in queries[:: kernel.QUERIES_PER_TASK]:
                tasks += (head, first, min(kernel.QUERIES_PER_TASK, queries.stop - first))
        positions += range(run.start, stop)
        if run.visible is None:
            visible += range(run.start + 1, stop + 1)
        else:
            visible += [run.visible] * run.count
        table_starts += [len(tables)] * run.count
        tables += run.slabs
    lists = {
        "positions": positions,
        "visible": visible,
        "table_starts": table_starts,
        "tables": tables,
        "tasks": tasks,
    }
    return {name: np.array(values, np.int64) for name, values in lists.items()}
