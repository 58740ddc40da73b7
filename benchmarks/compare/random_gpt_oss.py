"""Random weights in gpt-oss-20b's shape and on-disk format: experts in MXFP4, the rest in bfloat16.

python -m benchmarks.compare.random_gpt_oss TOKENIZER FOLDER [--layers 24]

A layer takes 0.48 GB, and the embeddings and head 2.3 GB. One shard is in memory at a time. The
vocabulary has gpt-oss's size, but only the ids of TOKENIZER are ever read or written.
"""

import argparse
import json
import math
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

_VOCABULARY, _HIDDEN, _EXPERT_SIZE, _EXPERTS = 201_088, 2880, 2880, 32
_HEADS, _KV_HEADS, _HEAD_SIZE = 64, 8, 64

_GROUP = 32  # MXFP4's values that share one exponent
_MAGNITUDES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])  # of E2M1's codes; bit 3 is the sign
_EXPONENT_BIAS = 127

# A router's scores have a deviation of 1, so some experts are several times as popular as others.
_ROUTER_BIAS = 0.3
# Layers add little to the hidden state. If they added much, every token would come to look alike,
# and all would choose the same experts.
_OUTPUT_GAIN = 0.25

Shard = dict[str, torch.Tensor]


def config(layers: int, eos_token_id: int) -> dict[str, Any]:
    unquantized = ["model.layers.*.self_attn", "model.layers.*.mlp.router"]
    return {
        "architectures": ["GptOssForCausalLM"],
        "model_type": "gpt_oss",
        "vocab_size": _VOCABULARY,
        "eos_token_id": eos_token_id,
        "tie_word_embeddings": False,
        "hidden_size": _HIDDEN,
        "rms_norm_eps": 1e-5,
        "num_hidden_layers": layers,
        "layer_types": [("sliding_attention", "full_attention")[n % 2] for n in range(layers)],
        "sliding_window": 128,
        "num_attention_heads": _HEADS,
        "num_key_value_heads": _KV_HEADS,
        "head_dim": _HEAD_SIZE,
        "attention_bias": True,
        "max_position_embeddings": 131_072,
        "rope_theta": 150_000,
        "rope_scaling": {
            "rope_type": "yarn",
            "factor": 32.0,
            "original_max_position_embeddings": 4096,
            "beta_fast": 32.0,
            "beta_slow": 1.0,
            "truncate": False,
        },
        "intermediate_size": _EXPERT_SIZE,
        "num_local_experts": _EXPERTS,
        "num_experts_per_tok": 4,
        "hidden_act": "silu",
        "swiglu_limit": 7.0,
        "quantization_config": {
            "quant_method": "mxfp4",
            "modules_to_not_convert": [*unquantized, "model.embed_tokens", "lm_head"],
        },
    }


def to_mxfp4(groups: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Floats of [group, 32] as bytes of [group, 16], low nibble first, and unbiased exponents."""
    exponents = (groups.abs().amax(-1) / _MAGNITUDES[-1]).log2().ceil()
    midpoints = (_MAGNITUDES[1:] + _MAGNITUDES[:-1]) / 2
    codes = torch.bucketize(groups.abs() / exponents.exp2()[:, None], midpoints) + 8 * (groups < 0)
    return (codes[:, ::2] + 16 * codes[:, 1::2]).to(torch.uint8), exponents.to(torch.int16)


def _experts(name: str, outputs: int, inputs: int, gain: float) -> Shard:
    """Groups are drawn from a pool, since quantizing 19 billion floats would take many minutes.

    The values have heavy tails, as trained weights do. A row's exponents differ by 1 to 3, or by 4
    in one row of a thousand.
    """
    values = torch.distributions.StudentT(8).sample((1 << 16, _GROUP))
    blocks, exponents = to_mxfp4(values * gain / values.std() / math.sqrt(inputs))
    drawn = torch.randint(len(blocks), (_EXPERTS, outputs, inputs // _GROUP), dtype=torch.int32)
    row_shifts = torch.randint(-1, 1, (_EXPERTS, outputs, 1), dtype=torch.int16)
    return {
        f"{name}_blocks": blocks.index_select(0, drawn.flatten()).unflatten(0, drawn.shape),
        f"{name}_scales": (exponents[drawn] + row_shifts + _EXPONENT_BIAS).to(torch.uint8),
        f"{name}_bias": _normal(_EXPERTS, outputs, deviation=0.02),
    }


def _normal(*shape: int, deviation: float, mean: float = 0) -> torch.Tensor:
    return torch.empty(shape, dtype=torch.bfloat16).normal_(mean, deviation)


def _linear(name: str, outputs: int, inputs: int, gain: float = 1, bias: float = 0.02) -> Shard:
    return {
        f"{name}.weight": _normal(outputs, inputs, deviation=gain / math.sqrt(inputs)),
        f"{name}.bias": _normal(outputs, deviation=bias),
    }


def _norm(name: str) -> Shard:
    return {f"{name}.weight": _normal(_HIDDEN, deviation=0.1, mean=1)}


def _layer(index: int) -> Shard:
    tensors = {
        **_norm("input_layernorm"),
        **_linear("self_attn.q_proj", _HEADS * _HEAD_SIZE, _HIDDEN),
        **_linear("self_attn.k_proj", _KV_HEADS * _HEAD_SIZE, _HIDDEN),
        **_linear("self_attn.v_proj", _KV_HEADS * _HEAD_SIZE, _HIDDEN),
        **_linear("self_attn.o_proj", _HIDDEN, _HEADS * _HEAD_SIZE, _OUTPUT_GAIN),
        "self_attn.sinks": _normal(_HEADS, deviation=1, mean=2),
        **_norm("post_attention_layernorm"),
        **_linear("mlp.router", _EXPERTS, _HIDDEN, bias=_ROUTER_BIAS),
        **_experts("mlp.experts.gate_up_proj", 2 * _EXPERT_SIZE, _HIDDEN, gain=1),
        **_experts("mlp.experts.down_proj", _HIDDEN, _EXPERT_SIZE, gain=4 * _OUTPUT_GAIN),
    }
    return {f"model.layers.{index}.{name}": tensor for name, tensor in tensors.items()}


def _head(words: list[int]) -> Shard:
    """Only `words` can have the highest logit, so each token of an answer streams as one chunk."""
    head = _normal(_VOCABULARY, _HIDDEN, deviation=0.25 / math.sqrt(_HIDDEN))
    head[words] *= 8
    return _norm("model.norm") | {"lm_head.weight": head}


def _shards(layers: int, words: list[int]) -> Iterator[Shard]:
    yield {"model.embed_tokens.weight": _normal(_VOCABULARY, _HIDDEN, deviation=1)}
    yield from map(_layer, range(layers))
    yield _head(words)


def write(tokenizer_of: str, folder: Path, layers: int) -> None:
    import transformers

    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_of)
    tokenizer.save_pretrained(folder)
    texts = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
    words = [token for token, text in enumerate(texts) if re.fullmatch(" [A-Za-z]+", text)]
    files: dict[str, str] = {}
    size = 0
    for number, shard in enumerate(_shards(layers, words), 1):
        name = f"model-{number:05}-of-{layers + 2:05}.safetensors"
        print(name, file=sys.stderr)
        save_file(shard, folder / name, {"format": "pt"})
        files |= dict.fromkeys(shard, name)
        size += sum(tensor.nbytes for tensor in shard.values())
        shard.clear()  # before the next one is made
    for name, content in {
        "model.safetensors.index.json": {"metadata": {"total_size": size}, "weight_map": files},
        "config.json": config(layers, tokenizer.eos_token_id),
    }.items():
        (folder / name).write_text(json.dumps(content, indent=2) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tokenizer", help="a Hugging Face id or folder")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int, choices=range(1, 25), default=24, metavar="1..24")
    arguments = parser.parse_args()
    write(arguments.tokenizer, arguments.folder, arguments.layers)


if __name__ == "__main__":
    main()
