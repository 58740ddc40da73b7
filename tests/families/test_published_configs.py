"""The published configs of the large models, against transformers' models of those shapes.

Each has the settings of its config.json that differ from its class's defaults, in the same form.
"""

import json

import pytest
import torch
import transformers as hf

from kvrelay.core.layers import Experts
from kvrelay.export.source import read_config
from kvrelay.models.adapters.tracing import NumberedCheckpoint
from kvrelay.models.checkpoints.checkpoint import Checkpoint
from tests.support.tiny_decoders import DELTA, GLOBAL, LOCAL

pytestmark = pytest.mark.slow


def decoder(model_type, layers, hidden, heads, kv_heads, **others):
    shape = {"num_hidden_layers": layers, "hidden_size": hidden, "num_attention_heads": heads}
    return shape | {"model_type": model_type, "num_key_value_heads": kv_heads} | others


def gemma(model_type, layers, *shape, **others):
    text = decoder(f"{model_type}_text", layers, *shape, **others) | {
        "attention_k_eq_v": True,
        "final_logit_softcapping": 30.0,
        "global_head_dim": 512,
        "hidden_size_per_layer_input": 0,
        "layer_types": [*[LOCAL] * 5, GLOBAL] * (layers // 6),
        "sliding_window": 1024,
        "use_bidirectional_attention": "vision",
    }
    return {"model_type": model_type, "text_config": text, "audio_config": None}


QWEN3_EXPERTS = {
    "head_dim": 128,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
    "num_experts": 128,
    "num_experts_per_tok": 8,
}
# A config, its experts, how many layers have them, and the billions of weights in its decoder.
PUBLISHED = {
    "granite-3.1-1b-a400m": (
        decoder("granitemoe", 24, 1024, 16, 8, intermediate_size=512, vocab_size=49155)
        | {"num_local_experts": 32, "num_experts_per_tok": 8, "tie_word_embeddings": True}
        | {"attention_multiplier": 0.015625, "embedding_multiplier": 12.0, "logits_scaling": 6.0}
        | {"residual_multiplier": 0.22, "rope_scaling": None, "rope_theta": 1.5e6},
        *(Experts(32, 8, 512), 24, 1.3),
    ),
    "Mixtral-8x7B": (
        decoder("mixtral", 32, 4096, 32, 8, rope_theta=1e6, max_position_embeddings=32768),
        *(Experts(8, 2, 14336), 32, 46.7),
    ),
    "Qwen3-30B-A3B": (
        decoder("qwen3_moe", 48, 2048, 32, 4, **QWEN3_EXPERTS)
        | {"max_window_layers": 48, "rope_scaling": None, "rope_theta": 1e6},
        *(Experts(128, 8, 768), 48, 30.5),
    ),
    "Qwen3-VL-30B-A3B": (
        {
            "model_type": "qwen3_vl_moe",
            "text_config": decoder("qwen3_vl_moe_text", 48, 2048, 32, 4, **QWEN3_EXPERTS),
            "vision_config": {"model_type": "qwen3_vl_moe", "out_hidden_size": 2048},
        },
        *(Experts(128, 8, 768), 48, 30.5),
    ),
    "Qwen3.5-35B-A3B": (
        {
            "model_type": "qwen3_5_moe",
            "text_config": decoder("qwen3_5_moe_text", 40, 2048, 16, 2, attn_output_gate=True)
            | {"layer_types": [DELTA, DELTA, DELTA, GLOBAL] * 10, "mlp_only_layers": []}
            | {"mtp_num_hidden_layers": 1, "mamba_ssm_dtype": "float32"},
            "vision_config": {"model_type": "qwen3_5_moe", "out_hidden_size": 2048},
        },
        *(Experts(256, 8, 512), 40, 34.7),
    ),
    "gpt-oss-20b": (
        decoder("gpt_oss", 24, 2880, 64, 8, num_local_experts=32, experts_per_token=4)
        | {"layer_types": [LOCAL, GLOBAL] * 12, "rope_theta": 150000}
        | {
            "rope_scaling": {"rope_type": "yarn", "factor": 32.0, "truncate": False}
            | {"beta_fast": 32.0, "beta_slow": 1.0, "original_max_position_embeddings": 4096}
        },
        *(Experts(32, 4, 2880, limit=7.0), 24, 20.9),
    ),
    "gemma-4-26B-A4B": (
        gemma(
            *("gemma4", 30, 2816, 16, 8),
            intermediate_size=2112,
            num_global_key_value_heads=2,
            enable_moe_block=True,
            num_experts=128,
            top_k_experts=8,
            moe_intermediate_size=704,
        ),
        *(Experts(128, 8, 704), 30, 25.2),
    ),
    "gemma-4-31B": (
        gemma("gemma4", 60, 5376, 32, 16, intermediate_size=21504, num_global_key_value_heads=4),
        *(None, 0, 30.7),
    ),
    "gemma-4-12B": (
        gemma(
            "gemma4_unified", 48, 3840, 16, 8, intermediate_size=15360, num_global_key_value_heads=1
        ),
        *(None, 0, 11.9),
    ),
    "LFM2.5-24B-A2B": (
        decoder("lfm2_moe", 40, 2048, 32, 8, intermediate_size=11776, vocab_size=128000)
        | {"layer_types": ["conv", "conv", GLOBAL, "conv"] * 10}
        | {"num_experts": 64, "moe_intermediate_size": 1536},
        *(Experts(64, 4, 1536, "sigmoid", choice_bias=True), 38, 24.0),
    ),
}


class Shapes(Checkpoint):
    """A model's tensors with no values in them."""

    files = ()

    def __init__(self, model):
        self.tied, self._tensors = model.config.tie_word_embeddings, model.state_dict()

    def names(self):
        return self._tensors

    def shape(self, name):
        return tuple(self._tensors[name].shape)

    def read(self, name, rows=slice(None)):
        return torch.ones(()).expand(self.shape(name))[rows]


@pytest.mark.parametrize("name", PUBLISHED)
def test_every_tensor_of_the_decoder_is_read_in_its_own_shape(tmp_path, name):
    fields, experts, routed, billions = PUBLISHED[name]
    (tmp_path / "config.json").write_text(json.dumps(fields))
    family, config = read_config(tmp_path)
    assert [*config.text.experts.values()] == [experts] * routed

    loader = hf.AutoModelForImageTextToText if "text_config" in fields else hf.AutoModelForCausalLM
    with torch.device("meta"):
        model = loader.from_config(hf.AutoConfig.from_pretrained(tmp_path))
    own = torch.nn.ModuleList([model.get_decoder(), model.lm_head])
    assert round(sum(each.numel() for each in own.parameters()) / 1e9, 1) == billions

    checkpoint = NumberedCheckpoint(Shapes(model))
    for _ in family.traced_parts(checkpoint, config, config):
        pass
    assert {name for name in checkpoint.names() if "vis" not in name} == checkpoint.used
