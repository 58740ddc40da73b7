"""From launching `kvrelay serve` to its first answer, with the large model's int8 bundle cached.

There is one prefill and one decode worker, with a thread each, and speculation is on as by default.
The model is given by its name. The answer is one token after a prompt of 32. A first start, which
is noted and not counted, compiles any kernels and brings the bundle into the page cache.
"""

import secrets

from benchmarks.compare import loads
from benchmarks.compare.arena import Arena, Figures
from benchmarks.compare.results import Goal, Line, Side
from benchmarks.compare.servers import KvrelayConfig, start_kvrelay

_ALLOWED_SECONDS = 6.0


async def first_answer(arena: Arena) -> list[Line]:
    config = KvrelayConfig(arena.setup.large, threads=1, cores=2, split=True, speculate=True)

    async def start(content: str, run: int = 0) -> Figures:
        query = loads.text(32, 1, content)
        async with start_kvrelay(config, arena.setup) as server:
            arena.notes["kvrelay"] = " ".join([config.model.name, *server.flags])
            return {"s": (await server.ask(query)).ended - server.launched}

    await arena.close()
    arena.notes["first start, in seconds"] = round((await start(secrets.token_hex()))["s"], 1)
    seconds = [run["s"] for run in (await arena.in_turn({"kvrelay": start}))["kvrelay"]]
    sides = Side("measured", seconds), Side("allowed", [_ALLOWED_SECONDS] * len(seconds))
    title = f"{config.model.title}: from serve to the first answer, two workers"
    return [Line(title, "s", *sides, Goal(at_most=1.0))]
