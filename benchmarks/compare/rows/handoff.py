"""What relaying KV adds to the first token of a 512-token prompt, in two ways.

The share is the gateway's own figure: the time after the prefill worker computed the last
position, over the time to first token. The other line is end to end, and so also counts the
sending that overlaps the prefill: split against colocated, one thread each, on the same two cores.
"""

import secrets

from benchmarks.compare import loads
from benchmarks.compare.arena import Arena, Figures
from benchmarks.compare.results import Goal, Line, Side
from benchmarks.compare.servers import KvrelayConfig, Server
from benchmarks.compare.setup import BenchmarkError

_TOKENS = 512
_MORE_RUNS = 8  # one prompt's time varies by far more than the target allows


async def handoff(arena: Arena) -> list[Line]:
    async def probe(server: Server, content: str, run: int) -> Figures:
        timing = await server.ask(loads.text(_TOKENS, 1, content))
        return {"ms": timing.first_token * 1000}

    model = arena.setup.text
    split, colocated = await arena.kvrelays(
        KvrelayConfig(model, threads=1, cores=2, split=True),
        KvrelayConfig(model, threads=1, cores=2),
    )
    pairs = await arena.paired(split, colocated, probe, _MORE_RUNS * arena.setup.runs)
    queries = loads.texts(arena.setup.runs, _TOKENS, 1, secrets.token_hex())
    stats = [(await split.client.generate(q.prompt, raw=True, max_tokens=1)).stats for q in queries]
    if any(each.cached_tokens or not each.kv_bytes for each in stats):
        raise BenchmarkError("a prompt was not relayed whole from the prefill worker")
    part = Side("handoff", [each.handoff_ms for each in stats])
    whole = Side("first token", [each.first_token_ms for each in stats])
    return [
        Line("The handoff's share of the first token", "ms", part, whole, Goal(at_most=0.03)),
        pairs.line("ms", f"First token of {_TOKENS} with a handoff", "ms", Goal(at_most=1.03)),
    ]
