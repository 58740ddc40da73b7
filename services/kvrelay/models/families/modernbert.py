"""ModernBERT: norms before each half-layer, a gated MLP, RoPE, and local and global layers."""

from kvrelay.core.config import TextConfig, require_supported
from kvrelay.core.encoder_config import HeadStep, Pooling
from kvrelay.models.encoders.weights import EncoderWeights, split_outputs
from kvrelay.models.family import Family
from kvrelay.models.pieces import Affine
from kvrelay.models.pooling import HEAD_ACTIVATIONS, Classifier, HeadLayer, dense
from kvrelay.models.transformers_config import Fields, read_encoder, read_layers


def read_text(source: Fields) -> TextConfig:
    fields = {
        **source,
        "num_key_value_heads": source["num_attention_heads"],
        "sliding_window": source["local_attention"] // 2 + 1,
        "layer_norm_eps": source["norm_eps"],
        "hidden_act": source["hidden_activation"],
    }
    return read_encoder(fields, read_layers(fields, two_way=True, key_bias=False))


class ModernBertWeights(EncoderWeights):
    word_embeddings = "embeddings.tok_embeddings"
    embedding_norm = "embeddings.norm"

    def qkv(self, index: int) -> list[Affine]:
        return self.fused_qkv(f"{self.layer_name(index)}.attn.Wqkv")

    def out(self, index: int) -> Affine:
        return self.square(f"{self.layer_name(index)}.attn.Wo")

    def mlp_parts(self, index: int) -> tuple[Affine, Affine, Affine]:
        name, read = f"{self.layer_name(index)}.mlp", self.checkpoint.affine
        inner, width = self.config.layers[index].mlp_size, self.config.hidden_size
        gate, up = split_outputs(read(f"{name}.Wi", 2 * inner, width), 2)
        return gate, up, read(f"{name}.Wo", width, inner)

    def middle_norm(self, index: int) -> Affine:
        return self.layer_norm(f"{self.layer_name(index)}.mlp_norm")

    def closing_norm(self, index: int) -> Affine:
        if index + 1 == len(self.config.layers):
            return self.layer_norm(f"{self.prefix}final_norm")
        return self.layer_norm(f"{self.layer_name(index + 1)}.attn_norm")

    def skips_carry_norms(self, index: int) -> tuple[bool, bool]:
        """The first layer has no norm of its own, and begins with the embeddings'."""
        return index == 0, False

    def classifier(self, fields: Fields) -> Classifier:
        pooling = Pooling(require_supported(fields, "classifier_pooling", "cls", "mean"))
        activation = require_supported(fields, "classifier_activation", *HEAD_ACTIVATIONS)
        norm = HeadStep("layer_norm", eps=self.config.norm_eps)
        layers = [
            dense(self.square("head.dense"), activation),
            HeadLayer.of(norm, self.layer_norm("head.norm")),
            self.score("classifier"),
        ]
        return Classifier(pooling, layers)


FAMILY = Family("modernbert", ("modernbert",), read_text, ModernBertWeights)
