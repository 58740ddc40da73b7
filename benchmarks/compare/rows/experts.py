"""Mixtures of experts, against llama.cpp and ik_llama.cpp.

The measures are those of `engines`. Which experts a step reads depends on its tokens, so here
every engine gets the same passages of real text, a different one for each stream, and continues
them greedily. Every round has the same passages, and kvrelay's prefix cache is off.

Accuracy is measured as in `four_bits`, but against transformers in float32.
"""

from functools import partial
from pathlib import Path

from benchmarks.compare import bundles
from benchmarks.compare.arena import Arena
from benchmarks.compare.peers import gguf, llama_streams, perplexity
from benchmarks.compare.peers.peer import Shape
from benchmarks.compare.results import Line
from benchmarks.compare.rows import engines, four_bits
from benchmarks.compare.servers import KvrelayConfig
from benchmarks.compare.setup import BenchmarkError, Bits
from kvrelay.bench.workloads import Query
from kvrelay.core.bundle import Bundle
from kvrelay.prompt.prompter import Prompter

NO_CACHE = ("--no-prefix-cache",)
_TARGETS: dict[Bits, engines.Targets] = {
    8: {"prefill": 2.0, "one stream": 1.5, "eight streams": 1.05},
    4: {"prefill": 2.0, "one stream": 1.5, "eight streams": 1.3},
}


async def against_peers(arena: Arena, bits: Bits) -> list[Line]:
    model = arena.setup.experts
    config = KvrelayConfig(model, threads=2, cores=2, flags=NO_CACHE, bits=bits)
    file = await gguf.quantized(arena.setup, model, bits)
    return await on_real_text(arena, config, file, _TARGETS[bits])


async def quality(arena: Arena, bits: Bits) -> list[Line]:
    return await four_bits.against_gguf(arena.setup, arena.setup.experts, bits, float32=True)


async def on_real_text(
    arena: Arena, config: KvrelayConfig, file: Path, targets: engines.Targets
) -> list[Line]:
    """`file` is the peers' GGUF."""
    prompts = prompts_for(await bundles.bundle_of(arena.setup, config.model, config.bits))
    peers = await llama_streams.peers(arena.setup, file, prompts)
    ours = partial(queries, prompts)
    return await engines.against(arena, config, peers, engines.SHORT_PROMPTS, targets, ours)


def prompts_for(bundle: Bundle) -> llama_streams.Prompts:
    """Passages of prose, and then of Python's manual."""
    text = "\n\n".join(perplexity.TEXTS.values())
    return partial(passages, Prompter.from_bundle(bundle).prompt(text).token_ids)


def passages(tokens: tuple[int, ...], shape: Shape) -> list[tuple[int, ...]]:
    """One for each stream, evenly spaced, and with no position in two of them."""
    spacing = len(tokens) // shape.streams
    if spacing < shape.prompt:
        raise BenchmarkError(f"a text of {len(tokens)} tokens is too short for {shape}")
    return [tokens[stream * spacing :][: shape.prompt] for stream in range(shape.streams)]


def queries(
    prompts: llama_streams.Prompts, shape: Shape, max_tokens: int, content: str
) -> list[Query]:
    return [Query(tuple(prompt), max_tokens) for prompt in prompts(shape)]
