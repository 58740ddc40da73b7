"""Runs the calibration text through a decoder, a piece at a time."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvrelay.core.cache_layout import KVDType, blocks_for
from kvrelay.core.config import TextConfig
from kvrelay.core.layers import AttentionLayer
from kvrelay.export.int4.windows import Window
from kvrelay.export.tensor_files import Table
from kvrelay.kernels.attention import Attention, AttentionKernel, HeadWeights, Run
from kvrelay.kernels.recurrence import Recurrence, RecurrentWeights, StateRun
from kvrelay.kernels.threads import ParallelFor
from kvrelay.models.backend import PieceFunction
from kvrelay.models.decoder_parts import EMBEDDINGS, LAYER_EMBEDDINGS, layer_tables
from kvrelay.models.pieces import Exact, LazyMatrix
from kvrelay.models.rope import RopeTable

_WINDOWS_IN_A_BATCH = 4


@dataclass
class _Batch:
    """`pools` has one layer's KV in each, by its index, for as long as a layer will read it."""

    runs: list[Run]
    token_rows: Tensor  # each token's place among the distinct ones
    x: Tensor
    attended: Tensor | None = None
    pools: dict[int, NDArray[np.uint8]] = field(default_factory=dict)


class CalibrationActivations:
    """The calibration text's hidden states. Export adds to `tables` as it reaches each layer."""

    def __init__(
        self,
        config: TextConfig,
        windows: Sequence[Window],
        tables: Mapping[str, Table],
        parallel_for: ParallelFor,
    ) -> None:
        self._config, self._tables, self._parallel_for = config, tables, parallel_for
        distinct, places = torch.tensor([t for each in windows for t in each]).unique(True, True)
        embeddings = self._rows_of(EMBEDDINGS, distinct)
        self._extras: Tensor | None = None
        if config.layer_embedding_size:
            extras = self._rows_of(LAYER_EMBEDDINGS, distinct)
            self._extras = extras.view(len(distinct), len(config.layers), -1)
        self._layer = -1  # the one whose attention was last run
        self._batches = []
        for first in range(0, len(windows), _WINDOWS_IN_A_BATCH):
            lengths = list(map(len, windows[first : first + _WINDOWS_IN_A_BATCH]))
            own, places = places[: sum(lengths)], places[sum(lengths) :]
            self._batches.append(_Batch(_runs(lengths), own, embeddings[own].float()))

    def batches(self) -> Iterator[tuple[tuple[Tensor, ...], list[int]]]:
        """What the next piece is given, and the rows at which its sequences begin."""
        for batch in self._batches:
            firsts = accumulate((run.count for run in batch.runs[:-1]), initial=0)
            yield self._inputs(batch), list(firsts)

    def advance(self, piece: PieceFunction) -> None:
        """Run the next piece, and the kernel of any layer whose rows it gives."""
        following = None
        for batch in self._batches:
            outputs = list(piece(*self._inputs(batch)))
            if batch.attended is not None:
                batch.x, batch.attended = outputs.pop(0), None
            if outputs:
                following = self._following()
                mix = self._recur if following in self._config.recurrent_layers else self._attend
                batch.attended = mix(following, batch, outputs[0])
        self._layer = self._layer if following is None else following

    def _inputs(self, batch: _Batch) -> tuple[Tensor, ...]:
        if batch.attended is None:
            return (batch.x,)
        if self._extras is None:
            return batch.x, batch.attended
        return batch.x, batch.attended, self._extras[batch.token_rows, self._layer].float()

    def _following(self) -> int:
        """Text with no image skips the layers of cross-attention."""
        later = range(self._layer + 1, len(self._config.layers))
        return next(index for index in later if index not in self._config.cross_layers)

    def _recur(self, index: int, batch: _Batch, rows: Tensor) -> Tensor:
        """A new pool is zeros, as a state begins. Only this layer's part of it is touched."""
        config, size = self._config, self._config.cache.state_blocks
        pool = np.zeros((size * len(batch.runs), config.cache.block_bytes), np.uint8)
        runs = [
            StateRun(range(i * size, (i + 1) * size), r.count) for i, r in enumerate(batch.runs)
        ]
        weights = RecurrentWeights(config, index, **self._tables_of(index))
        return Recurrence(config, config.cache, pool, runs, self._parallel_for).mix(rows, weights)

    def _attend(self, index: int, batch: _Batch, rows: Tensor) -> Tensor:
        config, source = self._config, self._config.kv_source(index)
        layer = config.layers[index]
        assert isinstance(layer, AttentionLayer)
        kernel = AttentionKernel(KVDType.FLOAT16, self._parallel_for)
        if source == index:
            blocks = sum(len(run.slabs) for run in batch.runs)
            batch.pools[index] = kernel.storage(layer.heads, blocks)
        pool, stop = batch.pools[source], max(run.count for run in batch.runs)
        rope, starts = None, []
        if layer.rotary:
            table = RopeTable(layer.rotary, layer.heads.size, config.context)
            starts = [table.long_start * (run.count > config.rope_switch) for run in batch.runs]
            rope = table.up_to(max(starts) + stop)
        attention = Attention(
            *(layer.heads, pool, batch.runs, kernel),
            rope=rope,
            rope_starts=starts,
            window=layer.window,
            query_growth=layer.query_growth,
        )
        tables, eps = self._tables_of(index), config.norm_eps
        attention.use(HeadWeights(layer.heads, eps, layer.value_norm, layer.gates, **tables))
        if source == index:
            attention.store(rows)
        if source not in map(config.kv_source, range(index + 1, len(config.layers))):
            del batch.pools[source]
        return attention.attend(rows)

    def _tables_of(self, index: int) -> dict[str, Tensor]:
        names = layer_tables(self._config, index)
        return {field: cast(Exact, self._tables[name]).tensor for field, name in names.items()}

    def _rows_of(self, name: str, tokens: Tensor) -> Tensor:
        """A table's rows for these tokens, in float16 as the bundle stores them."""
        table = self._tables[name]
        assert isinstance(table, LazyMatrix)
        return torch.cat([table.read(slice(each, each + 1)).half() for each in tokens.tolist()])


def _runs(lengths: Sequence[int]) -> list[Run]:
    runs, first = [], 0
    for length in lengths:
        runs.append(Run(range(first, first := first + blocks_for(length)), 0, length))
    return runs
