"""The forward pass of an embedder or a reranker: a flat batch of whole texts, and no KV kept."""

from collections.abc import Generator, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvrelay.core.bundle import BackendName, Bundle
from kvrelay.core.encoder_config import Pooling
from kvrelay.core.encoding import BATCH_TOKENS, Sequences, Vectors
from kvrelay.core.layers import AttentionLayer, Rotary
from kvrelay.kernels.program import Program
from kvrelay.kernels.text_attention import (
    Floats,
    TextAttention,
    bias_table,
    only_queries,
    query_blocks,
)
from kvrelay.models.backend import Backend, PieceFunction
from kvrelay.models.decoder_parts import EMBEDDINGS, layer_tables
from kvrelay.models.encoders import parts
from kvrelay.models.encoders.float_attention import FloatAttention
from kvrelay.models.key_balance import key_gains
from kvrelay.models.pooling import Head
from kvrelay.models.rope import RopeTable

# Rounding errors do not average out over so few tokens, so these texts get 16-bit activations.
_TINY_TOKENS = 8
_ONLY_ROW: dict[tuple[Pooling, ...], int] = {(Pooling.CLS,): 0, (Pooling.LAST_TOKEN,): -1}


class _Layer(NamedTuple):
    rope: RopeTable | None
    attention: TextAttention | FloatAttention


class Encoder:
    """Calls come from one thread at a time."""

    def __init__(self, bundle: Bundle, backend: Backend, threads: int) -> None:
        text, encoder, table = bundle.config.text, bundle.config.encoder, backend.table
        assert encoder is not None
        self._embeddings, self._final_bias = table(EMBEDDINGS), table(parts.FINAL_BIAS).numpy()
        self._positions = table(parts.POSITION_EMBEDDINGS) if text.learned_positions else None
        self._types = table(parts.TYPE_EMBEDDINGS) if text.token_types else None
        self._head = Head(encoder, table)
        # If pooling reads one row of a text, the last layer computes no other.
        self._only_row = _ONLY_ROW.get(encoder.pooling) if encoder.pools_prompt else None
        names = "text.0.in", *(f"text.{index}.out" for index in range(len(text.layers)))
        self._pieces = [backend.piece(name) for name in names]
        self._precise_pieces = [
            each.with_remainders() if isinstance(each, Program) else each for each in self._pieces
        ]
        relative = table(parts.RELATIVE_BIAS).numpy() if text.relative_bias else None

        @cache
        def rope(rotary: Rotary | None, size: int) -> RopeTable | None:
            return RopeTable(rotary, size, text.context) if rotary else None

        @cache
        def biases(layer: AttentionLayer) -> Floats | None:
            return bias_table(layer, text.context, relative)

        def load(index: int, layer: AttentionLayer) -> _Layer:
            norms = None
            if layer.qk_norm:
                queries, keys = map(table, layer_tables(text, index).values())
                gains = key_gains(layer, queries, keys)
                norms = (queries / gains).numpy(), (keys * gains).numpy()
            own = layer, biases(layer), norms, text.norm_eps
            attention = (
                TextAttention(*own, text.context, backend.parallel_for, threads)
                if bundle.backend is BackendName.EXECUTORCH
                else FloatAttention(*own)
            )
            return _Layer(rope(layer.rotary, layer.heads.size), attention)

        layers = enumerate(text.layers)
        self._layers = [load(i, each) for i, each in layers if isinstance(each, AttentionLayer)]

    def encode(self, batch: Sequence[Sequences]) -> Vectors:
        steps = self.steps(batch)
        while True:
            try:
                next(steps)
            except StopIteration as end:
                return end.value

    def steps(self, batch: Sequence[Sequences]) -> Generator[None, None, Vectors]:
        """Yields before each layer, or slice of one, so that another batch can run in between."""
        whole = Sequences.joined(batch)
        unpooled = np.array([part.unpooled for part in batch for _ in part.lengths])
        is_tiny, results = np.array(whole.lengths) <= _TINY_TOKENS, []
        for pieces, own in (self._pieces, ~is_tiny), (self._precise_pieces, is_tiny):
            if own.any():
                hidden, lengths = yield from self._forward(whole.chosen(own), pieces)
                results.append(self._head.pool(hidden, lengths, unpooled[own].tolist()))
        order = is_tiny.argsort(kind="stable").argsort()
        return self._head(np.concatenate(results)[order])

    def _forward(
        self, whole: Sequences, pieces: list[PieceFunction]
    ) -> Generator[None, None, tuple[Floats, list[int]]]:
        """The last hidden states that pooling needs, and how many each text has."""
        lengths, longest = whole.lengths, max(whole.lengths)
        words = self._embeddings.index_select(0, torch.from_numpy(whole.tokens[:, 0]))
        residual = with_places(words.float(), whole, self._positions, self._types)
        rows, slices = pieces[0](residual), query_blocks(lengths, BATCH_TOKENS)
        for layer, finish in zip(self._layers, pieces[1:], strict=True):
            if layer is self._layers[-1] and self._only_row is not None:
                slices, lengths = [only_queries(lengths, self._only_row)], [1] * len(lengths)
                residual = residual[torch.from_numpy(slices[0][:, 0] + slices[0][:, 2])]
            angles = layer.rope.up_to(longest) if layer.rope else None
            results, start = [], 0
            for blocks in slices:
                yield
                mixed = layer.attention(rows[0], blocks, angles)
                results.append(finish(residual[start : (start := start + len(mixed))], mixed))
            parts_of_each = zip(*results, strict=True)
            residual, *rows = map(torch.cat, parts_of_each) if len(results) > 1 else results[0]
        hidden = residual.numpy()
        hidden += self._final_bias
        return hidden, lengths


def with_places(
    rows: Tensor, sequences: Sequences, positions: Tensor | None, types: Tensor | None
) -> Tensor:
    """Add to the tokens' embeddings, in place, any of their token types and of their positions."""
    if types is not None:
        own = torch.from_numpy(sequences.tokens[:, 1])
        rows += types.index_select(0, own) if own.any() else types[0]
    if positions is not None:
        each = np.concatenate([np.arange(length) for length in sequences.lengths])
        rows += positions.index_select(0, torch.from_numpy(each))
    return rows
