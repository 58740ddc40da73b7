"""Random weights in the shape of Qwen3.5-0.8B's decoder. A model's speed does not depend on them.

python -m benchmarks.compare.random_model TOKENIZER FOLDER
"""

import sys
from pathlib import Path

from benchmarks.compare import work
from benchmarks.compare.processes import output_of
from benchmarks.compare.setup import Model, Setup

_NAME = "Qwen3.5-0.8B-shape"
_SHAPE = {
    "vocab_size": 248_320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "max_position_embeddings": 262_144,
    "tie_word_embeddings": True,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "mrope_section": [11, 11, 10]},
}


async def recurrent_model(setup: Setup) -> Model:
    """It has --model's tokenizer, whose words the loads are made of."""

    async def make(out: Path) -> None:
        await output_of([sys.executable, "-m", __name__, setup.text.name, out], setup, "random")

    folder = await work.made(setup.work.resolve() / _NAME, make)
    return Model(str(folder), converter_flags=("--no-mtp",))  # it has no head for drafting


def _write(tokenizer_of: str, folder: str) -> None:
    import torch
    import transformers

    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_of)
    shape = _SHAPE | {"eos_token_id": tokenizer.eos_token_id}
    config = transformers.AutoConfig.for_model("qwen3_5_text", **shape)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


if __name__ == "__main__":
    _write(*sys.argv[1:])
