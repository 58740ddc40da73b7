"""Prefill, decode and an image's first token, on colocated kvrelay and the peer.

- Prefill is 512 tokens over the time from sending the request to its first token.
- Decode starts after prompts of 512 tokens. It is timed from when the last stream has its first
  token, so all of them are decoding and no prompt is being computed.
- The image is 1024x512, which both servers cut into two tiles and an overview. llama-server
  never uses fewer than two tiles, and kvrelay never exactly two.
- The bandwidth bound is the measured read bandwidth over the bytes that one token must read.

The peer's trial covers flash attention, a smaller batch for prefill, and unified KV for streams.
"""

from benchmarks.compare import arithmetic, bundles, loads, machine
from benchmarks.compare.arena import Arena, Figures
from benchmarks.compare.results import Goal, Line, Side
from benchmarks.compare.servers import KvrelayConfig, PeerConfig, Server
from benchmarks.compare.setup import Model

CONTEXT = 512
_STEPS = 48
# Room for what the first stream writes while the others' prompts are computed.
_MAX_TOKENS = 500


async def prefill(arena: Arena, threads: int) -> list[Line]:
    title = f"Prefill of {CONTEXT} tokens, {_threads(threads)}"
    return [await _prefill(arena, arena.setup.text, threads, title, Goal(at_least=1.5))]


async def one_stream(arena: Arena, threads: int) -> list[Line]:
    model, title = arena.setup.text, f"One stream at {CONTEXT} context, {_threads(threads)}"
    line = await _decode(arena, model, threads, 1, title, Goal(at_least=1.0))
    bandwidth = machine.read_bandwidth(threads)
    text = (await bundles.bundle_of(arena.setup, model)).config.text
    needed = arithmetic.bytes_per_token(text, CONTEXT)
    arena.notes["bound"] = f"{bandwidth / 1e9:.1f} GB/s over {needed / 1e6:.0f} MB a token"
    bound = Side("bound", [bandwidth / needed] * len(line.ours.values))
    title = f"One stream as a share of the memory-bandwidth bound, {_threads(threads)}"
    return [line, Line(title, line.unit, line.ours, bound, Goal())]


async def eight_streams(arena: Arena, threads: int) -> list[Line]:
    title = f"Eight streams at {CONTEXT} context, {_threads(threads)}"
    return [await _decode(arena, arena.setup.text, threads, 8, title, Goal(at_least=2.0))]


async def large_model(arena: Arena) -> list[Line]:
    model = arena.setup.large
    name = model.title
    first = await _prefill(arena, model, 2, f"{name}: prefill, 2 threads", Goal())
    arena.notes["llama-server for prefill"] = arena.notes["llama-server"]
    return [first, await _decode(arena, model, 2, 1, f"{name}: one stream, 2 threads", Goal())]


async def image(arena: Arena) -> list[Line]:
    async def probe(server: Server, content: str, run: int = 0) -> Figures:
        return {"ms": (await server.ask(loads.image(1, content))).first_token * 1000}

    async def cost(server: Server, content: str) -> float:
        return (await probe(server, content))["ms"]

    model = arena.setup.vision
    ours = await arena.kvrelay(KvrelayConfig(model, threads=2, cores=2))
    peer = await arena.best_peer(PeerConfig(model, 2, 1, 1024), {"flash_attention": [False]}, cost)
    pairs = await arena.paired(ours, peer, probe)
    title = "First token for an image of 3 tiles, 2 threads"
    return [pairs.line("ms", title, "ms", Goal(at_least=2.0, sooner=True))]


async def _prefill(arena: Arena, model: Model, threads: int, title: str, goal: Goal) -> Line:
    async def probe(server: Server, content: str, run: int = 0) -> Figures:
        timing = await server.ask(loads.text(CONTEXT, 1, content))
        return {"tokens/s": CONTEXT / timing.first_token}

    async def cost(server: Server, content: str) -> float:
        return 1000 / (await probe(server, content))["tokens/s"]

    ours = await arena.kvrelay(KvrelayConfig(model, threads, cores=threads))
    choices: dict[str, list[object]] = {"flash_attention": [False], "batch": [128]}
    peer = await arena.best_peer(PeerConfig(model, threads, 1, 1024), choices, cost)
    return (await arena.paired(ours, peer, probe)).line("tokens/s", title, "tokens/s", goal)


async def _decode(
    arena: Arena, model: Model, threads: int, streams: int, title: str, goal: Goal
) -> Line:
    async def probe(server: Server, content: str, run: int = 0) -> Figures:
        queries = loads.texts(streams, CONTEXT, _MAX_TOKENS, content)
        steps = _STEPS if streams == 1 else _STEPS // 2
        return {"tokens/s": await loads.decode_rate(server, queries, steps)}

    async def cost(server: Server, content: str) -> float:
        return 1000 / (await probe(server, content))["tokens/s"]

    ours = await arena.kvrelay(KvrelayConfig(model, threads, cores=threads))
    choices = {"flash_attention": [False], "unified_kv": [True] if streams > 1 else []}
    peer = await arena.best_peer(PeerConfig(model, threads, streams, 1024), choices, cost)
    return (await arena.paired(ours, peer, probe)).line("tokens/s", title, "tokens/s", goal)


def _threads(count: int) -> str:
    return "1 thread" if count == 1 else f"{count} threads"
