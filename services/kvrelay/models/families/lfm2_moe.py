"""LFM2-MoE: LFM2's layers, of which all but the first few have experts and a sigmoid router."""

from dataclasses import replace

from kvrelay.core.config import TextConfig
from kvrelay.models.families.lfm2 import Lfm2Weights, read_hybrid
from kvrelay.models.family import Family
from kvrelay.models.transformers_config import Fields, read_experts, with_experts
from kvrelay.models.weights import RoutedMlp


def read_text(source: Fields) -> TextConfig:
    experts = read_experts(
        source,
        scoring="sigmoid",
        renormalized=source["norm_topk_prob"],
        choice_bias=source["use_expert_bias"],
        scale=source["routed_scaling_factor"],
    )
    return with_experts(read_hybrid(source), experts, dense=range(source["num_dense_layers"]))


class Lfm2MoeWeights(Lfm2Weights):
    routers = ("feed_forward.gate",)

    def routed_mlp(self, index: int) -> RoutedMlp:
        experts = self.config.experts[index]
        name, read = f"{self.layer_name(index)}.feed_forward.expert_bias", self.checkpoint.tensor
        bias = read(name, experts.count) if experts.choice_bias else None
        return replace(super().routed_mlp(index), choice_bias=bias)


FAMILY = Family("lfm2_moe", ("lfm2_moe",), read_text, Lfm2MoeWeights)
