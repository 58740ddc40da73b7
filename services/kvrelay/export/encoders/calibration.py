"""Evens out what each matmul of a BERT-like model quantizes, by measuring it on a little text.

A few channels of these models are huge and nearly constant, which their weights do not show. So
each channel's mean moves into the bias, and its spread is split between a gain and the weights, as
in SmoothQuant (Xiao et al. 2023). The function stays the same. GPTQ then rounds the weights.

Exports on different machines must agree. The text is therefore run in float64, where the order of a
sum changes a result far less than any rounding that follows.
"""

import hashlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvrelay.core.config import ModelConfig
from kvrelay.core.encoder_config import Task
from kvrelay.core.encoding import EmbedRequest, RerankRequest, Sequences
from kvrelay.core.layers import AttentionLayer
from kvrelay.export.gptq import ErrorFeedback, gptq
from kvrelay.export.threads import Map
from kvrelay.hub.options import Corpus
from kvrelay.kernels.packed import NR
from kvrelay.kernels.text_attention import bias_table, query_blocks
from kvrelay.models.blocks import INPUT_HADAMARD, SHIFT
from kvrelay.models.decoder_parts import EMBEDDINGS
from kvrelay.models.encoders import parts as tables
from kvrelay.models.encoders.encoder import with_places
from kvrelay.models.encoders.float_attention import FloatAttention
from kvrelay.models.pieces import Affine, Exact, Parts, Piece
from kvrelay.models.recipes import transformed
from kvrelay.models.rope import RopeTable
from kvrelay.models.torch_block import TorchBlock, hadamard_matrix
from kvrelay.prompt.encoder_prompter import EncoderPrompter

_PASSAGES = 144
_CHARACTERS = (8, 20, 50, 100, 200, 280)  # short texts are the most sensitive to rounding
_DOCUMENTS_FOR_A_QUERY = 6
_ROWS_AT_ONCE = 384
_LEAST_SPREAD = 0.1  # of the median channel's, which is added to each for what other text may do
_STEPS = 16  # a gain is rounded to this many in each octave, and a mean to this many in its spread
# The linear layers that read each gain's result.
_READERS = {
    "project": ("project",),
    "out": ("out",),
    "mlp": ("gate", "up"),
    "down": ("down",),
    "next": ("next",),
}


class Calibration:
    """If it `rounds`, the weights come out as int8 values. `digest` covers all that it chose."""

    def __init__(self, config: ModelConfig, prompt_folder: Path, rounds: bool, map_: Map) -> None:
        self._rounds, self._map = rounds, map_
        self._text, prompter = config.text, EncoderPrompter(config, prompt_folder)
        prepared = map(prompter.prepare, _requests(config.task))
        self._sequences = Sequences.joined([each.sequences for each in prepared])
        self._measured = hashlib.sha256()

    @property
    def digest(self) -> str:
        return self._measured.hexdigest()

    def applied_to(self, parts: Parts) -> Parts:
        """Each piece is run as it passes. The tables must come first."""
        seen: dict[str, Any] = {}
        layers, inputs = iter(self._text.layers), list[Tensor]()
        for name, part in parts:
            if not isinstance(part, Piece):
                seen[name] = part.tensor if isinstance(part, Exact) else part
                yield name, part
                continue
            inputs = inputs or [self._embedded(seen)]
            block = _Recording(part, self._map)
            results = block(*inputs)
            yield name, self._calibrated(part, block.before_gain)
            if isinstance(layer := next(layers, None), AttentionLayer):
                residual, rows = results if len(results) > 1 else (*inputs, *results)
                inputs = [residual, self._attended(layer, rows, seen.get(tables.RELATIVE_BIAS))]

    def _embedded(self, seen: dict[str, Any]) -> Tensor:
        ids, places = torch.from_numpy(self._sequences.tokens[:, 0]).unique(return_inverse=True)
        words = torch.cat([seen[EMBEDDINGS].read(slice(id_, id_ + 1)) for id_ in ids.tolist()])
        added = seen.get(tables.POSITION_EMBEDDINGS), seen.get(tables.TYPE_EMBEDDINGS)
        return with_places(words[places].double(), self._sequences, *added)

    def _attended(self, layer: AttentionLayer, rows: Tensor, relative: Tensor | None) -> Tensor:
        lengths = self._sequences.lengths
        longest, (blocks,) = max(lengths), query_blocks(lengths, len(rows))
        biases = bias_table(layer, longest, None if relative is None else relative.numpy())
        rope = RopeTable(layer.rotary, layer.heads.size, longest) if layer.rotary else None
        attention = FloatAttention(layer, biases, None, self._text.norm_eps)
        return attention(rows, blocks, rope.up_to(longest) if rope else None)

    def _calibrated(self, piece: Piece, before_gain: dict[str, Tensor]) -> Piece:
        linears, gains, scales = dict(piece.linears), dict(piece.gains), {}
        for name in sorted(_READERS.keys() & gains.keys()):
            readers = {each: linears[each] for each in _READERS[name] if each in linears}
            # The transform is its own inverse, so these weights read the gain's input.
            plain = [
                transformed(w, INPUT_HADAMARD).double() * gains[name] for w, _ in readers.values()
            ]
            mean, gain = _mean_and_gain(before_gain[name], torch.cat(plain))
            gains[name], gains[name + SHIFT] = gain.float(), (-mean * gain).float()
            self._measured.update(torch.cat([gains[name], gains[name + SHIFT]]).numpy().tobytes())
            feedback = self._feedback((before_gain[name] - mean) * gain)
            for (reader, (_, bias)), weight in zip(readers.items(), plain, strict=True):
                bias = (weight @ mean + (0 if bias is None else bias)).float()
                weight = transformed(weight, INPUT_HADAMARD, 1 / gain)
                if feedback:
                    bits = np.full(-(-len(weight) // NR), 8, np.uint8)
                    rounded = gptq(Affine(weight.double()), feedback, bits, self._map)
                    weight, scales[reader] = rounded.weight(), rounded.scale
                    self._measured.update(rounded.data.numpy().tobytes())
                linears[reader] = Affine(weight, bias)
        return replace(piece, linears=linears, gains=gains, scales=scales)

    def _feedback(self, rows: Tensor) -> ErrorFeedback | None:
        if not self._rounds:
            return None
        matrix = hadamard_matrix(rows.shape[1], INPUT_HADAMARD).double()
        rows = (rows.view(-1, len(matrix)) @ matrix).view(rows.shape)
        return ErrorFeedback.of(_product(rows.T, rows, self._map), len(rows))


def _mean_and_gain(inputs: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    mean = inputs.mean(0)
    spread = (inputs - mean).square_().mean(0).sqrt()
    spread = _coarse(spread + _LEAST_SPREAD * spread.median())
    mean = (mean / spread * _STEPS).round() * spread / _STEPS + 0.0  # and never -0.0
    return mean, _coarse((weight.square().sum(0).sqrt() / spread).sqrt())


class _Recording(TorchBlock):
    """A piece in float64, which keeps what goes into each of its gains."""

    def __init__(self, piece: Piece, map_: Map) -> None:
        self.before_gain: dict[str, Tensor] = {}
        self._linears, self._map = piece.linears, map_
        super().__init__(piece.kind, piece.options, piece.linears, piece.gains)

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return super().forward(*(each.double() for each in inputs))

    def matmul(self, x: Tensor, name: str) -> Tensor:
        weight, bias = self._linears[name]
        return _product(x, weight.double().T, self._map).add_(0 if bias is None else bias)

    def gain(self, x: Tensor, name: str) -> Tensor:
        self.before_gain[name] = x
        return super().gain(x, name)

    def _constant(self, name: str, make: Any) -> Tensor:
        return super()._constant(name, make).double()


def _product(left: Tensor, right: Tensor, map_: Map) -> Tensor:
    return torch.cat([*map_(lambda rows: rows @ right, left.split(_ROWS_AT_ONCE))])


def _coarse(sizes: Tensor) -> Tensor:
    fraction, exponent = torch.frexp(sizes.clamp(min=1e-20))
    return torch.ldexp((fraction * 2 * _STEPS).round() / (2 * _STEPS), exponent)


def _requests(task: Task) -> Iterator[EmbedRequest | RerankRequest]:
    text = Corpus.read(None).text
    starts = (text.index(" ", index * len(text) // _PASSAGES) + 1 for index in range(_PASSAGES))
    passages = [text[at : at + _CHARACTERS[i % len(_CHARACTERS)]] for i, at in enumerate(starts)]
    if task is Task.EMBED:
        yield EmbedRequest(passages, truncate=True)
        return
    for first in range(0, _PASSAGES, _DOCUMENTS_FOR_A_QUERY):
        documents = passages[first : first + _DOCUMENTS_FOR_A_QUERY]
        yield RerankRequest(documents[-1][:30], documents)  # which one of them answers
