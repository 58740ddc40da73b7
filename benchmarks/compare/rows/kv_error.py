"""The mean KL that 8-bit attention adds, on three models, by `benchmarks.attention_error`.

A model is measured at 1,000 tokens and at 16,000, or at 8,000 if its context is shorter than that.
It does not vary from run to run, so each figure is computed once.
"""

import asyncio

from benchmarks.compare import bundles
from benchmarks.compare.arena import Arena
from benchmarks.compare.results import Goal, Line, Side
from benchmarks.compare.setup import progress

_ALLOWED_NATS = 0.001


async def added_kl(arena: Arena) -> list[Line]:
    # It loads the engine into this process, which the other rows keep for sending requests.
    from benchmarks.attention_error import mean_kl

    await arena.close()
    lines = []
    for model in arena.setup.quality, arena.setup.text, arena.setup.vision:
        context = (await bundles.bundle_of(arena.setup, model)).config.text.context
        for tokens in 1000, 16_000 if context > 16_000 else 8000:
            kl = await asyncio.to_thread(mean_kl, model.name, tokens)
            title = f"{model.title}: KL added by 8-bit attention at {tokens:,} tokens"
            progress(f"  {title}: {kl:.3g} nats")
            sides = Side("measured", [kl]), Side("allowed", [_ALLOWED_NATS])
            lines.append(Line(title, "nats", *sides, Goal(at_most=1.0)))
    return lines
