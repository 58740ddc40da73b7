"""Cuts an embedder or a reranker into the pieces and tables that `Encoder` loads."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from kvrelay.core.config import TextConfig
from kvrelay.core.errors import ModelError
from kvrelay.core.layers import ENCODER_HEAD_STEP, AttentionLayer
from kvrelay.models.decoder_parts import DecoderParts
from kvrelay.models.encoders.weights import EncoderWeights
from kvrelay.models.pieces import Exact, Parts, Piece
from kvrelay.models.pooling import HeadLayer, head_table
from kvrelay.models.weights import LayerInput, StandardWeights

POSITION_EMBEDDINGS = "text.position_embeddings"
TYPE_EMBEDDINGS = "text.type_embeddings"
RELATIVE_BIAS = "text.relative_bias"
FINAL_BIAS = "text.final_bias"  # of the last norm, whose weights the last piece applies


def require_encodable(config: TextConfig) -> None:
    """A decoder can embed or rerank if its layers are plain attention."""
    for index, layer in enumerate(config.layers):
        is_plain = isinstance(layer, AttentionLayer) and not (
            layer.gates or layer.value_norm or layer.query_growth or layer.kv_from is not None
        )
        if not is_plain or config.experts or config.long_ropes or config.layer_embedding_size:
            raise ModelError(
                f"this model is an embedder or a reranker, and kvrelay runs layers like its layer "
                f"{index} only to generate text; choose a model of another family"
            )
        assert isinstance(layer, AttentionLayer)
        if layer.heads.size % ENCODER_HEAD_STEP:
            raise ModelError(
                f"head_dim={layer.heads.size} is not supported in an embedder or a reranker; "
                f"it must be a multiple of {ENCODER_HEAD_STEP}"
            )


class EncoderParts(DecoderParts):
    def __init__(
        self,
        config: TextConfig,
        weights: StandardWeights,
        sources: Sequence[int],
        head: Sequence[HeadLayer],
    ) -> None:
        super().__init__(config, weights, sources)
        self._head_layers = head

    def __iter__(self) -> Parts:
        if isinstance(weights := self._weights, EncoderWeights):
            config = self._config
            for is_used, name, read in (
                (config.learned_positions, POSITION_EMBEDDINGS, weights.position_embeddings),
                (config.token_types, TYPE_EMBEDDINGS, weights.type_embeddings),
                (config.relative_bias, RELATIVE_BIAS, weights.relative_bias),
            ):
                if is_used:
                    yield name, Exact(read())
        yield from super().__iter__()

    def _block(self, index: int, following: LayerInput | None) -> Piece:
        piece = super()._block(index, following)
        if following:
            return piece
        return replace(piece, gains=piece.gains | {"final": self._weights.final_norm().weight})

    def _head(self) -> Parts:
        config, weights = self._config, self._weights
        bias = weights.final_norm().bias
        yield FINAL_BIAS, Exact(torch.zeros(config.hidden_size) if bias is None else bias)
        for index, layer in enumerate(self._head_layers):
            yield from ((head_table(index, part), Exact(it)) for part, it in layer.tensors.items())
