"""Whether ten times the load costs more than its arithmetic, on one worker with two threads.

- From 400 to 4,000 tokens, the time to first token may grow as the multiplications do.
- From 4 to 40 streams after 64-token prompts, the time of a decode step may grow ten times.
- Memory is how much further the worker's peak rises above its idle size under the larger load,
  beside the KV of the added positions. Each is measured once, on a new worker, since pool pages
  stay resident. The prefix cache is off, so that it holds no blocks.
"""

import secrets
from collections.abc import Awaitable, Callable

from benchmarks.compare import arithmetic, bundles, loads, machine
from benchmarks.compare.arena import Arena
from benchmarks.compare.results import Goal, Line, Side
from benchmarks.compare.servers import Kvrelay, KvrelayConfig
from benchmarks.compare.setup import Model
from kvrelay.core.cache_layout import BLOCK_SIZE
from kvrelay.engine.capacity import whole_layout

_STREAM_PROMPT = 64
_STEPS = 16

# Seconds under a load of the given size.
_Load = Callable[[Kvrelay, int], Awaitable[float]]


async def tokens(arena: Arena) -> list[Line]:
    async def first_token(server: Kvrelay, length: int) -> float:
        return (await server.ask(loads.text(length, 1, secrets.token_hex()))).first_token

    return await prompts(arena, arena.setup.text, "400 to 4,000 tokens", first_token, 400)


async def prompts(arena: Arena, model: Model, title: str, load: _Load, short: int) -> list[Line]:
    """`load` gives the time to the first token after a prompt of that length."""
    text, long = (await bundles.bundle_of(arena.setup, model)).config.text, 10 * short
    work = arithmetic.prefill_operations(text, long) / arithmetic.prefill_operations(text, short)
    added = _whole_blocks(long) - _whole_blocks(short)
    return await _scale(arena, model, title, load, short, work, added, running=64)


async def streams(arena: Arena) -> list[Line]:
    async def step(server: Kvrelay, count: int) -> float:
        queries = loads.texts(count, _STREAM_PROMPT, 500, secrets.token_hex())
        return count / await loads.decode_rate(server, queries, _STEPS)

    added = 36 * _whole_blocks(_STREAM_PROMPT + _STEPS)
    return await _scale(
        arena, arena.setup.text, "4 to 40 streams", step, 4, 10.0, added, running=40
    )


async def _scale(
    arena: Arena,
    model: Model,
    title: str,
    load: _Load,
    small: int,
    work: float,
    added: int,
    *,
    running: int,
) -> list[Line]:
    flags = ("--no-prefix-cache", f"--max-running={running}")
    server = await arena.kvrelay(KvrelayConfig(model, threads=2, cores=2, flags=flags))
    (worker,) = await server.client.status()
    machine.reset_peak(worker.pid)
    growth, peaks = [], []
    for _ in range(arena.setup.runs):
        seconds = []
        for size in small, 10 * small:
            await arena.settle()
            seconds.append(await load(server, size))
            peaks.append(machine.peak_resident_bytes(worker.pid))
        growth.append(seconds[1] / seconds[0])
    kv = added * whole_layout(await bundles.bundle_of(arena.setup, model)).position_bytes
    times = Side("measured", growth), Side("arithmetic", [work] * len(growth))
    memory = Side("added", [(peaks[1] - peaks[0]) / 1e6]), Side("their KV", [kv / 1e6])
    return [
        Line(f"Time from {title}", "times", *times, Goal(at_most=1.0)),
        Line(f"Memory from {title}", "MB", *memory, Goal()),
    ]


def _whole_blocks(positions: int) -> int:
    return -(-positions // BLOCK_SIZE) * BLOCK_SIZE
