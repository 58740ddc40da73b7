"""Gemma 3's text: post-norms, and local and global layers with a rotary table each."""

import math

from kvrelay.core.config import TextConfig, require_supported
from kvrelay.models.family import Family
from kvrelay.models.transformers_config import Fields, read_decoder, read_layers, text_fields
from kvrelay.models.weights import Extras, StandardWeights


def read_text(source: Fields) -> TextConfig:
    fields = text_fields(source, "gemma3_text")
    if two_way := bool(fields.get("use_bidirectional_attention")):  # EmbeddingGemma
        fields = {**fields, "sliding_window": fields["sliding_window"] // 2 + 1, "is_causal": None}
    require_supported(fields, "is_causal", None, True)
    require_supported(fields, "attn_logit_softcapping", None)
    scale = 1 / math.sqrt(fields["query_pre_attn_scalar"])
    return read_decoder(
        fields,
        read_layers(fields, qk_norm=True, score_scale=scale, two_way=two_way),
        embedding_scale=math.sqrt(fields["hidden_size"]),
        logit_cap=fields["final_logit_softcapping"],
    )


class PostNormWeights(StandardWeights):
    mlp_norm = "pre_feedforward_layernorm"

    def extras(self, index: int) -> Extras:
        name = self.layer_name(index)
        return Extras(
            attention_post_norm=self.norm(f"{name}.post_attention_layernorm"),
            mlp_post_norm=self.norm(f"{name}.post_feedforward_layernorm"),
        )


class Gemma3Weights(PostNormWeights):
    zero_centered_norms = True


FAMILY = Family("gemma3", ("gemma3_text", "gemma3"), read_text, Gemma3Weights)
