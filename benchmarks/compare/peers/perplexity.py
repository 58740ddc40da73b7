"""An unquantized model's log probabilities, and a GGUF's KL from them, by llama-perplexity."""

import re
import sys
from pathlib import Path
from pydoc_data.topics import topics

from benchmarks.compare import work
from benchmarks.compare.peers import gguf
from benchmarks.compare.processes import Command, output_of
from benchmarks.compare.setup import BenchmarkError, Model, Setup

# A model wrote the first, so none has memorised it. People wrote the second, Python's manual.
TEXTS = {
    "prose": (Path(__file__).parents[2] / "prose.txt").read_text(encoding="utf-8"),
    "manual": topics["execmodel"] + topics["assignment"],
}
_WINDOWS = ("-c", 512, "-b", 512, "--chunks", 4)


async def reference(setup: Setup, model: Model, text: str, *, float32: bool = False) -> Path:
    """From llama.cpp in bfloat16, or from transformers in `float32`."""

    async def make(out: Path) -> None:
        (file := out.with_name("text.txt")).write_text(TEXTS[text], encoding="utf-8")
        if float32:
            script = [sys.executable, "-m", "benchmarks.float32_reference", model.name]
            await output_of([*script, file, out], setup, "float32-reference")
        else:
            await _run(setup, await gguf.unquantized(setup, model), out, ["-f", file])

    name = f"{text}{'-float32' if float32 else ''}.logits"
    return await work.made(work.place(setup, model, name), make)


async def mean_kl(setup: Setup, file: Path, stored: Path) -> float:
    async def compute() -> float:
        return parse_kl(await _run(setup, file, stored, ["--kl-divergence"]))

    return await work.remembered(file.with_suffix(f".{stored.stem}-kl.json"), compute)


def parse_kl(output: str) -> float:
    if not (found := re.search(r"Mean\s+KLD:\s+([\d.]+)", output)):
        raise BenchmarkError("llama-perplexity printed no mean KL divergence")
    return float(found[1])


async def _run(setup: Setup, file: Path, stored: Path, flags: Command) -> str:
    flags = ["-m", file, "-t", len(setup.cores), *_WINDOWS, "--kl-divergence-base", stored, *flags]
    return await gguf.run(setup, "llama-perplexity", flags)
