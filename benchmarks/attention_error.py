"""The KL divergence that int8 attention adds, deep in a text.

Both sides run on the `eager` backend with float32 weights, so attention is all that differs. One
keeps its KV in float16, and the other in int8. They read Python's manual, and the last 500
positions are scored.
"""

import argparse
from dataclasses import replace
from pydoc_data.topics import topics

import torch

from benchmarks.logits import prompt_logits
from benchmarks.quality import kl_rows
from kvrelay.core.bundle import BackendName
from kvrelay.core.cache_layout import KVDType
from kvrelay.core.errors import ModelError
from kvrelay.core.job import Prompt
from kvrelay.engine.engine import Engine
from kvrelay.engine.settings import EngineSettings
from kvrelay.hub.bundle_cache import resolve_bundle
from kvrelay.tokenizer.tokenizer import Tokenizer

SCORED = 500
_CHUNK = 512


def mean_kl(model: str, tokens: int) -> float:
    bundle = resolve_bundle(model, BackendName.EAGER)
    if tokens >= (context := bundle.config.text.context):
        raise ModelError(f"{model} has a context of only {context:,} tokens")
    manual = "\n".join(dict.fromkeys(topics.values()))
    prompt = Prompt(tuple(Tokenizer.load(bundle.prompt_folder).encode(manual))[:tokens])
    settings = EngineSettings(chunk_size=_CHUNK, prefix_cache=False)

    def logits(dtype: KVDType) -> torch.Tensor:
        engine = Engine.load(bundle, replace(settings, kv_dtype=dtype))
        return prompt_logits(engine, prompt, _CHUNK, last=SCORED)

    return kl_rows(logits(KVDType.FLOAT16), logits(KVDType.INT8)).mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("tokens", type=int, nargs="+")
    arguments = parser.parse_args()
    for tokens in arguments.tokens:
        print(f"{tokens:,} tokens: {mean_kl(arguments.model, tokens):.5f}", flush=True)


if __name__ == "__main__":
    main()
