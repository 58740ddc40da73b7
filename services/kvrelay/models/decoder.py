"""The text decoder: one forward pass for prefill, decode and any mix of the two."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from kvrelay.core.config import ModelConfig
from kvrelay.kv.attention import Attention, Heads, Run
from kvrelay.kv.pool import KVPool
from kvrelay.models.backend import Backend, PieceFunction
from kvrelay.models.cross_attention import CrossAttention, CrossView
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
class _SelfLayer:
    slot: int  # its place among the layers of a KV block
    project: PieceFunction | None  # None where the layer before gives this one's QKV
    finish: PieceFunction


class Decoder:
    """Runs the backend's pieces, with attention over the pool between them."""

    def __init__(self, config: ModelConfig, backend: Backend, pool: KVPool) -> None:
        text = config.text
        self._heads = Heads(text.heads, text.kv_heads, text.head_dim)
        self._pool = pool
        self._parallel_for = backend.parallel_for
        self._rope = rope_table(text)
        self._embeddings = backend.table("text.embeddings")
        self._head = backend.piece("text.head")
        self.cross = CrossAttention(config, backend, pool) if text.cross_layers else None
        # A cross-attention layer appears as its index in the stack.
        self._layers: list[_SelfLayer | int] = []
        for index in range(text.layers + len(text.cross_layers)):
            if index in text.cross_layers:
                self._layers.append(index)
                continue
            opens = index == 0 or index - 1 in text.cross_layers
            slot = index - sum(cross < index for cross in text.cross_layers)
            project = backend.piece(f"text.{index}.in") if opens else None
            self._layers.append(_SelfLayer(slot, project, backend.piece(f"text.{index}.out")))

    @property
    def embedding_rows(self) -> int:
        """Prompts can hold ids below this. Some models never generate the last few."""
        return len(self._embeddings)

    def forward(self, segments: Sequence[Segment]) -> Tensor:
        """Fill in the segments' KV, and return their wanted hidden rows in order."""
        runs = [Run(self._pool.slabs(s.blocks), s.start, len(s.token_ids)) for s in segments]
        attention = Attention(self._heads, self._pool.data, runs, self._parallel_for, self._rope)
        wanted = _wanted_rows(segments)
        x = self._embed(segments)
        qkv: Sequence[Tensor] = ()
        for layer in self._layers:
            if isinstance(layer, int):
                x = self._attend_to_images(layer, x, segments)
                continue
            (rows,) = layer.project(x) if layer.project else qkv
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
