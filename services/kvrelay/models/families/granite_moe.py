"""Granite 3's mixtures of experts."""

from dataclasses import replace

from kvrelay.core.config import TextConfig
from kvrelay.core.layers import Experts
from kvrelay.models.expert_weights import stacked_experts
from kvrelay.models.families import granite
from kvrelay.models.family import Family
from kvrelay.models.transformers_config import Fields
from kvrelay.models.weights import RoutedMlp, StandardWeights


def read_text(source: Fields) -> TextConfig:
    text, size = granite.read_text(source), source["intermediate_size"]
    experts = Experts(source["num_local_experts"], source["num_experts_per_tok"], size)
    layers = (replace(layer, mlp_size=0, experts=experts) for layer in text.layers)
    return replace(text, layers=tuple(layers))


class GraniteMoeWeights(StandardWeights):
    def routed_mlp(self, index: int) -> RoutedMlp:
        layer, hidden = self.layer_name(index), self.config.hidden_size
        name, experts = f"{layer}.block_sparse_moe", self.config.experts[index]
        linears = f"{name}.input_linear.weight", f"{name}.output_linear.weight"
        return RoutedMlp(
            self.norm(f"{layer}.{self.mlp_norm}"),
            self.checkpoint.affine(f"{name}.router.layer", experts.count, hidden),
            stacked_experts(self.checkpoint, *linears, experts, hidden),
        )


FAMILY = Family("granite_moe", ("granitemoe",), read_text, GraniteMoeWeights)
