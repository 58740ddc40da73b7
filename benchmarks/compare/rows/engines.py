"""Colocated kvrelay, through its servers, against the bare engines of three peers, on two threads.

- Prefill is the prompt's tokens over the time to the first token. One stream is the next 24 tokens
  over their time, or the next 64 after the small model's long prompt.
- Eight streams have a prompt of 32 tokens each. Their 16 steps are timed from when the last has its
  first token, so no prompt is being computed.
- kvrelay's times are its HTTP client's. A peer's are those of its forward passes alone.
- Each of a peer's measures is run at the setting that won that measure in its trial.
- A measure's ratio is to the peer with the highest median, taken round by round. With
  --drop-below, a peer that is far behind on a measure in the first round is spared the others. One
  that is hopelessly behind in its trial has that figure in place of its first round.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Literal

from benchmarks.compare import loads
from benchmarks.compare.arena import Arena, Figures, Turn
from benchmarks.compare.peers import batched_bench, openvino, trials
from benchmarks.compare.peers.peer import Peer, Shape, measures
from benchmarks.compare.results import Goal, Line, Side
from benchmarks.compare.servers import KvrelayConfig, Server
from benchmarks.compare.setup import Bits, Model
from kvrelay.bench.workloads import Query

ONE = Shape(streams=1, prompt=512, steps=24)
EIGHT = Shape(streams=8, prompt=32, steps=16)
SHORT_PROMPTS = (ONE, EIGHT)

# The least ratio, by measure.
Targets = Mapping[str, float]
# kvrelay's request for each stream of a shape, given the tokens to write and the round's content.
Queries = Callable[[Shape, int, str], Sequence[Query]]


async def against_peers(
    arena: Arena,
    size: Literal["large", "small"],
    bits: Bits,
    shapes: Sequence[Shape],
    targets: Targets,
) -> list[Line]:
    setup = arena.setup
    model = setup.large if size == "large" else setup.text
    peers = [
        *await batched_bench.peers(setup, model, bits),
        await openvino.peer(setup, model, bits),
    ]
    config = KvrelayConfig(model, threads=2, cores=2, bits=bits)
    return await against(arena, config, peers, shapes, targets)


def _made_up(shape: Shape, max_tokens: int, content: str) -> list[Query]:
    return loads.texts(shape.streams, shape.prompt, max_tokens, content)


async def against(
    arena: Arena,
    config: KvrelayConfig,
    peers: Sequence[Peer],
    shapes: Sequence[Shape],
    targets: Targets,
    queries: Queries = _made_up,
) -> list[Line]:
    model, bits = config.model, config.bits
    (server,) = await arena.kvrelays(config)
    turns = await at_their_best(arena, peers, model, bits, shapes)
    rounds = await arena.in_turn({"kvrelay": partial(our_turn, server, shapes, queries), **turns})
    return [
        against_fastest(f"{model.title}, int{bits}: {title}", rounds, measure, targets.get(measure))
        for shape in shapes
        for measure, title in shape.titles.items()
    ]


def against_fastest(
    title: str, rounds: dict[str, list[Figures]], measure: str, target: float | None
) -> Line:
    """kvrelay is the first of `rounds`."""
    ours, *peers = (
        Side(name, [figures[measure] for figures in runs if measure in figures])
        for name, runs in rounds.items()
    )
    fastest = max(peers, key=lambda peer: (len(peer.values), peer.median))
    return Line(title, "tokens/s", ours, fastest, Goal(at_least=target), tuple(peers))


async def our_turn(
    server: Server, shapes: Sequence[Shape], queries: Queries, content: str, run: int
) -> Figures:
    figures: Figures = {}
    for shape in shapes:
        if shape.streams == 1:
            timing = await server.ask(queries(shape, shape.steps + 1, content)[0])
            figures |= shape.rates(timing.first_token, sum(timing.gaps))
        else:
            # The first streams write a few tokens while the others' prompts are computed.
            streams = queries(shape, 8 * shape.steps, content)
            (measure,) = shape.titles
            figures[measure] = await loads.decode_rate(server, streams, shape.steps)
    return figures


async def at_their_best(
    arena: Arena, peers: Sequence[Peer], model: Model, bits: Bits, shapes: Sequence[Shape]
) -> dict[str, Turn]:
    tried = {}
    if arena.setup.tune:
        await arena.settle()
        tried = await trials.hold(arena.setup, peers, model, bits, shapes)
    first_round: dict[str, Figures] = {}
    return {
        peer.name: await _at_its_best(arena, peer, shapes, tried.get(peer.name), first_round)
        for peer in peers
    }


async def _at_its_best(
    arena: Arena,
    peer: Peer,
    shapes: Sequence[Shape],
    trial: trials.Trial | None,
    first_round: dict[str, Figures],
) -> Turn:
    """`first_round` is shared by all the peers, and each puts its own figures there."""
    shape_of = measures(shapes)
    best = dict.fromkeys(shape_of, next(iter(peer.settings)))
    spared: Figures = {}
    if trial:
        arena.notes[f"{peer.name} trials"] = trial.rates
        best = {each: trial.best(each)[1] for each in shape_of}
        spared = {each: trial.best(each)[0] for each in measures(trial.hopeless)}
    arena.notes[peer.name] = best
    if spared:
        arena.notes[f"{peer.name}, only in its trial"] = list(spared)
    sources = {each: (best[each], shape) for each, shape in shape_of.items() if each not in spared}
    settings = {setting for setting, _ in sources.values()}
    runs = {each: await arena.for_this_row(peer.open(each)) for each in settings}

    def contends(measure: str) -> bool:
        fastest = max(figures[measure] for figures in first_round.values())
        return first_round[peer.name][measure] >= arena.setup.drop_below * fastest

    async def turn(content: str, run: int) -> Figures:
        # Two measures that share a setting and a shape come from one run.
        needed = dict.fromkeys(sources[each] for each in sources if not run or contends(each))
        done = {(setting, shape): await runs[setting](shape) for setting, shape in needed}
        figures = {each: done[source][each] for each, source in sources.items() if source in done}
        return figures if run else first_round.setdefault(peer.name, figures | spared)

    return turn
