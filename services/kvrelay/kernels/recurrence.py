"""A decoder's recurrent layers, planned once for a batch and run for each layer."""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvrelay.core.cache_layout import CacheLayout
from kvrelay.core.config import TextConfig
from kvrelay.core.layers import DeltaNetLayer, RecurrentLayer
from kvrelay.kernels.memory import empty_rows
from kvrelay.kernels.recurrent_kernel import RUN, RecurrentCall
from kvrelay.kernels.threads import ParallelFor


@dataclass(frozen=True)
class StateRun:
    """Consecutive tokens of one sequence, and the blocks that hold its state.

    A state cannot go back, so it must not advance over draft tokens. If `replay_inputs` is given,
    as [layer, token, width], the state stops that many tokens short, and their inputs are saved.
    """

    blocks: Sequence[int]
    count: int
    replay_inputs: Tensor | None = None


def table_shapes(layer: RecurrentLayer) -> dict[str, tuple[int, ...]]:
    """The tables that the kernel needs for a layer, by their names in `RecurrentCall`."""
    weights = {"weights": (layer.taps, layer.channels)}
    if isinstance(layer, DeltaNetLayer):
        return weights | dict.fromkeys(("decay_rates", "decay_biases"), (layer.value_heads,))
    return weights | {"biases": (layer.channels,)}


class RecurrentWeights:
    """One layer's sizes and tables, as a `RecurrentCall` that still lacks a batch and its rows."""

    def __init__(self, config: TextConfig, index: int, **tensors: Tensor) -> None:
        layer = config.recurrent_layers[index]
        shapes = {name: tuple(each.shape) for name, each in tensors.items()}
        if shapes != table_shapes(layer):
            raise ValueError(f"layer {index} has the tables {shapes}, not {table_shapes(layer)}")
        self._kept_alive = {name: each.float().contiguous() for name, each in tensors.items()}
        self.task = _task_of(layer)
        self.call = RecurrentCall(
            units=layer.units,
            unit_size=layer.state_size // layer.units,
            channels=layer.channels,
            taps=layer.taps,
            row_size=layer.row_width,
            out_size=layer.result_width,
            layer=list(config.recurrent_layers).index(index),
            eps=config.norm_eps,
            **{name: each.data_ptr() for name, each in self._kept_alive.items()},
        )
        if isinstance(layer, DeltaNetLayer):
            self.call.key_size, self.call.value_size = layer.key_size, layer.value_size
            self.call.value_heads = layer.value_heads


class Recurrence:
    """Rows are the runs' tokens in order. A row's result does not depend on the other runs."""

    def __init__(
        self,
        config: TextConfig,
        layout: CacheLayout,
        pool: NDArray[np.uint8],
        runs: Sequence[StateRun],
        parallel_for: ParallelFor,
    ) -> None:
        layer = next(iter(config.recurrent_layers.values()))
        blocks = np.array([run.blocks for run in runs], np.int64)
        if blocks.shape != (len(runs), layout.state_blocks):
            raise IndexError(f"a sequence's state needs {layout.state_blocks} blocks")
        if blocks.min() < 0 or blocks.max() >= len(pool):
            raise IndexError("a block lies outside the KV storage")
        entries, tokens = np.zeros(len(runs), RUN), 0
        for index, run in enumerate(runs):
            kept, saved = _kept(run, len(config.recurrent_layers), layer.row_width)
            entries[index] = tokens, run.count, kept, index * layout.state_blocks, saved
            tokens += run.count
        addresses = pool.ctypes.data + blocks * pool.strides[0]
        tasks = len(runs) * layer.units
        self._fields = entries.ctypes.data, addresses.ctypes.data, tasks, layout.units_in_a_block
        self._kept_alive = entries, addresses, pool, runs
        self._shape = tokens, layer.row_width
        self._out = empty_rows(tokens, layer.result_width)
        self._parallel_for = parallel_for

    def mix(self, rows: Tensor, weights: RecurrentWeights) -> Tensor:
        """Move one layer's states on by these rows. The next call reuses the result."""
        if not (rows.shape == self._shape and rows.dtype is torch.float32 and rows.is_contiguous()):
            raise ValueError(f"a recurrence cannot take {rows.dtype} rows of shape {rows.shape}")
        call = weights.call
        call.runs, call.blocks, call.task_count, call.units_in_a_block = self._fields
        call.rows, call.out = rows.data_ptr(), self._out.data_ptr()
        self._parallel_for(weights.task, ctypes.addressof(call), call.task_count)
        return self._out

    def batch_fields(self, tokens: int) -> tuple[int, ...]:
        """The fields of `RecurrentCall` that all layers share, for a `Chain`."""
        if tokens != self._shape[0]:
            raise ValueError(f"a recurrence for {self._shape[0]} tokens cannot take {tokens} rows")
        return self._fields


def _task_of(layer: RecurrentLayer) -> int:
    """Imported late, so that a model compiles only the kernel that it runs."""
    if isinstance(layer, DeltaNetLayer):
        from kvrelay.kernels import delta_net

        return delta_net.mix.address
    from kvrelay.kernels import short_conv

    return short_conv.mix.address


def _kept(run: StateRun, layers: int, width: int) -> tuple[int, int]:
    """How many of its tokens the state keeps, and the address at which to save the rest."""
    if (room := run.replay_inputs) is None:
        return run.count, 0
    saved = room.shape[1]
    fits = room.shape == (layers, saved, width) and saved <= run.count
    if not (fits and room.dtype is torch.float32 and room.is_cpu and room.is_contiguous()):
        raise ValueError(f"{run.count} tokens cannot save {room.dtype} of shape {room.shape}")
    return run.count - saved, room.data_ptr()
