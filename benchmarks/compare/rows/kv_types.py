"""8-bit KV against float16 KV, on colocated kvrelay with two threads and int8 weights.

The prompt has 32,000 tokens, and one stream is the 48 tokens after the first. A round takes
minutes, so there are --long-runs of them.
"""

from functools import partial

from benchmarks.compare import loads
from benchmarks.compare.arena import Arena, Figures
from benchmarks.compare.results import Goal, Line, Side
from benchmarks.compare.servers import KvrelayConfig, Server

_PROMPT, _STEPS = 32_000, 48
_TYPES = ("int8", "float16")
_PATIENCE = 3600.0  # seconds; float16 takes a quarter of an hour on a CPU without AVX-512


async def speed(arena: Arena) -> list[Line]:
    model = arena.setup.quality
    configs = [KvrelayConfig(model, 2, 2, flags=(f"--kv-dtype={each}",)) for each in _TYPES]
    servers = dict(
        zip((f"{each} KV" for each in _TYPES), await arena.kvrelays(*configs), strict=True)
    )
    # The two clusters have one name, under which only the last would be noted.
    arena.notes = {name: " ".join([model.name, *each.flags]) for name, each in servers.items()}
    turns = {name: partial(_turn, server) for name, server in servers.items()}
    rounds = await arena.in_turn(turns, arena.setup.long_runs)

    def line(measure: str, unit: str, goal: Goal) -> Line:
        ours, theirs = (Side(name, [run[measure] for run in runs]) for name, runs in rounds.items())
        return Line(f"{model.title} at {_PROMPT:,} tokens: {measure}", unit, ours, theirs, goal)

    return [
        line("first token", "s", Goal(at_least=2.0, sooner=True)),
        line("one stream", "tokens/s", Goal(at_least=1.8)),
    ]


async def _turn(server: Server, content: str, run: int) -> Figures:
    timing = await server.ask(loads.text(_PROMPT, _STEPS + 1, content), patience=_PATIENCE)
    return {"first token": timing.first_token, "one stream": _STEPS / sum(timing.gaps)}
