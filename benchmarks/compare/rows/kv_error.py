"""The mean KL that 8-bit attention adds, on three models, by `benchmarks.attention_error`.

It does not vary from run to run, so each figure is computed once.
"""

import asyncio

from benchmarks.compare.arena import Arena
from benchmarks.compare.results import Goal, Line, Side
from benchmarks.compare.setup import progress

_LENGTHS = (1000, 16_000)
_ALLOWED_NATS = 0.001


async def added_kl(arena: Arena) -> list[Line]:
    # It loads the engine into this process, which the other rows keep for sending requests.
    from benchmarks.attention_error import mean_kl

    await arena.close()
    lines = []
    for model in arena.setup.quality, arena.setup.text, arena.setup.vision:
        for tokens in _LENGTHS:
            kl = await asyncio.to_thread(mean_kl, model.name, tokens)
            title = f"{model.title}: KL added by 8-bit attention at {tokens:,} tokens"
            progress(f"  {title}: {kl:.3g} nats")
            sides = Side("measured", [kl]), Side("allowed", [_ALLOWED_NATS])
            lines.append(Line(title, "nats", *sides, Goal(at_most=1.0)))
    return lines
