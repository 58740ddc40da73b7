"""gpt-oss: attention sinks, a window in every other layer, and biased, clamped experts."""

from kvrelay.core.config import TextConfig, require_supported
from kvrelay.core.layers import Experts
from kvrelay.models.expert_weights import interleaved_experts
from kvrelay.models.family import Family
from kvrelay.models.pieces import LazyExperts
from kvrelay.models.transformers_config import (
    Fields,
    read_decoder,
    read_experts,
    read_layers,
    with_experts,
)
from kvrelay.models.weights import StandardWeights


def read_text(source: Fields) -> TextConfig:
    """Whatever `hidden_act` says, a gate is x * sigmoid(1.702 x), which is "quick_gelu"."""
    require_supported(source, "swiglu_alpha", 1.702)
    text = read_decoder({**source, "hidden_act": "quick_gelu"}, read_layers(source, sinks=True))
    experts = read_experts(source, "intermediate_size", limit=float(source["swiglu_limit"]))
    return with_experts(text, experts)


class GptOssWeights(StandardWeights):
    routers = ("mlp.router",)

    def experts(self, module: str, experts: Experts) -> LazyExperts:
        return interleaved_experts(self.checkpoint, module, experts, self.config.hidden_size)


FAMILY = Family("gpt_oss", ("gpt_oss",), read_text, GptOssWeights)
