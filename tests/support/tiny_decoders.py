"""Tiny random decoders of the families other than Llama, with what makes the real ones hard.

Each is one row: a `model_type` and what its config sets. Windows and original contexts are short,
so that a prompt of 300 tokens passes them.
"""

import copy
import math

import torch
import transformers as hf
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from tests.support.tiny_experts import plant_in_experts
from tests.support.tiny_tokenizers import QWEN_MARKS, VOCAB_SIZE, qwen_tokenizer, smol_tokenizer

SHARED = {
    "hidden_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": 128,
    "num_hidden_layers": 3,
    "vocab_size": VOCAB_SIZE,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-5,
}
LOCAL, GLOBAL = "sliding_attention", "full_attention"
YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 64}
MULTIPLIERS = {
    "embedding_multiplier": 12,
    "attention_multiplier": 0.125,
    "residual_multiplier": 0.7,
    "logits_scaling": 2,
    "tie_word_embeddings": True,
}
MINISTRAL3 = {
    "head_dim": 16,
    "rope_parameters": YARN
    | {"rope_theta": 1e6, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3},
}
GEMMA3 = {
    "head_dim": 32,
    "query_pre_attn_scalar": 48,
    "sliding_window": 40,
    "layer_types": [LOCAL, GLOBAL, LOCAL],
    "rope_parameters": {
        LOCAL: {"rope_type": "default", "rope_theta": 1e4},
        GLOBAL: {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0},
    },
}
GEMMA4 = {
    "num_hidden_layers": 5,
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": 40,
    "layer_types": [LOCAL, GLOBAL, LOCAL, LOCAL, GLOBAL],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 16,
    "vocab_size_per_layer_input": VOCAB_SIZE,
    "final_logit_softcapping": 6.0,
}
# As the 12B, 26B and 31B: no shared KV or per-layer embeddings, and global keys that are values.
GEMMA4_LARGE = {
    "head_dim": 16,
    "global_head_dim": 32,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "sliding_window": 40,
    "layer_types": [LOCAL, LOCAL, GLOBAL],
    "final_logit_softcapping": 6.0,
}
DELTA = "linear_attention"
# Its state takes two blocks, and the second layer's lies in both.
QWEN3_5 = {
    "num_hidden_layers": 4,
    "layer_types": [DELTA, DELTA, DELTA, GLOBAL],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e3,
        "partial_rotary_factor": 0.5,
        "mrope_section": [4, 2, 2],
    },
}
QWEN3_VL = {
    "head_dim": 32,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [7, 5, 4]},
}
# A position is a square of 8 pixels.
QWEN_TOWER = {
    "depth": 3,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_heads": 2,
    "patch_size": 4,
    "out_hidden_size": 64,
    "num_position_embeddings": 36,
}
LFM2 = {
    "layer_types": ["conv", GLOBAL, "conv"],
    "intermediate_size": 150,
    "block_multiple_of": 64,
}
LFM3 = {
    "num_hidden_layers": 4,
    "layer_types": ["conv", LOCAL, "conv", GLOBAL],
    "head_dim": 32,
    "sliding_window": 40,
}

# Two ways to say the same. With this width, an expert's `down` is square.
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 64}
LOCAL_EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 3, "intermediate_size": 64}
SHARED_EXPERT = {"shared_expert_intermediate_size": 128}
GPT_OSS = LOCAL_EXPERTS | {
    "head_dim": 32,
    "sliding_window": 40,
    "swiglu_limit": 1.5,  # which many channels reach
    "rope_parameters": YARN | {"rope_theta": 1.5e5, "truncate": False},
}
GEMMA4_EXPERTS = {
    "enable_moe_block": True,
    "num_experts": 8,
    "top_k_experts": 3,
    "moe_intermediate_size": 64,
}
LFM2_MOE = EXPERTS | {
    "layer_types": ["conv", GLOBAL, "conv"],
    "num_dense_layers": 1,
    "routed_scaling_factor": 1.5,
}

ROUTED = {
    "granite_moe": ("granitemoe", MULTIPLIERS | LOCAL_EXPERTS),
    "mixtral": ("mixtral", LOCAL_EXPERTS),
    "qwen3_moe": (
        "qwen3_moe",
        EXPERTS | {"head_dim": 32, "norm_topk_prob": True, "mlp_only_layers": [1]},
    ),
    "qwen3_5_moe": ("qwen3_5_moe", QWEN3_5 | EXPERTS | SHARED_EXPERT),
    "qwen3_vl_moe": ("qwen3_vl_moe", QWEN3_VL | EXPERTS),
    "gpt_oss": ("gpt_oss", GPT_OSS),
    "gemma4_moe": (
        "gemma4_text",
        GEMMA4_LARGE | GEMMA4_EXPERTS | {"hidden_size_per_layer_input": 0},
    ),
    "lfm2_moe": ("lfm2_moe", LFM2_MOE),
}
DECODERS = {
    "qwen2": ("qwen2", {"rope_parameters": YARN | {"rope_theta": 1e7}}),
    "qwen3": ("qwen3", {"head_dim": 32, "tie_word_embeddings": True}),
    "granite4": (
        "granitemoehybrid",
        MULTIPLIERS
        | {"layer_types": ["attention"] * 3, "num_local_experts": 0, "num_experts_per_tok": 0}
        | {"shared_intermediate_size": 128, "intermediate_size": 32, "mamba_n_heads": 8}
        | {"position_embedding_type": "rope"},
    ),
    "smollm3": ("smollm3", {"no_rope_layers": [1, 0, 1]}),
    "mistral": ("mistral", {"sliding_window": 70}),
    "ministral3": ("ministral3", MINISTRAL3),
    "phi3": (
        "phi3",
        {
            "sliding_window": 200,
            "original_max_position_embeddings": 64,
            "rope_parameters": {
                "rope_type": "longrope",
                "partial_rotary_factor": 0.75,
                "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5],
                "long_factor": [1.0, 2.0, 4.0, 8.0, 16.0, 32.0],
            },
        },
    ),
    "gemma3": ("gemma3_text", GEMMA3),
    "gemma4": ("gemma4_text", GEMMA4),
    "gemma4_unified": ("gemma4_unified_text", GEMMA4_LARGE),
    "lfm2": ("lfm2", LFM2),
    "lfm3": ("lfm3", LFM3),
    "qwen3_5": ("qwen3_5", QWEN3_5),
    "qwen3_vl": ("qwen3_vl", QWEN3_VL),
    **ROUTED,
}
TOWERS = {"qwen3_5": QWEN_TOWER, "qwen3_vl": QWEN_TOWER | {"deepstack_visual_indexes": [0, 1]}}
TOWERS |= {"qwen3_5_moe": TOWERS["qwen3_5"], "qwen3_vl_moe": TOWERS["qwen3_vl"]}

# As in real models: a few channels of the stream are hundreds of times the rest, and the norms
# that read it hold those down with tiny weights and lift the rest with large ones.
HUGE_CHANNELS, HUGE = [3, 41], 200.0
LOUD_CHANNELS, LOUD = [10, 50], 3.0
KEY_BIAS, QUERY_BIAS = 400.0, 8.0
# A DeltaNet's first head keeps a position for thousands more, and its second for none.
DECAY_RATES = [1e-4, 100.0]
# The two that read the stream come first.
_LAYER_NORMS = (
    *("input_layernorm", "pre_feedforward_layernorm", "post_attention_layernorm"),
    *("operator_norm", "ffn_norm", "post_operator_norm", "post_ffn_norm"),
)
_DOWN_WEIGHTS = ("down_proj.weight", "output_linear.weight", "w2.weight", "experts.down_proj")
_ADDS_ONE_TO_NORMS = ("gemma3_text", "qwen3_5_text", "qwen3_5_moe_text")


def decoder_config(model_type, fields, tokenizer):
    ids = {f"{n}_token_id": getattr(tokenizer, f"{n}_token_id") for n in ("bos", "eos", "pad")}
    return hf.AutoConfig.for_model(model_type, **copy.deepcopy(SHARED | ids | fields))


def build_decoder(model_type, fields):
    if model_type in TOWERS:
        return _build_with_tower(model_type, fields)
    tokenizer = smol_tokenizer(vision=False)
    config = decoder_config(model_type, fields, tokenizer)
    return hf.AutoModelForCausalLM.from_config(config), tokenizer


def _build_with_tower(model_type, fields):
    tokenizer = qwen_tokenizer()
    marks = {f"{n}_token_id": tokenizer.convert_tokens_to_ids(t) for n, t in QWEN_MARKS.items()}
    text = decoder_config(f"{model_type}_text", fields, tokenizer).to_dict()
    config = hf.AutoConfig.for_model(
        model_type, text_config=text, vision_config=dict(TOWERS[model_type]), **marks
    )
    pixels = {"shortest_edge": 4 * 8 * 8, "longest_edge": 400 * 8 * 8}
    images = Qwen2VLImageProcessorPil(patch_size=4, size=pixels)
    return hf.AutoModelForImageTextToText.from_config(config), tokenizer, images


@torch.no_grad()
def plant_outliers(decoder):
    """In a decoder whose weights are random and of even size, with norms near 1."""
    config, table = decoder.config, decoder.embed_tokens
    scale = getattr(table, "scalar_embed_scale", getattr(config, "embedding_multiplier", 1))
    table.weight /= table.weight.std() * scale
    table.weight[:, HUGE_CHANNELS] += HUGE / scale
    last_norm = getattr(decoder, "embedding_norm", None) or decoder.norm
    if getattr(config, "tie_word_embeddings", False):
        last_norm.weight *= 0.3 * scale  # logits as large as a head of its own would give
    last_norm.weight[HUGE_CHANNELS] = 0  # a tied head would add them to every logit
    stream_norms = [last_norm]
    for layer in decoder.layers:
        norms = [getattr(layer, name) for name in _LAYER_NORMS if hasattr(layer, name)]
        norms = [norm for norm in norms if hasattr(norm, "weight")]
        stream_norms += norms[:2]
        for norm in norms[:2]:
            norm.weight[LOUD_CHANNELS] *= LOUD
        for name, weight in layer.named_parameters():
            if name.endswith(_DOWN_WEIGHTS):
                weight /= 4  # or the model is chaotic: the huge channels leave norms no say
        for post_norm in norms[2:]:
            post_norm.weight[HUGE_CHANNELS] = HUGE / 2
        if hasattr(layer, "conv"):  # which multiplies three of its parts, and is as chaotic
            layer.conv.in_proj.weight /= 1.5
            for post_norm in norms[2:]:
                post_norm.weight /= 3
        if hasattr(layer, "per_layer_input_gate"):
            layer.per_layer_input_gate.weight[:, HUGE_CHANNELS] /= HUGE
        if hasattr(layer, "layer_scalar"):
            layer.layer_scalar.fill_(0.9 + 0.05 * layer.layer_idx)
        if hasattr(layer, "pre_feedforward_layernorm_2"):
            stream_norms.append(layer.pre_feedforward_layernorm_2)
        plant_in_experts(layer)
        if hasattr(layer, "self_attn"):
            _plant_in_heads(layer.self_attn)
        elif hasattr(layer, "linear_attn"):
            _plant_in_delta_net(layer.linear_attn)
    offset = 1 if config.model_type in _ADDS_ONE_TO_NORMS else 0
    for name, weight in decoder.named_parameters():
        if "norm" in name and "linear_attn" not in name:
            weight -= offset
    _fit_norms(decoder, stream_norms, offset)
    for layer in decoder.layers:
        if hasattr(layer, "router"):  # Gemma's has a norm of its own, whose weights are `scale`
            fitted = layer.pre_feedforward_layernorm_2.weight * config.hidden_size**0.5
            layer.router.scale.copy_(fitted * (1 + 0.4 * layer.router.scale.tanh()))


@torch.no_grad()
def plant_in_tower(tower):
    """Its rows need the huge channels too, since the decoder's norms are fitted to them."""
    tower.merger.linear_fc2.bias[HUGE_CHANNELS] += HUGE


def _fit_norms(decoder, norms, offset):
    """As training would, divide each weight by the usual size of its channel."""

    def fit(norm, arguments):
        sizes = torch.nn.functional.normalize(arguments[0].flatten(0, -2), dim=1).square().mean(0)
        norm.weight.copy_((norm.weight + offset) / (sizes / sizes.mean()).sqrt() - offset)

    hooks = [norm.register_forward_pre_hook(fit) for norm in norms]
    decoder(input_ids=torch.arange(10, 110)[None])
    for hook in hooks:
        hook.remove()


def _plant_in_delta_net(mixer):
    mixer.A_log[: len(DECAY_RATES)] = torch.tensor([math.log(rate) for rate in DECAY_RATES])
    mixer.norm.weight[3] *= LOUD


def _plant_in_heads(attention):
    """In the pair of channels that turns slowest."""
    size = attention.head_dim
    slowest = [size // 2 - 1, size - 1]
    if hasattr(attention, "q_layernorm"):
        attention.q_layernorm.weight[slowest] /= 30
        attention.k_layernorm.weight[slowest] *= 30
    elif hasattr(attention, "q_norm"):
        attention.q_norm.weight *= size**-0.5 / attention.scaling
        attention.q_norm.weight[slowest] /= 30
    if hasattr(attention, "k_norm"):
        attention.k_norm.weight[slowest] *= 30
    elif hasattr(attention, "sinks"):  # which would take all or nothing beside a huge key bias
        attention.sinks.mul_(2).add_(3)
        attention.k_proj.bias.view(-1, size)[:, slowest] += LOUD
    elif hasattr(attention, "k_proj") and attention.k_proj.bias is not None:
        attention.k_proj.bias.view(-1, size)[:, slowest] += KEY_BIAS
        attention.q_proj.bias.view(-1, size)[:, slowest] += QUERY_BIAS
