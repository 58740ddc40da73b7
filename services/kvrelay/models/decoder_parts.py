"""Cuts any family's decoder into the pieces and tables that `Decoder` loads."""

import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace

from torch import Tensor
from torch.nn import functional

from kvrelay.core.config import Recipe, TextConfig, has_own_input, head_names
from kvrelay.core.layers import AttentionLayer
from kvrelay.kernels.recurrence import table_shapes
from kvrelay.models.pieces import Affine, Exact, Parts, Piece
from kvrelay.models.recipes import DecoderRecipe, QuaRot, SmoothQuant, cross_attention_parts
from kvrelay.models.weights import AttentionInput, LayerInput, RecurrentInput, StandardWeights

EMBEDDINGS = "text.embeddings"
LAYER_EMBEDDINGS = "text.layer_embeddings"
# Logits are wide, and a lowered program keeps room for its largest output.
HEAD_ROWS = 16


def layer_tables(config: TextConfig, index: int) -> dict[str, str]:
    """The tables that a layer's token mixer needs: from the kernel's names to the bundle's."""
    if recurrent := config.recurrent_layers.get(index):
        return {field: f"text.{index}.{field}" for field in table_shapes(recurrent)}
    source = config.kv_source(index)
    layer, keeper = config.layers[index], config.layers[source]
    if not (isinstance(layer, AttentionLayer) and isinstance(keeper, AttentionLayer)):
        return {}
    owners = {"query_norm": index} if layer.qk_norm else {}
    if layer.sinks:
        owners["sinks"] = index
    if keeper.qk_norm:
        owners["key_norm"] = source
    elif keeper.key_bias:
        owners["key_bias"] = source
    return {field: f"text.{owner}.{field}" for field, owner in owners.items()}


def text_piece_names(config: TextConfig) -> list[str]:
    """The pieces that text with no image passes through."""
    own = [index for index in range(len(config.layers)) if index not in config.cross_layers]
    inputs = [f"text.{index}.in" for index in own if has_own_input(config, index)]
    return [*inputs, *(f"text.{index}.out" for index in own), *head_names(config)]


class DecoderParts:
    """`sources` gives each layer's index in `weights`, which may hold more layers than are kept."""

    def __init__(
        self, config: TextConfig, weights: StandardWeights, sources: Sequence[int]
    ) -> None:
        self._config = config
        self._weights = weights
        self._sources = sources
        self._finished: Container[str] = ()
        recipe = QuaRot if config.recipe is Recipe.QUAROT else SmoothQuant
        self._recipe: DecoderRecipe = recipe(config)

    def without(self, finished: Container[str]) -> Parts:
        """Leave out these pieces, and spare their recipes. Their tables still come."""
        self._finished = finished
        return iter(self)

    def __iter__(self) -> Parts:
        scale = self._config.embedding_scale
        embeddings = self._weights.embeddings()
        yield EMBEDDINGS, embeddings.map(lambda x: self._recipe.embeddings(x * scale))
        if (more := self._weights.layer_embeddings()) is not None:
            yield LAYER_EMBEDDINGS, more
        for index in range(len(self._sources)):
            yield from self._layer(index)
        yield from self._head()

    def _layer(self, index: int) -> Parts:
        config, name = self._config, f"text.{index}"
        if index in config.cross_layers:
            yield from cross_attention_parts(name, self._attention_input(index), config.norm_eps)
        elif has_own_input(config, index):
            source = self._input(index)
            yield from self._tables(index, source)
            if f"{name}.in" not in self._finished:
                yield f"{name}.in", self._recipe.opening(index, source)
        following = None
        if not has_own_input(config, index + 1):
            following = self._input(index + 1)
            yield from self._tables(index + 1, following)
        if f"{name}.out" not in self._finished:
            yield f"{name}.out", self._block(index, following)

    def _input(self, index: int) -> LayerInput:
        if index in self._config.recurrent_layers:
            return self._weights.recurrent_input(self._sources[index])
        return self._attention_input(index)

    def _attention_input(self, index: int) -> AttentionInput:
        """The kernel scales scores by 1 / sqrt(head size), so any other scale goes into queries."""
        source = self._weights.attention_input(self._sources[index])
        layer = self._config.layers[index]
        if not isinstance(layer, AttentionLayer) or layer.score_scale is None:
            return source
        gain = layer.score_scale * math.sqrt(layer.heads.size)
        if source.query_norm is None:
            return replace(source, query=source.query.times(gain))
        return replace(source, query_norm=source.query_norm * gain)

    def _tables(self, index: int, source: LayerInput) -> Parts:
        tensors: Mapping[str, Tensor | None]
        if isinstance(source, RecurrentInput):
            tensors = source.tables
        else:
            bias = source.key.bias if source.key else None
            tensors = vars(source) | {"key_bias": bias}
        for field, name in layer_tables(self._config, index).items():
            if (tensor := tensors[field]) is not None:  # else it is an earlier layer's
                yield name, Exact(tensor)

    def _block(self, index: int, following: LayerInput | None) -> Piece:
        weights, source, scale = self._weights, self._sources[index], self._config.residual_scale
        out = weights.mixer_output(source).times(scale)
        mlp = weights.routed_mlp(source) if index in self._config.experts else weights.mlp(source)
        mlp = replace(mlp, gain=mlp.gain * scale)
        return self._recipe.layer(index, out, mlp, weights.extras(source), following)

    def _head(self) -> Parts:
        """The last slice is padded to the others' size, so that all share one program."""
        config, (norm, matrix) = self._config, self._weights.head()
        size = math.ceil(config.vocab_size / config.head_slices)
        for index, name in enumerate(head_names(config)):
            if name in self._finished:
                continue
            rows = matrix.read(slice(index * size, min((index + 1) * size, config.vocab_size)))
            linear = Affine(functional.pad(rows, (0, 0, 0, size - len(rows))))
            piece = self._recipe.head(linear.times(config.logit_scale), norm)
            yield name, replace(piece, max_rows=HEAD_ROWS)
