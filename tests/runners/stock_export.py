"""Exports a two-layer random model with ExecuTorch's own export_llama, into the folder named.

A program of its own, since export_llama reconfigures logging and ends the process.
"""

import contextlib
import json
import os
import sys
from pathlib import Path

import torch
from executorch.examples.models.llama.export_llama_lib import build_args_parser, export_llama

from tests.support.tiny_tokenizers import VOCAB_SIZE, smol_tokenizer

DIM, HIDDEN, KV_WIDTH = 64, 128, 32
PARAMS = {
    "dim": DIM,
    "hidden_dim": HIDDEN,
    "n_layers": 2,
    "n_heads": 4,
    "n_kv_heads": 2,
    "vocab_size": VOCAB_SIZE,
    "norm_eps": 1e-5,
}
LAYER = {
    "attention.wq": (DIM, DIM),
    "attention.wk": (KV_WIDTH, DIM),
    "attention.wv": (KV_WIDTH, DIM),
    "attention.wo": (DIM, DIM),
    "feed_forward.w1": (HIDDEN, DIM),
    "feed_forward.w2": (DIM, HIDDEN),
    "feed_forward.w3": (HIDDEN, DIM),
}
CACHED = "-kv --max_seq_length 32 --max_context_length 128"
VARIANTS = {
    "cached.pte": f"{CACHED} --use_sdpa_with_kv_cache -X",
    "cached.pt2": f"{CACHED} --export_only",
    "static.pt2": f"{CACHED} --disable_dynamic_shape --export_only",
    "uncached.pte": "--max_seq_length 128 --max_context_length 128 -X",
}


def weights(tokenizer):
    torch.manual_seed(0)
    state = {"tok_embeddings.weight": torch.randn(VOCAB_SIZE, DIM), "norm.weight": torch.ones(DIM)}
    for layer in range(PARAMS["n_layers"]):
        for name, shape in LAYER.items():
            state[f"layers.{layer}.{name}.weight"] = 1.5 * torch.randn(shape) / shape[1] ** 0.5
        for name in ("attention_norm", "ffn_norm"):
            state[f"layers.{layer}.{name}.weight"] = torch.ones(DIM)
    # ExecuTorch's binding cannot pass half a character to Python, so only ASCII may win.
    texts = [tokenizer.decode([token], skip_special_tokens=True) for token in range(VOCAB_SIZE)]
    plain = torch.tensor([bool(text) and text.isascii() and text.isprintable() for text in texts])
    return state | {"output.weight": 0.3 * torch.randn(VOCAB_SIZE, DIM) * plain[:, None]}


def main(folder):
    os.chdir(folder)
    tokenizer = smol_tokenizer(vision=False)
    tokenizer.save_pretrained(".")
    torch.save(weights(tokenizer), "consolidated.pth")
    Path("params.json").write_text(json.dumps(PARAMS))
    metadata = {"get_bos_id": tokenizer.bos_token_id, "get_eos_ids": [tokenizer.eos_token_id]}
    common = ["-c", "consolidated.pth", "-p", "params.json", "--metadata", json.dumps(metadata)]
    for name, flags in VARIANTS.items():
        before = set(Path().iterdir())
        with contextlib.suppress(SystemExit):
            export_llama(build_args_parser().parse_args([*common, *flags.split()]))
        (written,) = set(Path().iterdir()) - before
        written.rename(name)


if __name__ == "__main__":
    main(sys.argv[1])
