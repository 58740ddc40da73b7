"""A model with recurrent layers: random weights in the shape of Qwen3.5-0.8B, in int8.

- Against llama.cpp's Q8_0, the measures and their methods are those of `engines`.
- From 500 to 5,000 tokens, the prompt is timed as in `scaling`. A token's time is the mean of the
  48 after the first, and its arithmetic is the bytes that it must read.
"""

import secrets

from benchmarks.compare import arithmetic, bundles, loads
from benchmarks.compare.arena import Arena
from benchmarks.compare.peers import batched_bench
from benchmarks.compare.random_model import recurrent_model
from benchmarks.compare.results import Goal, Line, Side
from benchmarks.compare.rows import engines, scaling
from benchmarks.compare.servers import Kvrelay, KvrelayConfig

_TARGETS = {"prefill": 2.0, "one stream": 1.2}
_SHORT, _LONG = 500, 5000
_STEPS = 48


async def against_llama_cpp(arena: Arena) -> list[Line]:
    model = await recurrent_model(arena.setup)
    llama_cpp, _ = await batched_bench.peers(arena.setup, model, 8)
    config = KvrelayConfig(model, threads=2, cores=2)
    return await engines.against(arena, config, [llama_cpp], engines.SHORT_PROMPTS, _TARGETS)


async def depth(arena: Arena) -> list[Line]:
    model, steps = await recurrent_model(arena.setup), []

    async def answer(server: Kvrelay, length: int) -> float:
        timing = await server.ask(loads.text(length, _STEPS + 1, secrets.token_hex()))
        steps.append(sum(timing.gaps))
        return timing.first_token

    title = f"{_SHORT} to {_LONG:,} tokens of {model.title}"
    lines = await scaling.prompts(arena, model, title, answer, _SHORT)
    text = (await bundles.bundle_of(arena.setup, model)).config.text
    read = arithmetic.bytes_per_token(text, _LONG) / arithmetic.bytes_per_token(text, _SHORT)
    growth = [long / short for short, long in zip(steps[::2], steps[1::2], strict=True)]
    sides = Side("measured", growth), Side("arithmetic", [read] * len(growth))
    return [*lines, Line(f"A token's time from {title}", "times", *sides, Goal(at_most=1.0))]
