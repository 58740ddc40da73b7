"""The text decoder: one forward pass for prefill, decode and any mix of the two."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

from kvrelay.core.cache_layout import KVDType
from kvrelay.core.config import ModelConfig, has_own_input, head_names
from kvrelay.core.errors import ModelError
from kvrelay.core.layers import AttentionLayer, Layer
from kvrelay.kernels.attention import AttentionKernel, HeadWeights
from kvrelay.kernels.chain import Buffer, Chain
from kvrelay.kernels.low_rank import LowRank, RowAdapters
from kvrelay.kernels.program import MAX_ROWS, Program
from kvrelay.kernels.recurrence import RecurrentWeights
from kvrelay.kv.pool import KVPool
from kvrelay.models.backend import AdaptingBackend, Backend, PieceFunction
from kvrelay.models.batch import Batch, BatchPlanner, BatchSegment, LoadedAttention
from kvrelay.models.cross_attention import CrossAttention
from kvrelay.models.decoder_parts import EMBEDDINGS, LAYER_EMBEDDINGS, layer_tables
from kvrelay.models.key_balance import key_gains

Rows = TypeVar("Rows")


class LoadedAdapter(Protocol):
    def terms(self, piece: str) -> Mapping[str, LowRank]:
        """The LoRA term of each of a piece's linear layers that has one."""


class _Steps(Protocol[Rows]):
    """How a layer's steps are carried out: at once on tensors, or linked into a native chain."""

    def call(self, piece: Any, *inputs: Rows) -> Sequence[Rows]: ...

    def mix(self, layer: "_Layer", residual: Rows, rows: Rows) -> Sequence[Rows]:
        """Run the token mixer, and return the inputs of the layer's `finish`."""


class _Layer(NamedTuple):
    """Any layer but one of cross-attention, ready to run."""

    number: int
    description: Layer
    project: PieceFunction | None  # None where the layer before computes this one's QKV
    mixer: LoadedAttention | RecurrentWeights
    finish: PieceFunction

    def forward(self, steps: _Steps[Rows], residual: Rows, *rows: Rows) -> Sequence[Rows]:
        """Takes and returns the residual, followed by the mixer's input if a layer computed it."""
        (qkv,) = steps.call(self.project, residual) if self.project else rows
        return steps.call(self.finish, *steps.mix(self, residual, qkv))

    @property
    def pieces(self) -> list[Any]:
        return [each for each in (self.project, self.finish) if each]


class _DirectSteps:
    """One batch's pass, piece by piece. From the layer `last` on, it keeps only the wanted rows."""

    def __init__(
        self,
        planner: BatchPlanner,
        batch: Batch,
        extras: list[Tensor],
        adapters: RowAdapters | None,
        last: int | None,
    ) -> None:
        self._planner, self._batch, self._extras, self._last = planner, batch, extras, last
        self._plans, self._adapters = batch.plans, adapters

    def call(self, piece: PieceFunction, *inputs: Tensor) -> Sequence[Tensor]:
        if not len(inputs[0]):
            return inputs
        return piece(*inputs) if self._adapters is None else piece(*inputs, adapters=self._adapters)

    def mix(self, layer: _Layer, residual: Tensor, rows: Tensor) -> Sequence[Tensor]:
        wanted = self._batch.wanted
        if layer.number != self._last or len(wanted) == len(residual):
            mixed = self._plans.mix(layer.mixer, rows)
        elif narrowed := self._planner.narrow(self._batch, layer.mixer, rows):
            mixed, self._plans = narrowed
            residual, self._extras = residual[wanted], [each[:, wanted] for each in self._extras]
            self._adapters = None if self._adapters is None else self._adapters[wanted]
        else:
            return [residual[:0]]
        return residual, mixed, *(each[layer.number] for each in self._extras)


class _LinkedSteps(Chain):
    def mix(self, layer: _Layer, residual: Buffer, rows: Buffer) -> Sequence[Buffer]:
        if isinstance(mixer := layer.mixer, RecurrentWeights):
            return residual, self.recur(rows, mixer)
        own = layer.description
        assert isinstance(own, AttentionLayer)
        return residual, self.attend(rows, own, mixer.kind, mixer.slab, mixer.head_weights)


def _chain_of(layers: Sequence[_Layer], kernel: AttentionKernel) -> tuple[Chain | None, int]:
    """Chain as many of the first layers as have only native pieces with no third input."""

    def fits(piece: object) -> bool:
        return isinstance(piece, Program) and piece.can_be_chained and len(piece.input_widths) < 3

    if not (layers := list(takewhile(lambda layer: all(map(fits, layer.pieces)), layers))):
        return None, 0
    chain = _LinkedSteps([each for it in layers for each in it.pieces], kernel)
    values: Sequence[Buffer] = [chain.residual]
    for layer in layers:
        values = layer.forward(chain, *values)
    chain.finish(*values)
    return chain, len(layers)


def _load_piece(backend: Backend, adapters: Sequence[LoadedAdapter], name: str) -> PieceFunction:
    if not adapters:
        return backend.piece(name)
    if not isinstance(backend, AdaptingBackend):
        raise ModelError("this backend cannot run adapters beside their base; merge them instead")
    return backend.adapted_piece(name, [each.terms(name) for each in adapters])


class Decoder:
    """Runs the backend's pieces, with what each layer's description says between them.

    `adapters` are keyed by their digests, by which a segment asks for one.
    """

    def __init__(
        self,
        config: ModelConfig,
        backend: Backend,
        pool: KVPool,
        threads: int,
        adapters: Mapping[str, LoadedAdapter] | None = None,
    ) -> None:
        self._text = text = config.text
        self._adapter_numbers = {key: n for n, key in enumerate(("", *(adapters or ())))}
        piece = partial(_load_piece, backend, [*(adapters or {}).values()])
        self.attention = AttentionKernel(pool.layout.dtype, backend.parallel_for, threads)
        self.key_gains: dict[int, Tensor] = {}  # of the layers whose keys int8 balances
        self._planner = BatchPlanner(text, pool, self.attention)
        self._embeddings = backend.table(EMBEDDINGS)
        has_more = text.layer_embedding_size
        self._layer_embeddings = backend.table(LAYER_EMBEDDINGS) if has_more else None
        self._head = [backend.piece(name) for name in head_names(text)]
        self.cross = (
            CrossAttention(config, backend, pool, self.attention) if text.cross_layers else None
        )
        own = {i: each for i, each in enumerate(text.layers) if isinstance(each, AttentionLayer)}
        plain = not any(layer_tables(text, i) or it.value_norm or it.gates for i, it in own.items())
        self._layers = {
            index: _Layer(
                index,
                text.layers[index],
                piece(f"text.{index}.in") if has_own_input(text, index) else None,
                self._mixer(backend, index, plain),
                piece(f"text.{index}.out"),
            )
            for index in sorted((*own, *text.recurrent_layers))
        }
        # Past this layer's KV or state, no row is read again unless its own result is wanted.
        last = text.last_keeping_layer
        is_final = last > max(text.cross_layers, default=-1) and last >= text.injected_layers
        self._last_for_all_rows = last if is_final else None
        leading = range(min((last, *text.cross_layers)))
        self._chain, self._chained = _chain_of([self._layers[i] for i in leading], self.attention)

    @property
    def embedding_rows(self) -> int:
        """Prompts can hold ids below this. Some models never generate the last few."""
        return len(self._embeddings)

    def has_adapter(self, digest: str) -> bool:
        """The empty digest stands for the base model."""
        return digest in self._adapter_numbers

    def forward(self, segments: Sequence[BatchSegment]) -> Tensor:
        """Fill in the segments' KV, and return their wanted hidden rows in order."""
        batch = self._planner.plan(segments)
        x = self._embeddings[batch.token_ids].float()
        extras = self._embed_for_layers(batch.token_ids)
        for place, features in batch.image_rows:
            x[place] = features[:, 0]
        injected = self._text.injected_layers if batch.image_rows else 0
        adapters = self._row_adapters(segments)
        steps = _DirectSteps(self._planner, batch, extras, adapters, self._last_for_all_rows)
        following: Sequence[Tensor] = ()
        done = 0
        if self._chain and len(x) <= MAX_ROWS and not injected:
            (x, *following), done = self._chain.run(x, *batch.plans, adapters), self._chained
        for index in range(done, len(self._text.layers)):
            if layer := self._layers.get(index):
                x, *following = layer.forward(steps, x, *following)
            else:
                assert self.cross is not None
                x = self.cross.forward(index, x, segments)
            if not len(x):
                break
            for place, features in batch.image_rows if index < injected else ():
                x[place] += features[:, 1 + index]
        return x[batch.wanted] if len(batch.wanted) < len(x) else x

    def replay(self, state: Sequence[int], inputs: Tensor) -> None:
        """Advance a recurrent state by some rows of a segment's `replay_inputs`."""
        plans = self._planner.plan_replay(state, inputs.shape[1])
        for index, rows in zip(self._text.recurrent_layers, inputs, strict=True):
            plans.mix(self._layers[index].mixer, rows)

    def logits(self, hidden: Tensor) -> Tensor:
        *first, last = (piece(hidden)[0] for piece in self._head)
        if not first:
            return last
        unpadded = self._text.vocab_size - len(first) * last.shape[1]
        return torch.cat([*first, last[:, :unpadded]], dim=1)

    def _mixer(
        self, backend: Backend, index: int, plain: bool
    ) -> LoadedAttention | RecurrentWeights:
        text, layer = self._text, self._text.layers[index]
        tables = {field: backend.table(name) for field, name in layer_tables(text, index).items()}
        if not isinstance(layer, AttentionLayer):
            return RecurrentWeights(text, index, **tables)
        if {"query_norm", "key_norm"} <= tables.keys():
            if (source := text.kv_source(index)) == index:
                self.key_gains[index] = key_gains(layer, tables["query_norm"], tables["key_norm"])
            if self.attention.dtype is KVDType.INT8:
                tables["query_norm"] = tables["query_norm"] / self.key_gains[source]
                tables["key_norm"] = tables["key_norm"] * self.key_gains[source]
        weights = HeadWeights(layer.heads, text.norm_eps, layer.value_norm, layer.gates, **tables)
        return self._planner.load(index, None if plain else weights)

    def _row_adapters(self, segments: Sequence[BatchSegment]) -> RowAdapters | None:
        numbers = [self._adapter_numbers[each.adapter] for each in segments]
        if not any(numbers):
            return None
        return np.repeat(numbers, [len(each.token_ids) for each in segments])

    def _embed_for_layers(self, ids: list[int]) -> list[Tensor]:
        """Any per-layer embeddings, as [layer, row, width]. They are a piece's third input."""
        if self._layer_embeddings is None:
            return []
        rows = self._layer_embeddings[ids].float().view(len(ids), len(self._text.layers), -1)
        return [rows.transpose(0, 1).contiguous()]
