"""Nomic BERT: BERT's norms after each addition, with RoPE and a gated MLP."""

from kvrelay.core.config import TextConfig, require_supported
from kvrelay.models.encoders.weights import EncoderWeights
from kvrelay.models.families.bert import BertWeights
from kvrelay.models.family import Family
from kvrelay.models.pieces import Affine
from kvrelay.models.transformers_config import Fields, read_encoder, read_layers

# The model was first published with its own code, whose config has these names.
_FIRST_NAMES = {
    "n_embd": "hidden_size",
    "n_head": "num_attention_heads",
    "n_inner": "intermediate_size",
    "n_layer": "num_hidden_layers",
    "layer_norm_epsilon": "layer_norm_eps",
}


def read_text(source: Fields) -> TextConfig:
    for name in "prenorm", "causal", "rotary_emb_interleaved", "use_rms_norm", "parallel_block":
        require_supported(source, name, False)
    require_supported(source, "rotary_emb_fraction", 1)
    require_supported(source, "activation_function", "swiglu")
    fields = {
        **source,
        **{new: source[old] for old, new in _FIRST_NAMES.items() if source.get(old)},
    }
    fields |= {"num_key_value_heads": fields["num_attention_heads"], "head_dim": None}
    if theta := source.get("rotary_emb_base"):
        fields["rope_parameters"] = source["rope_parameters"] | {"rope_theta": theta}
    layers = read_layers(fields, two_way=True)
    return read_encoder(fields, layers, token_types=source["type_vocab_size"])


class NomicBertWeights(EncoderWeights):
    embedding_norm = "emb_ln"
    classifier = BertWeights.classifier

    def layer_name(self, index: int) -> str:
        return f"{self.prefix}encoder.layers.{index}"

    def qkv(self, index: int) -> list[Affine]:
        return self.fused_qkv(f"{self.layer_name(index)}.attn.Wqkv")

    def out(self, index: int) -> Affine:
        return self.square(f"{self.layer_name(index)}.attn.out_proj")

    def mlp_parts(self, index: int) -> tuple[Affine, Affine, Affine]:
        name, read = f"{self.layer_name(index)}.mlp", self.checkpoint.affine
        inner, width = self.config.layers[index].mlp_size, self.config.hidden_size
        gate, up = (read(f"{name}.{each}", inner, width) for each in ("fc12", "fc11"))
        return gate, up, read(f"{name}.fc2", width, inner)

    def middle_norm(self, index: int) -> Affine:
        return self.layer_norm(f"{self.layer_name(index)}.norm1")

    def closing_norm(self, index: int) -> Affine:
        return self.layer_norm(f"{self.layer_name(index)}.norm2")


FAMILY = Family("nomic_bert", ("nomic_bert",), read_text, NomicBertWeights)
