"""The text decoder: one forward pass for prefill, decode and any mix of the two."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from kvrelay.core.config import ModelConfig
from kvrelay.core.layers import CrossAttentionLayer, Heads, Rotary
from kvrelay.kv.attention import Attention, Run
from kvrelay.kv.pool import KVPool
from kvrelay.models.backend import Backend, PieceFunction
from kvrelay.models.cross_attention import CrossAttention, CrossView
from kvrelay.models.decoder_parts import has_own_input
from kvrelay.models.rope import rope_table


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


@dataclass(frozen=True)
class _LoadedLayer:
    """A self-attention layer, ready to run."""

    slot: int  # its place among the layers of a KV block
    kind: int  # layers of one kind share a batch's plan for attention
    project: PieceFunction | None  # None where the layer before gives this one's QKV
    finish: PieceFunction


class Decoder:
    """Runs the backend's pieces, with what each layer's description says between them."""

    def __init__(self, config: ModelConfig, backend: Backend, pool: KVPool) -> None:
        text = config.text
        self._pool = pool
        self._parallel_for = backend.parallel_for
        self._embeddings = backend.table("text.embeddings")
        self._head = backend.piece("text.head")
        self.cross = CrossAttention(config, backend, pool) if text.cross_layers else None
        kinds: dict[tuple[Heads, Rotary | None], int] = {}
        slots = itertools.count()
        # A cross-attention layer appears as its index.
        self._layers: list[_LoadedLayer | int] = []
        for index, layer in enumerate(text.layers):
            if isinstance(layer, CrossAttentionLayer):
                self._layers.append(index)
                continue
            kind = kinds.setdefault((layer.heads, layer.rotary), len(kinds))
            opens = has_own_input(text.layers, index)
            project = backend.piece(f"text.{index}.in") if opens else None
            finish = backend.piece(f"text.{index}.out")
            self._layers.append(_LoadedLayer(next(slots), kind, project, finish))
        self._kinds = [
            (heads, rope_table(rotary, heads.size, text.context) if rotary else None)
            for heads, rotary in kinds
        ]

    @property
    def embedding_rows(self) -> int:
        """Prompts can hold ids below this. Some models never generate the last few."""
        return len(self._embeddings)

    def forward(self, segments: Sequence[Segment]) -> Tensor:
        """Fill in the segments' KV, and return their wanted hidden rows in order."""
        runs = [Run(self._pool.slabs(s.blocks), s.start, len(s.token_ids)) for s in segments]
        plans = [
            Attention(heads, self._pool.data, runs, self._parallel_for, rope)
            for heads, rope in self._kinds
        ]
        wanted = _wanted_rows(segments)
        x = self._embed(segments)
        qkv: Sequence[Tensor] = ()
        for layer in self._layers:
            if isinstance(layer, int):
                x = self._attend_to_images(layer, x, segments)
                continue
            (rows,) = layer.project(x) if layer.project else qkv
            attention = plans[layer.kind]
            attention.store(rows, layer.slot)
            if layer is self._layers[-1]:
                # Nothing reads the other rows again: their KV was all that was needed of them.
                if not wanted:
                    return x[:0]
                return layer.finish(x[wanted], attention.attend(rows, layer.slot)[wanted])[0]
            x, *qkv = layer.finish(x, attention.attend(rows, layer.slot))
        return x[wanted]

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head(hidden)[0]

    def _embed(self, segments: Sequence[Segment]) -> Tensor:
        x = self._embeddings[[token for segment in segments for token in segment.token_ids]].float()
        first = 0
        for segment in segments:
            for offset, rows in segment.image_rows:
                x[first + offset : first + offset + len(rows)] = rows
            first += len(segment.token_ids)
        return x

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


def _wanted_rows(segments: Sequence[Segment]) -> list[int]:
    rows: list[int] = []
    stop = 0
    for segment in segments:
        stop += len(segment.token_ids)
        rows += range(stop - segment.outputs, stop)
    return rows
