"""Attention within whole texts that lie end to end, with no KV kept: its plans and its calls."""

import math
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from kvrelay.core.layers import AttentionLayer
from kvrelay.kernels.memory import empty_rows
from kvrelay.kernels.simd import LOWEST_SCORE
from kvrelay.kernels.stages import Stage, Stages
from kvrelay.kernels.text_attention_kernel import CALL, QUERY_BLOCK, attend
from kvrelay.kernels.threads import ParallelFor

Floats = NDArray[np.float32]
# For each block of queries: its text's first row and length, the position of its first query, how
# many it has, and the row of their first result.
Blocks = NDArray[np.int64]

_MARGIN = 32  # of a table of biases, for the lanes and keys past a text's end


def query_blocks(lengths: list[int], most_rows: int) -> list[Blocks]:
    """Every query of these texts, in slices of up to `most_rows`. Each slice is for one call."""
    slices: list[list[tuple[int, ...]]] = [[]]
    row = result = 0
    for length in lengths:
        for first in range(0, length, QUERY_BLOCK):
            count = min(QUERY_BLOCK, length - first)
            if result and result + count > most_rows:
                slices, result = [*slices, []], 0
            slices[-1].append((row, length, first, count, result))
            result += count
        row += length
    return [np.array(blocks, np.int64) for blocks in slices]


def only_queries(lengths: list[int], position: int) -> Blocks:
    """One query of each text. A negative `position` counts from the end."""
    starts = zip(accumulate(lengths, initial=0), lengths, strict=False)
    return np.array([(row, n, position % n, 1, i) for i, (row, n) in enumerate(starts)], np.int64)


def bias_table(layer: AttentionLayer, context: int, relative: Floats | None) -> Floats | None:
    """What is added to a score, as [heads or 1, query's position - key's], with 0 in the middle.

    `relative` is a model's own biases in that form, whose ends stand for all further distances.
    """
    if layer.two_way and layer.window is None and relative is None:
        return None
    offsets = np.arange(-context - _MARGIN, context + _MARGIN + 1)
    table = np.zeros((1, len(offsets)), np.float32)
    if relative is not None:
        table = relative.take(offsets + relative.shape[1] // 2, 1, mode="clip") * math.log2(math.e)
    before, after = _reach(layer, context)
    table[:, (offsets > before) | (-offsets > after)] = LOWEST_SCORE
    return table


def _reach(layer: AttentionLayer, context: int) -> tuple[int, int]:
    before = (layer.window or context) - 1
    return before, before if layer.two_way else 0


class TextAttention:
    """One layer's attention. `norms` are the weights of the norms on its queries and keys."""

    def __init__(
        self,
        layer: AttentionLayer,
        biases: Floats | None,
        norms: tuple[Floats, Floats] | None,
        eps: float,
        context: int,
        parallel_for: ParallelFor,
        threads: int,
    ) -> None:
        self._layer, self._context, self._kept_alive = layer, context, (biases, norms)
        self._call = np.zeros(1, CALL)
        call, heads = self._call[0], layer.heads
        call["heads"], call["kv_heads"], call["size"] = heads.queries, heads.kv, heads.size
        (call["before"], call["after"]), call["eps"] = _reach(layer, context), eps
        if biases is not None:
            call["biases"] = biases[:, biases.shape[1] // 2 :].ctypes.data
            call["bias_stride"] = biases.shape[1] if len(biases) > 1 else 0
        if norms:
            call["query_norm"], call["key_norm"] = (each.ctypes.data for each in norms)
        stage = Stage(attend.address, self._call.ctypes.data, self._call["tasks"].ctypes.data)
        self._stages = Stages([stage], parallel_for, threads)

    def __call__(self, rows: Tensor, blocks: Blocks, angles: Floats | None) -> Tensor:
        """`rows` are the texts' queries, keys and values. `angles` is RoPE's table."""
        start, length, _, count, result = blocks[-1].tolist()
        positions = self._context if angles is None else len(angles)
        fits = len(rows) >= start + length and rows.shape[1] == self._layer.row_width
        if not fits or blocks[:, 1].max() > positions:
            raise ValueError(f"these texts cannot have rows of shape {rows.shape}")
        out, call = empty_rows(result + count, self._layer.result_width), self._call[0]
        call["rows"], call["out"], call["blocks"] = (
            rows.data_ptr(),
            out.data_ptr(),
            blocks.ctypes.data,
        )
        call["tasks"] = len(blocks) * self._layer.heads.queries
        if angles is not None:
            call["angles"], call["pairs"] = angles.ctypes.data, angles.shape[1] // 2
        self._stages.run()
        return out
