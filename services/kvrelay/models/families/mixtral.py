"""Mixtral: Mistral's layers, each with experts in place of its MLP."""

from kvrelay.core.config import TextConfig
from kvrelay.models.family import Family
from kvrelay.models.transformers_config import (
    Fields,
    read_decoder,
    read_experts,
    read_layers,
    with_experts,
)
from kvrelay.models.weights import StandardWeights


def read_text(source: Fields) -> TextConfig:
    text = read_decoder(source, read_layers(source))
    return with_experts(text, read_experts(source, "intermediate_size"))


class MixtralWeights(StandardWeights):
    routers = "block_sparse_moe.gate", "mlp.gate"


FAMILY = Family("mixtral", ("mixtral",), read_text, MixtralWeights)
