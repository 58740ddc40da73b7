"""Attention over paged keys and values, planned once for a batch and run for each layer."""

import ctypes
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from kvrelay.core.cache_layout import BLOCK_SIZE, KVDType, blocks_for
from kvrelay.core.layers import Heads, QueryGrowth
from kvrelay.kernels.attention_kernel import (
    OF_A_BATCH,
    QUERIES_PER_TASK,
    SPAN,
    AttentionCall,
    result_width,
)
from kvrelay.kernels.elementary import log
from kvrelay.kernels.memory import empty_rows
from kvrelay.kernels.threads import ParallelFor

# A run is cut into its spans if one of its tasks would be over this part of a thread's work.
_LARGEST_SHARE = 1 / 8


class AttentionKernel(NamedTuple):
    """How attention is run: over which type of KV, and on which threads."""

    dtype: KVDType
    parallel_for: ParallelFor
    threads: int = 1

    @property
    def tasks(self) -> Any:
        """The module with the type's `store` and `attend`. Importing it compiles them."""
        return import_module(f"kvrelay.kernels.attention_{self.dtype}")

    def storage(self, heads: Heads, slabs: int) -> NDArray[np.uint8]:
        """Room for one layer's KV, outside any pool."""
        size = heads.kv * BLOCK_SIZE * self.dtype.position_bytes(heads.size)
        # torch aligns to a cache line and NumPy does not, which would split most vector loads.
        return torch.empty(slabs, size, dtype=torch.uint8, device="cpu").numpy()


@dataclass(frozen=True)
class Run:
    """Consecutive tokens of one sequence, and the slab of each of the sequence's blocks.

    Each token attends to itself and all before it, or to the first `visible` keys if that is set.
    """

    slabs: Sequence[int]
    start: int
    count: int
    visible: int | None = None


class HeadWeights:
    """One layer's per-head norms, key bias, sinks and gates, as fields of `AttentionCall`."""

    def __init__(
        self,
        heads: Heads,
        eps: float = 0.0,
        value_norm: bool = False,
        gates: int = 0,
        **tensors: torch.Tensor,
    ) -> None:
        sizes = dict.fromkeys(("query_norm", "key_norm"), heads.size)
        sizes |= {"key_bias": heads.kv * heads.size, "sinks": heads.queries}
        self._kept_alive = {name: each.float().contiguous() for name, each in tensors.items()}
        self.fields: dict[str, float] = dict.fromkeys(sizes, 0)
        self.fields |= {"eps": eps, "value_norm": value_norm, "gates": gates}
        for name, tensor in self._kept_alive.items():
            if tensor.numel() != sizes[name]:
                raise ValueError(f"{name} has {tensor.numel()} values, not {sizes[name]}")
            self.fields[name] = tensor.data_ptr()


class Attention:
    """Rows are the runs' tokens in order. A row's result does not depend on the other rows.

    `storage` is contiguous, and divides into slabs. A layer's part of a block begins at a slab.
    By default a slab is as large as this layer's share of a block. `rope` has a row for each
    position, or with `rope_by_token` for each of the tokens. `rope_starts` gives each run's row for
    position 0, where that is not the first.
    """

    def __init__(
        self,
        heads: Heads,
        storage: NDArray[np.uint8],
        runs: Sequence[Run],
        kernel: AttentionKernel,
        rope: NDArray[np.float32] | None = None,
        *,
        window: int | None = None,
        query_growth: QueryGrowth | None = None,
        slab_bytes: int | None = None,
        rope_by_token: bool = False,
        rope_starts: Sequence[int] = (),
    ) -> None:
        arrays: dict[str, NDArray[Any]] = _plan(heads, runs, window, kernel.threads)
        positions = arrays["positions"]
        arrays["rope_rows"] = np.arange(len(positions)) if rope_by_token else positions
        if any(rope_starts):
            arrays["rope_rows"] = positions + np.repeat(rope_starts, [run.count for run in runs])
        if query_growth:
            arrays["query_gains"] = _query_gains(query_growth, positions.tolist())
        head_bytes = BLOCK_SIZE * kernel.dtype.position_bytes(heads.size)
        layer_bytes = heads.kv * head_bytes
        slab_bytes = slab_bytes or layer_bytes
        self._heads, self._parallel_for = heads, kernel.parallel_for
        self._kernel = kernel.tasks
        self._tokens, self._tasks = len(positions), len(arrays["arrivals"])
        self._store_tasks = heads.kv * blocks_for(self._tokens)
        longest = max(run.count for run in runs) * heads.queries // heads.kv
        self._out = empty_rows(self._tokens, heads.queries * heads.size)
        self._kept_alive = (arrays, storage, rope)
        self._call = AttentionCall(
            heads=heads.queries,
            kv_heads=heads.kv,
            head_dim=heads.size,
            window=window or 0,
            slabs=storage.ctypes.data,
            slab_bytes=slab_bytes,
            # In float16, the keys of all heads come before their values.
            head_stride=head_bytes if kernel.dtype is KVDType.INT8 else head_bytes // 2,
            rope=0 if rope is None else rope.ctypes.data,
            rope_dim=0 if rope is None else rope.shape[1],
            tokens=self._tokens,
            task_count=self._tasks,
            store_tasks=self._store_tasks * (longest > QUERIES_PER_TASK),
            out=self._out.data_ptr(),
            **{name: array.ctypes.data for name, array in arrays.items()},
        )
        self._address = ctypes.addressof(self._call)
        self._first_slabs = (storage.nbytes - layer_bytes) // slab_bytes + 1  # that can begin one
        self._use_tables(arrays["block_tables"])
        if rope is not None and arrays["rope_rows"].max() >= len(rope):
            raise IndexError("a position lies past the end of the context")

    def with_slabs(self, slabs: list[int]) -> "Attention":
        """The same plan over other blocks, which is quicker than a new one. Both write one buffer.

        `slabs` takes the place of the runs' own, laid end to end.
        """
        if len(slabs) != len(self._tables):
            raise IndexError(f"the runs have {len(self._tables)} blocks, not {len(slabs)}")
        other = copy(self)
        other._call = AttentionCall.from_buffer_copy(self._call)
        other._use_tables(np.array(slabs, np.int64))
        other._address = ctypes.addressof(other._call)
        return other

    def use(self, weights: HeadWeights) -> None:
        """Apply these weights in the calls from now on."""
        self._weights = weights
        for name, value in weights.fields.items():
            setattr(self._call, name, value)

    def store(self, rows: torch.Tensor, layer: int = 0) -> None:
        """Write the keys and values with which each row ends, into each slab plus `layer`."""
        self._point_at(rows, layer, 2 * self._heads.kv)
        self._parallel_for(self._kernel.store.address, self._address, self._store_tasks)

    def store_and_attend(self, rows: torch.Tensor, layer: int = 0) -> torch.Tensor:
        """Store, then attend. The runs must be of different sequences. Short ones take one pass."""
        if self._call.store_tasks:
            self.store(rows, layer)
        self._point_at(rows, layer, self._heads.queries + 2 * self._heads.kv)
        self._call.shown, self._call.stores = 0, 1
        self._parallel_for(self._kernel.attend.address, self._address, self._tasks)
        return self._out

    def attend(
        self, rows: torch.Tensor, layer: int = 0, hidden_keys: NDArray[np.bool_] | None = None
    ) -> torch.Tensor:
        """Attend with the queries with which each row begins. The next call reuses the result.

        `hidden_keys` has an entry for each visible key, and is true for those to leave out.
        """
        self._point_at(rows, layer, self._heads.queries)
        self._call.shown = self._call.stores = 0
        if hidden_keys is not None:
            is_shown = np.pad(~hidden_keys, (0, -len(hidden_keys) % BLOCK_SIZE))
            shown = np.packbits(is_shown, bitorder="little")
            self._call.shown = shown.ctypes.data
        self._parallel_for(self._kernel.attend.address, self._address, self._tasks)
        return self._out

    def batch_fields(self, tokens: int, last_layer: int) -> NDArray[np.int64]:
        """The fields of `AttentionCall` that all layers up to `last_layer` share, for a `Chain`."""
        if tokens != self._tokens:
            raise ValueError(f"attention for {self._tokens} tokens cannot take {tokens} rows")
        self._require_layer(last_layer)
        return np.frombuffer(memoryview(self._call), np.int64, len(OF_A_BATCH))

    def _use_tables(self, tables: NDArray[np.int64]) -> None:
        self._tables, self._call.block_tables = tables, tables.ctypes.data
        # Read as unsigned, a negative slab is too large as well.
        self._layers = self._first_slabs - int(tables.view(np.uint64).max())

    def _require_layer(self, layer: int) -> None:
        if not 0 <= layer < self._layers:
            raise IndexError("a block lies outside the KV storage")

    def _point_at(self, rows: torch.Tensor, layer: int, least_heads: int) -> None:
        tokens, width = rows.shape
        fits = tokens == self._tokens and width >= least_heads * self._heads.size
        if not (fits and rows.dtype is torch.float32 and rows.is_contiguous()):
            raise ValueError(f"attention cannot take {rows.dtype} rows of shape {rows.shape}")
        self._require_layer(layer)
        call = self._call
        call.rows, call.row_size, call.layer = rows.data_ptr(), width, layer


def _query_gains(growth: QueryGrowth, positions: list[int]) -> NDArray[np.float32]:
    periods = [position // growth.period for position in positions]
    gains = {each: 1 + growth.rate * log(1 + each) for each in set(periods)}
    return np.array([gains[each] for each in periods], np.float32)


def _plan(
    heads: Heads, runs: Sequence[Run], window: int | None, threads: int
) -> dict[str, NDArray[Any]]:
    """The arrays of `AttentionCall` that say who attends to what, and in which tasks."""
    positions: list[int] = []
    visible: list[int] = []
    tables: list[int] = []
    group = heads.queries // heads.kv
    entries, work = [], 0
    for run in runs:
        stop = run.start + run.count
        seen = range(run.start + 1, stop + 1) if run.visible is None else [run.visible] * run.count
        if max(stop if run.visible is None else run.visible, 1) > len(run.slabs) * BLOCK_SIZE:
            raise IndexError("a sequence has more positions than its blocks hold")
        if run.count:
            first = max(seen[0] - window, 0) // SPAN if window else 0
            spans = -(-seen[-1] // SPAN) - first
            entries.append((len(positions), len(tables), first, spans, run.count * group))
            work += heads.kv * spans * run.count * group
        positions += range(run.start, stop)
        visible += seen
        tables += run.slabs
    rows, tasks, partials = [], 0, 0
    for token, table, first, spans, queries in entries:
        each, tiles = min(queries, QUERIES_PER_TASK), -(-queries // QUERIES_PER_TASK)
        is_large = threads > 1 and each * spans > _LARGEST_SHARE * work / threads
        # A run with tasks enough is left whole, since its spans' results would take much memory.
        parts = max(spans, 1) if is_large and (tiles == 1 or heads.kv * tiles < 2 * threads) else 1
        rows.append((token, tasks, table, first, parts, partials))
        tasks += (own := heads.kv * tiles * parts)
        partials += own * each * (parts > 1)
    rows.append((len(positions), tasks, 0, 0, 0, 0))
    lists = {"positions": positions, "visible": visible, "block_tables": tables, "runs": rows}
    return {name: np.array(values, np.int64) for name, values in lists.items()} | {
        "partials": np.empty((partials, result_width(heads.size)), np.float32),
        "arrivals": np.zeros(tasks, np.int64),
    }
