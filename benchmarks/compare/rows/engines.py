"""Colocated kvrelay, through its servers, against the bare engines of three peers, on two threads.

- Prefill is 512 tokens over the time to the first token. One stream is the next 24 tokens over
  their time.
- Eight streams have a prompt of 32 tokens each. Their 16 steps are timed from when the last has its
  first token, so no prompt is being computed.
- kvrelay's times are its HTTP client's. A peer's are those of its forward passes alone.
- Each of a peer's measures is run at the setting that won that measure in its trial.
- A measure's ratio is to the peer with the highest median, taken round by round. With
  --drop-below, a peer that is far behind on a measure in the first round is spared the others.
"""

from functools import partial
from typing import Literal

from benchmarks.compare import loads
from benchmarks.compare.arena import Arena, Figures, Turn
from benchmarks.compare.peers import batched_bench, openvino
from benchmarks.compare.peers.peer import EIGHT, MEASURES, ONE, Peer, best_settings, rates, trial
from benchmarks.compare.results import Goal, Line, Side
from benchmarks.compare.servers import KvrelayConfig, Server
from benchmarks.compare.setup import Bits, Model

_TITLES = {
    "prefill": f"prefill of {ONE.prompt} tokens",
    "one stream": f"one stream at {ONE.prompt} context",
    "eight streams": "eight streams in total",
}
# For the large model.
_TARGETS = {
    8: {"prefill": 1.1, "one stream": 1.3, "eight streams": 1.5},
    4: {"prefill": 1.2, "one stream": 1.3, "eight streams": 1.6},
}


async def against_peers(arena: Arena, size: Literal["large", "small"], bits: Bits) -> list[Line]:
    setup = arena.setup
    model = setup.large if size == "large" else setup.text
    peers = [
        *await batched_bench.peers(setup, model, bits),
        await openvino.peer(setup, model, bits),
    ]
    return await against(arena, model, bits, peers, _TARGETS[bits] if size == "large" else {})


async def against(
    arena: Arena, model: Model, bits: Bits, peers: list[Peer], targets: dict[str, float]
) -> list[Line]:
    (server,) = await arena.kvrelays(KvrelayConfig(model, threads=2, cores=2, bits=bits))
    turns: dict[str, Turn] = {"kvrelay": partial(_our_turn, server)}
    first_round: dict[str, Figures] = {}
    for peer in peers:
        turns[peer.name] = await at_its_best(arena, peer, model, bits, first_round)
    rounds = await arena.in_turn(turns)
    return [
        against_fastest(f"{model.title}, int{bits}: {title}", rounds, measure, targets.get(measure))
        for measure, title in _TITLES.items()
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


async def _our_turn(server: Server, content: str, run: int) -> Figures:
    one = await server.ask(loads.text(ONE.prompt, ONE.steps + 1, content))
    # The first streams write a few tokens while the others' prompts are computed.
    queries = loads.texts(EIGHT.streams, EIGHT.prompt, 8 * EIGHT.steps, content)
    eight = await loads.decode_rate(server, queries, EIGHT.steps)
    return rates(ONE, one.first_token, sum(one.gaps)) | {"eight streams": eight}


async def at_its_best(
    arena: Arena, peer: Peer, model: Model, bits: Bits, first_round: dict[str, Figures]
) -> Turn:
    """`first_round` is shared by all the peers, and each puts its own figures there."""
    best = dict.fromkeys(MEASURES, next(iter(peer.settings)))
    if arena.setup.tune:
        tried = arena.notes[f"{peer.name} trials"] = await trial(arena.setup, peer, model, bits)
        best = best_settings(tried)
    arena.notes[peer.name] = best
    runs = {each: await arena.for_this_row(peer.open(each)) for each in set(best.values())}
    sources = {measure: (best[measure], shape) for measure, shape in MEASURES.items()}

    def contends(measure: str) -> bool:
        fastest = max(figures[measure] for figures in first_round.values())
        return first_round[peer.name][measure] >= arena.setup.drop_below * fastest

    async def turn(content: str, run: int) -> Figures:
        # Two measures that share a setting and a shape come from one run.
        needed = dict.fromkeys(sources[each] for each in MEASURES if not run or contends(each))
        done = {(setting, shape): await runs[setting](shape) for setting, shape in needed}
        figures = {each: done[source][each] for each, source in sources.items() if source in done}
        first_round.setdefault(peer.name, figures)
        return figures

    return turn
