"""The text decoder: one forward pass for prefill, decode and any mix of the two."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from kvrelay.core.config import ModelConfig
from kvrelay.core.layers import AttentionLayer, Heads, QueryGrowth, Rotary
from kvrelay.kv.attention import Attention, HeadWeights, Run
from kvrelay.kv.pool import KVPool
from kvrelay.models.backend import Backend
from kvrelay.models.chain import Chain, LoadedLayer
from kvrelay.models.cross_attention import CrossAttention, CrossView
from kvrelay.models.decoder_parts import (
    EMBEDDINGS,
    LAYER_EMBEDDINGS,
    has_own_input,
    head_names,
    head_tables,
)
from kvrelay.models.rope import RopeTable


@dataclass(frozen=True)
class Segment:
    """Consecutive positions of one sequence, and the blocks that hold all its positions.

    `outputs` is how many of the last positions' hidden rows are wanted. `image_rows` are pairs
    of an offset into the segment and the rows that take the place of its tokens there.
    """

    token_ids: Sequence[int]
    start: int
    blocks: Sequence[int]
    outputs: int = 1
    image_rows: Sequence[tuple[int, Tensor]] = ()
    cross: CrossView | None = None


class _Kind(NamedTuple):
    """Layers of one kind share a batch's plan for attention."""

    heads: Heads
    rotary: Rotary | None
    window: int | None
    query_growth: QueryGrowth | None


class Decoder:
    """Runs the backend's pieces, with what each layer's description says between them."""

    def __init__(self, config: ModelConfig, backend: Backend, pool: KVPool) -> None:
        self._text = text = config.text
        self._pool = pool
        self._parallel_for = backend.parallel_for
        self._embeddings = backend.table(EMBEDDINGS)
        has_more = text.layer_embedding_size
        self._layer_embeddings = backend.table(LAYER_EMBEDDINGS) if has_more else None
        self._head = [backend.piece(name) for name in head_names(text)]
        self.cross = CrossAttention(config, backend, pool) if text.cross_layers else None
        own = {i: each for i, each in enumerate(text.layers) if isinstance(each, AttentionLayer)}
        self._kinds = list(dict.fromkeys(map(_kind, own.values())))
        self._ropes = [
            RopeTable(kind.rotary, kind.heads.size, text.context) if kind.rotary else None
            for kind in self._kinds
        ]
        plain = not any(head_tables(text, i) or layer.value_norm for i, layer in own.items())
        self._layers = {i: self._load(backend, i, layer, plain) for i, layer in own.items()}
        # Past this layer's KV, no row is read again unless its own result is wanted.
        last = text.kv_layers[-1]
        self._last_for_all_rows = last if last > max(text.cross_layers, default=-1) else None
        leading = range(min((last, *text.cross_layers)))
        self._chain = Chain.of([self._layers[index] for index in leading], backend)

    @property
    def embedding_rows(self) -> int:
        """Prompts can hold ids below this. Some models never generate the last few."""
        return len(self._embeddings)

    def forward(self, segments: Sequence[Segment]) -> Tensor:
        """Fill in the segments' KV, and return their wanted hidden rows in order."""
        runs = [Run(self._pool.slabs(s.blocks), s.start, len(s.token_ids)) for s in segments]
        plans, wanted = self._plan(runs), _wanted_rows(segments)
        ids = [token for segment in segments for token in segment.token_ids]
        x, extras = self._embed(ids, segments), self._embed_for_layers(ids)
        qkv: Sequence[Tensor] = ()
        done = 0
        if self._chain and len(x) <= self._chain.max_rows:
            (x, *qkv), done = self._chain.run(x, plans), self._chain.layers
        for index in range(done, len(self._text.layers)):
            if (layer := self._layers.get(index)) is None:
                x = self._attend_to_images(index, x, segments)
                continue
            (rows,) = layer.project(x) if layer.project else qkv
            stores = layer.stores
            if index == self._last_for_all_rows and len(wanted) < len(x):
                _ready(plans, layer).store(rows, layer.slab)
                if not wanted:
                    return x[:0]
                x, rows, plans = x[wanted], rows[wanted], self._plan(_wanted_runs(runs, segments))
                extras, stores = [extra[:, wanted] for extra in extras], False
            plan = _ready(plans, layer)
            attended = (plan.store_and_attend if stores else plan.attend)(rows, layer.slab)
            x, *qkv = layer.finish(x, attended, *(extra[index] for extra in extras))
        return x[wanted] if len(wanted) < len(x) else x

    def logits(self, hidden: Tensor) -> Tensor:
        *first, last = (piece(hidden)[0] for piece in self._head)
        if not first:
            return last
        unpadded = self._text.vocab_size - len(first) * last.shape[1]
        return torch.cat([*first, last[:, :unpadded]], dim=1)

    def _load(
        self, backend: Backend, index: int, layer: AttentionLayer, plain: bool
    ) -> LoadedLayer:
        text = self._text
        tables = {field: backend.table(name) for field, name in head_tables(text, index).items()}
        return LoadedLayer(
            self._kinds.index(_kind(layer)),
            self._pool.first_slabs[text.kv_source(index)],
            index in text.kv_layers,
            None if plain else HeadWeights(layer.heads, text.norm_eps, layer.value_norm, **tables),
            backend.piece(f"text.{index}.in") if has_own_input(text.layers, index) else None,
            backend.piece(f"text.{index}.out"),
        )

    def _plan(self, runs: Sequence[Run]) -> list[Attention]:
        pool, stop = self._pool, max(run.start + run.count for run in runs)
        return [
            Attention(
                *(kind.heads, pool.data, runs, self._parallel_for),
                rope=rope.up_to(stop) if rope else None,
                window=kind.window,
                query_growth=kind.query_growth,
                slab_size=pool.slab_size,
            )
            for kind, rope in zip(self._kinds, self._ropes, strict=True)
        ]

    def _embed(self, ids: list[int], segments: Sequence[Segment]) -> Tensor:
        x = self._embeddings[ids].float()
        first = 0
        for segment in segments:
            for offset, rows in segment.image_rows:
                x[first + offset : first + offset + len(rows)] = rows
            first += len(segment.token_ids)
        return x

    def _embed_for_layers(self, ids: list[int]) -> list[Tensor]:
        """The further inputs of the `out` pieces, each as [layer, row, width]."""
        if self._layer_embeddings is None:
            return []
        rows = self._layer_embeddings[ids].float().view(len(ids), len(self._text.layers), -1)
        return [rows.transpose(0, 1).contiguous()]

    def _attend_to_images(self, index: int, x: Tensor, segments: Sequence[Segment]) -> Tensor:
        """A sequence with no image skips the layer."""
        parts = list(x.split([len(segment.token_ids) for segment in segments]))
        seeing = {i: segment.cross for i, segment in enumerate(segments) if segment.cross}
        if not seeing or self.cross is None:
            return x
        changed = self.cross.forward(
            index, torch.cat([parts[i] for i in seeing]), [*seeing.values()]
        )
        for i, part in zip(seeing, changed.split([len(parts[i]) for i in seeing]), strict=True):
            parts[i] = part
        return torch.cat(parts)


def _kind(layer: AttentionLayer) -> _Kind:
    return _Kind(layer.heads, layer.rotary, layer.window, layer.query_growth)


def _ready(plans: Sequence[Attention], layer: LoadedLayer) -> Attention:
    if layer.head_weights:
        plans[layer.kind].use(layer.head_weights)
    return plans[layer.kind]


def _wanted_rows(segments: Sequence[Segment]) -> list[int]:
    rows: list[int] = []
    stop = 0
    for segment in segments:
        stop += len(segment.token_ids)
        rows += range(stop - segment.outputs, stop)
    return rows


def _wanted_runs(runs: Sequence[Run], segments: Sequence[Segment]) -> list[Run]:
    return [
        Run(run.slabs, run.start + run.count - segment.outputs, segment.outputs)
        for run, segment in zip(runs, segments, strict=True)
        if segment.outputs
    ]
