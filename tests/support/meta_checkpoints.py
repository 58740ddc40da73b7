"""Rewrites a transformers model in the form that Meta publishes."""

import json

import torch

from tests.support.reference import load_reference

# The tiny Llama 3 vocabulary's special tokens follow its 501 ranks.
TINY_METADATA = {"get_bos_id": 501, "get_eos_ids": [510, 502], "get_n_bos": 1}


def write_meta_checkpoint(model, folder, *, name="consolidated.pth", nested=False, **changes):
    """Write the decoder of a Llama or an Mllama, and params.json with `changes` made to it."""
    reference = load_reference(model)
    config = reference.config.get_text_config()
    state = _decoder_state(reference, config)
    params = _params(config)
    if crossing := getattr(config, "cross_attention_layers", None):
        state = _as_vision_model(state, config)
        params |= {
            "n_layers": config.num_hidden_layers - len(crossing),
            "vision_chunk_size": 32,
            "vision_max_num_chunks": 4,
            "vision_num_cross_attention_layers": len(crossing),
        }
    folder.mkdir(parents=True, exist_ok=True)
    torch.save({"model": state} if nested else state, folder / name)
    (folder / "params.json").write_text(json.dumps(params | changes, indent=1))
    return folder / name


def _params(config):
    return {
        "dim": config.hidden_size,
        "n_layers": config.num_hidden_layers,
        "n_heads": config.num_attention_heads,
        "n_kv_heads": config.num_key_value_heads,
        "hidden_dim": config.intermediate_size,
        "vocab_size": config.vocab_size,
        "norm_eps": config.rms_norm_eps,
        "rope_theta": config.rope_parameters["rope_theta"],
        "use_scaled_rope": config.rope_parameters["rope_type"] == "llama3",
    }


def _decoder_state(reference, config):
    decoder = reference.get_decoder()
    size = config.hidden_size // config.num_attention_heads
    state = {
        "tok_embeddings": decoder.embed_tokens.weight,
        "norm": decoder.norm.weight,
        "output": reference.lm_head.weight,
    }
    for index, layer in enumerate(each for each in decoder.layers if hasattr(each, "self_attn")):
        weights = {
            "attention_norm": layer.input_layernorm.weight,
            "attention.wq": _interleaved(layer.self_attn.q_proj.weight, size),
            "attention.wk": _interleaved(layer.self_attn.k_proj.weight, size),
            "attention.wv": layer.self_attn.v_proj.weight,
            "attention.wo": layer.self_attn.o_proj.weight,
            "ffn_norm": layer.post_attention_layernorm.weight,
            "feed_forward.w1": layer.mlp.gate_proj.weight,
            "feed_forward.w2": layer.mlp.down_proj.weight,
            "feed_forward.w3": layer.mlp.up_proj.weight,
        }
        state |= {f"layers.{index}.{name}": weight for name, weight in weights.items()}
    return {f"{name}.weight": weight.detach() for name, weight in state.items()}


def _interleaved(weight, size):
    """Each head's rows in the order 0, half, 1, half + 1, ..."""
    order = [row for pair in range(size // 2) for row in (pair, pair + size // 2)]
    return torch.cat([head[order] for head in weight.split(size)])


def _as_vision_model(state, config):
    """The tensors that text alone must not touch hold NaN."""
    embeddings = state["tok_embeddings.weight"]
    poison = torch.full((config.hidden_size, config.hidden_size), torch.nan)
    state = state | {
        "tok_embeddings.weight": embeddings[: config.vocab_size],
        "learnable_embedding.weight": embeddings[config.vocab_size :],
        "cross_attention_layers.0.attention.wq.weight": poison,
        "cross_attention_layers.0.gate_attn": torch.ones(1),
    }
    text = {f"text_model.{name}": tensor for name, tensor in state.items()}
    return text | {"vision_model.vision_projection.weight": poison}
