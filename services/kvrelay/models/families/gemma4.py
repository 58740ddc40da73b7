"""Gemma 4's text: Gemma 3's layers, with wider global heads.

E2B and E4B have per-layer embeddings and shared KV. In the larger ones, a global layer's keys are
its values too. The 26B has experts beside each MLP, with norms of their own.
"""

import math
from dataclasses import replace

from torch import Tensor
from torch.nn import functional

from kvrelay.core.config import TextConfig, require_supported
from kvrelay.core.layers import AttentionLayer, Experts, layer_count
from kvrelay.models.families.gemma3 import PostNormWeights
from kvrelay.models.family import Family
from kvrelay.models.pieces import LazyMatrix
from kvrelay.models.transformers_config import Fields, read_decoder, read_layer, text_fields
from kvrelay.models.weights import EmbeddingGate, Extras, RoutedMlp


def read_text(source: Fields) -> TextConfig:
    fields = text_fields(source, "gemma4_text", "gemma4_unified_text")
    require_supported(fields, "use_bidirectional_attention", None, "vision")
    indices = range(layer_count(fields["num_hidden_layers"]))
    return read_decoder(
        fields,
        [_read_layer(fields, index) for index in indices],
        embedding_scale=math.sqrt(fields["hidden_size"]),
        logit_cap=fields["final_logit_softcapping"],
        layer_embedding_size=fields.get("hidden_size_per_layer_input") or 0,
    )


def _read_layer(fields: Fields, index: int) -> AttentionLayer:
    """The last layers read the KV of the last layer of their own type that keeps any."""
    overrides = {int(key): own for key, own in (fields.get("per_layer_config") or {}).items()}
    layer = read_layer({**fields, **overrides.get(index, {})}, index)
    layer = replace(layer, score_scale=1.0, qk_norm=True, value_norm=True)
    kinds = fields["layer_types"]
    if fields["attention_k_eq_v"] and kinds[index] == "full_attention":
        layer = replace(layer, keys_as_values=True)
    if fields["model_type"] == "gemma4_text" and fields["enable_moe_block"]:
        sizes = (fields[name] for name in ("num_experts", "top_k_experts", "moe_intermediate_size"))
        layer = replace(layer, experts=Experts(*sizes))
    keeping = fields["num_hidden_layers"] - fields["num_kv_shared_layers"]
    if index < keeping:
        return layer
    source = max((i for i in range(keeping) if kinds[i] == kinds[index]), default=-1)
    widening = 2 if fields["use_double_wide_mlp"] else 1
    return replace(layer, kv_from=source, mlp_size=widening * layer.mlp_size)


class Gemma4Weights(PostNormWeights):
    shared_linears = PostNormWeights.mlp_linears

    def routed_mlp(self, index: int) -> RoutedMlp:
        name, hidden = self.layer_name(index), self.config.hidden_size
        experts, read = self.config.experts[index], self.checkpoint.tensor
        return RoutedMlp(
            self.norm(f"{name}.pre_feedforward_layernorm_2"),
            self.checkpoint.affine(f"{name}.router.proj", experts.count, hidden),
            self.experts(name, experts),
            router_norm=read(f"{name}.router.scale", hidden) / math.sqrt(hidden),
            expert_gains=read(f"{name}.router.per_expert_scale", experts.count),
            post_norm=self.norm(f"{name}.post_feedforward_layernorm_2"),
            shared=self.mlp(index),
            shared_post_norm=self.norm(f"{name}.post_feedforward_layernorm_1"),
        )

    def layer_embeddings(self) -> LazyMatrix | None:
        """A table's row, plus a projection of the token's embedding.

        For text both depend on the token alone, so their sum is stored.
        """
        config, size = self.config, self.config.layer_embedding_size
        if not size:
            return None
        tokens, width = self.embeddings(), len(config.layers) * size
        table = self.checkpoint.matrix(
            f"{self.prefix}embed_tokens_per_layer.weight", tokens.rows, width, or_more=True
        )
        name = f"{self.prefix}per_layer_model_projection.weight"
        # The projection's scale, 1 / sqrt(hidden size), cancels that of the embeddings.
        projection = self.checkpoint.tensor(name, width, config.hidden_size).double()
        norm = self.norm(f"{self.prefix}per_layer_projection_norm", size).double()

        def read(rows: slice) -> Tensor:
            projected = (tokens.read(rows).double() @ projection.T).unflatten(1, (-1, size))
            normed = functional.rms_norm(projected, [size], norm, config.norm_eps).flatten(1)
            return ((normed + table.read(rows) * math.sqrt(size)) / math.sqrt(2)).float()

        return LazyMatrix(tokens.rows, width, read)

    def extras(self, index: int) -> Extras:
        name, read = self.layer_name(index), self.checkpoint.tensor
        extras = replace(
            super().extras(index), residual_gain=float(read(f"{name}.layer_scalar", 1))
        )
        size, width = self.config.layer_embedding_size, self.config.hidden_size
        if not size:
            return extras
        gate = EmbeddingGate(
            read(f"{name}.per_layer_input_gate.weight", size, width),
            read(f"{name}.per_layer_projection.weight", width, size),
            self.norm(f"{name}.post_per_layer_input_norm"),
        )
        return replace(extras, embedding_gate=gate)


FAMILY = Family(
    "gemma4",
    ("gemma4_text", "gemma4", "gemma4_unified_text", "gemma4_unified"),
    read_text,
    Gemma4Weights,
)
