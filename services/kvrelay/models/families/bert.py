"""BERT, and MiniLM, E5 and BGE with it: learned positions, and a LayerNorm after each addition."""

from kvrelay.core.config import TextConfig, require_supported
from kvrelay.core.encoder_config import Pooling
from kvrelay.models.encoders.weights import EncoderWeights
from kvrelay.models.family import Family
from kvrelay.models.pieces import Affine
from kvrelay.models.pooling import Classifier, dense
from kvrelay.models.transformers_config import Fields, read_encoder, read_padded_layers


def read_text(source: Fields) -> TextConfig:
    require_supported(source, "position_embedding_type", "absolute", None)
    require_supported(source, "is_decoder", False)
    types = source.get("type_vocab_size", 0)
    return read_encoder(
        source, read_padded_layers(source), learned_positions=True, token_types=types
    )


class BertWeights(EncoderWeights):
    projection_names = "attention.self.query", "attention.self.key", "attention.self.value"
    output_linear = "attention.output.dense"
    mlp_norm = "attention.output.LayerNorm"

    def layer_name(self, index: int) -> str:
        return f"{self.prefix}encoder.layer.{index}"

    def qkv(self, index: int) -> list[Affine]:
        return [self.square(f"{self.layer_name(index)}.{name}") for name in self.projection_names]

    def out(self, index: int) -> Affine:
        return self.square(f"{self.layer_name(index)}.{self.output_linear}")

    def mlp_parts(self, index: int) -> tuple[None, Affine, Affine]:
        name, read = self.layer_name(index), self.checkpoint.affine
        inner, width = self.config.layers[index].mlp_size, self.config.hidden_size
        up = read(f"{name}.intermediate.dense", inner, width)
        return None, up, read(f"{name}.output.dense", width, inner)

    def middle_norm(self, index: int) -> Affine:
        return self.layer_norm(f"{self.layer_name(index)}.{self.mlp_norm}")

    def closing_norm(self, index: int) -> Affine:
        return self.layer_norm(f"{self.layer_name(index)}.output.LayerNorm")

    def classifier(self, fields: Fields) -> Classifier:
        pooler = dense(self.square(f"{self.prefix}pooler.dense"), "tanh")
        return Classifier(Pooling.CLS, [pooler, self.score("classifier")])


FAMILY = Family("bert", ("bert",), read_text, BertWeights)
