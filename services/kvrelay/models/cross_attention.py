"""Gated cross-attention to images, as in Llama 3.2 Vision.

The images' keys and values live in blocks of the same pool as all other KV, so they are bounded,
freed and relayed in the same way. Each image takes `max_tiles` tile slots, real or padding.
"""

from collections.abc import Sequence
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from kvrelay.core.cache_layout import blocks_for
from kvrelay.core.config import ModelConfig
from kvrelay.core.layers import CrossAttentionLayer
from kvrelay.kernels.attention import Attention, AttentionKernel, Run
from kvrelay.kv.pool import KVPool
from kvrelay.models.backend import Backend
from kvrelay.models.batch import BatchSegment, CrossView


def mask_at(position: int, images: Sequence[tuple[int, int]], max_tiles: int) -> bytes:
    """A token's mask row, given each image's (position, real tiles).

    It sees the real tiles of the latest image so far, and of those directly before that one.
    """
    seen: list[int] = []
    for index, (start, _) in enumerate(images):
        if start <= position:
            seen = [*seen, index] if seen and images[seen[-1]][0] + 1 == start else [index]
    return bytes(
        index in seen and slot < tiles
        for index, (_, tiles) in enumerate(images)
        for slot in range(max_tiles)
    )


class CrossAttention:
    """Every cross layer of a decoder, each known by its index in the stack."""

    def __init__(
        self, config: ModelConfig, backend: Backend, pool: KVPool, kernel: AttentionKernel
    ) -> None:
        text = config.text
        self._indices = text.cross_layers
        own = {i: it for i, it in enumerate(text.layers) if isinstance(it, CrossAttentionLayer)}
        self._heads = {index: layer.heads for index, layer in own.items()}
        self._causal = {index for index, layer in own.items() if layer.causal}
        self._head_size = text.cache.shapes[0].size
        self._eps = text.norm_eps
        self._tile_keys = config.vision.positions_per_tile if config.vision else 0
        self._pool = pool
        self._kernel = kernel
        self._queries = {i: backend.piece(f"text.{i}.in") for i in self._indices}
        self._finish = {i: backend.piece(f"text.{i}.out") for i in self._indices}
        self._image_kv = {i: backend.piece(f"text.{i}.image_kv") for i in self._indices}
        # The product of the query norm's and the key norm's weights.
        self._key_scales = {i: backend.table(f"text.{i}.key_scale") for i in self._indices}

    def clear(self, blocks: Sequence[int]) -> None:
        """These blocks are relayed whole, and must not carry another request's KV along."""
        self._pool.data[list(blocks)] = 0

    def store(self, index: int, features: Tensor, blocks: Sequence[int]) -> None:
        """Compute one layer's keys and values from all of a sequence's image rows."""
        keys, values = self._image_kv[index](features)[0].chunk(2, dim=1)
        keys = (self._normalise(keys) * self._key_scales[index].float()).flatten(1)
        run = Run(self._slabs(index, blocks, len(features)), 0, len(features))
        self._attention(index, run).store(torch.cat([keys, values], dim=1))

    def forward(self, index: int, x: Tensor, segments: Sequence[BatchSegment]) -> Tensor:
        """Run one cross layer on a batch's residual. A sequence with no image skips the layer."""
        views = {i: segment.cross for i, segment in enumerate(segments) if segment.cross}
        if not views:
            return x
        parts = list(x.split([len(segment.token_ids) for segment in segments]))
        changed = self._layer(index, torch.cat([parts[i] for i in views]), [*views.values()])
        for i, part in zip(views, changed.split([len(parts[i]) for i in views]), strict=True):
            parts[i] = part
        return torch.cat(parts)

    def _layer(self, index: int, x: Tensor, views: Sequence[CrossView]) -> Tensor:
        queries = self._normalise(self._queries[index](x)[0]).flatten(1)
        attended = torch.empty_like(queries)
        keep = x.new_empty(len(x), 1)
        first = 0
        for view in views:
            for mask, same in groupby(view.masks):
                rows = slice(first, first := first + len(list(same)))
                attended[rows] = self._attend(index, queries[rows], view.blocks, mask)
                keep[rows] = any(mask)
        return self._finish[index](x, attended, keep)[0]

    def _attend(self, index: int, queries: Tensor, blocks: Sequence[int], mask: bytes) -> Tensor:
        if index in self._causal and not any(mask):
            return torch.zeros_like(queries)
        hidden = np.repeat(np.frombuffer(mask, np.uint8) == 0, self._tile_keys)
        run = Run(self._slabs(index, blocks, len(hidden)), 0, len(queries), visible=len(hidden))
        return self._attention(index, run).attend(
            queries, hidden_keys=hidden if any(mask) else None
        )

    def _attention(self, index: int, run: Run) -> Attention:
        return Attention(self._heads[index], self._pool.data, [run], self._kernel)

    def _slabs(self, index: int, blocks: Sequence[int], keys: int) -> list[int]:
        first = self._indices.index(index) * blocks_for(keys)
        return self._pool.all_slabs(blocks)[first : first + blocks_for(keys)]

    def _normalise(self, rows: Tensor) -> Tensor:
        """RMSNorm on each head. NumPy sums a row in one order, however many rows there are."""
        heads = rows.reshape(len(rows), -1, self._head_size).numpy()
        return torch.from_numpy(
            heads / np.sqrt(np.square(heads).mean(-1, keepdims=True) + self._eps)
        )
