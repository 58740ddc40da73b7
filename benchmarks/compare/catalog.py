"""Every row, with the targets first, in an order that seldom restarts a cluster."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

from benchmarks.compare.arena import Arena
from benchmarks.compare.peers.peer import Shape, measures
from benchmarks.compare.results import Line
from benchmarks.compare.rows import (
    caches,
    embedding_load,
    embeddings,
    engines,
    experts,
    four_bits,
    gaps,
    goodput,
    gpt_oss,
    handoff,
    health,
    kv_error,
    kv_types,
    memory,
    photo,
    recurrent,
    scaling,
    speculation,
    speed,
    startup,
)
from benchmarks.compare.setup import BenchmarkError, Bits, Folder, Setup
from kvrelay.core.errors import shorten

Group = Literal["peers", "targets", "embeddings", "gptoss", "server", "extra", "long"]
# Each group's table.
HEADINGS: dict[Group, str] = {
    "peers": "Against the fastest peer",
    "targets": "The other targets",
    "embeddings": "Embeddings",
    "gptoss": "Random weights in the shape of gpt-oss-20b",
    "server": "Against llama-server",
    "extra": "On its own",
    "long": "The long rows",
}
# The headline figures, from several groups: short and long prompts, a photo, and starting up.
_SCORECARD = {"int4-large", "int8-large", "context", "photo", "startup", "kv"}

_LLAMA: tuple[Folder, ...] = ("--llama-cpp", "--llama-cpp-source")
_PEERS: tuple[Folder, ...] = (*_LLAMA, "--ik-llama", "--openvino")
_GGML: tuple[Folder, ...] = (*_LLAMA, "--ik-llama", "--ik-llama-source")
_ENCODERS: tuple[Folder, ...] = (*_LLAMA, "--openvino")


@dataclass(frozen=True)
class Row:
    """`once` and `each` are rough seconds on two recent cores: to set up, and for each run.

    They leave out what is done only the first time: exports, the peers' models, and the `trials`
    of the peers' settings. The rows against peers are reckoned with --drop-below 0.75.
    """

    name: str
    group: Group
    measure: Callable[[Arena], Awaitable[list[Line]]]
    needs: tuple[Folder, ...]
    once: float
    each: float
    trials: float = 0

    def estimate(self, setup: Setup) -> float:
        if "goodput" in self.name:
            return self.once + self.each * setup.goodput_runs * setup.trial_requests
        return self.once + self.each * (setup.long_runs if self.name == "kv-speed" else setup.runs)


def _speculation(task: str, once: float, each: float) -> Row:
    measure = partial(speculation.on_against_off, task=speculation.TASKS[task])
    return Row(f"speculation-{task}", "targets", measure, (), once, each)


def _embeddings(size: Literal["small", "base"], once: float, each: float, trials: float) -> Row:
    measure = partial(embeddings.against_peers, size=size)
    return Row(f"embed-{size}", "embeddings", measure, _ENCODERS, once, each, trials)


def _engines(
    size: Literal["large", "small"], bits: Bits, shapes: Sequence[Shape], *targets: float
) -> Callable[[Arena], Awaitable[list[Line]]]:
    """`targets`, if there are any, are in the order of the shapes' measures."""
    goals = dict(zip(measures(shapes), targets, strict=bool(targets)))
    return partial(engines.against_peers, size=size, bits=bits, shapes=shapes, targets=goals)


_INT4_LARGE = _engines("large", 4, engines.SHORT_PROMPTS, 1.2, 1.3, 2.0)
_INT8_LARGE = _engines("large", 8, engines.SHORT_PROMPTS, 1.1, 1.2, 1.3)
_CONTEXT_LARGE = _engines("large", 4, [Shape(streams=1, prompt=1800, steps=24)], 1.4, 1.5)
_CONTEXT_SMALL = _engines("small", 8, [Shape(streams=1, prompt=7000, steps=64)], 1.4, 1.6)

ROWS = (
    Row("export", "targets", four_bits.export, (), 0, 0),
    Row("quality-large", "targets", partial(four_bits.quality, which="large"), _LLAMA, 40, 0),
    Row("quality-other", "targets", partial(four_bits.quality, which="other"), _LLAMA, 15, 0),
    Row("int4-large", "peers", _INT4_LARGE, _PEERS, 35, 18, trials=140),
    Row("context-large", "peers", _CONTEXT_LARGE, _PEERS, 15, 34, trials=190),
    Row("int8-large", "peers", _INT8_LARGE, _PEERS, 40, 20, trials=160),
    _speculation("edit", 20, 10),
    _speculation("quote", 0, 8),
    _speculation("json", 0, 9),
    _speculation("prose", 0, 12),
    _speculation("streams", 0, 12),
    _speculation("draft", 20, 11),
    Row("memory-int4", "targets", partial(memory.large_model, bits=4), (), 30, 0),
    Row("memory-int8", "targets", partial(memory.large_model, bits=8), (), 35, 0),
    Row("startup", "targets", startup.first_answer, (), 10, 8),
    Row("int4-small", "peers", _engines("small", 4, engines.SHORT_PROMPTS), _PEERS, 12, 6, 35),
    Row("int8-small", "peers", _engines("small", 8, engines.SHORT_PROMPTS), _PEERS, 12, 6, 35),
    Row("context-small", "peers", _CONTEXT_SMALL, _PEERS, 10, 24, trials=145),
    Row("photo", "peers", photo.against_openvino, ("--openvino",), 40, 1.5),
    Row("experts-int8", "peers", partial(experts.against_peers, bits=8), _GGML, 10, 9, trials=50),
    Row("experts-int4", "peers", partial(experts.against_peers, bits=4), _GGML, 10, 7, trials=40),
    Row("experts-kl-int8", "targets", partial(experts.quality, bits=8), _LLAMA, 15, 0),
    Row("experts-kl-int4", "targets", partial(experts.quality, bits=4), _LLAMA, 15, 0),
    Row("recurrent-int8", "peers", recurrent.against_llama_cpp, _LLAMA, 20, 15),
    Row("recurrent-depth", "targets", recurrent.depth, (), 15, 12),
    Row("scale-tokens", "targets", scaling.tokens, (), 7, 5),
    Row("handoff", "targets", handoff.handoff, (), 13, 11),
    Row("kv-speed", "targets", kv_types.speed, (), 10, 300),
    _embeddings("small", 45, 16, trials=130),
    _embeddings("base", 70, 16, trials=120),
    Row("embed-load", "embeddings", embedding_load.under_a_job, (), 160, 0),
    Row("gptoss-export", "gptoss", gpt_oss.export, (), 0, 0),
    Row("gptoss-memory", "gptoss", gpt_oss.memory, (), 25, 0),
    Row("gptoss-speed", "gptoss", gpt_oss.against_peers, _GGML, 55, 25, trials=200),
    Row("prefill-1", "server", partial(speed.prefill, threads=1), _LLAMA, 16, 2.5),
    Row("decode-1", "server", partial(speed.one_stream, threads=1), _LLAMA, 8, 3.5),
    Row("streams-1", "server", partial(speed.eight_streams, threads=1), _LLAMA, 42, 18),
    Row("prefill-2", "server", partial(speed.prefill, threads=2), _LLAMA, 12, 1.5),
    Row("decode-2", "server", partial(speed.one_stream, threads=2), _LLAMA, 6, 2.5),
    Row("streams-2", "server", partial(speed.eight_streams, threads=2), _LLAMA, 24, 11),
    Row("image", "server", speed.image, _LLAMA, 16, 5),
    Row("gaps", "server", gaps.against_peer, _LLAMA, 55, 13),
    Row("goodput", "server", goodput.against_peer, _LLAMA, 40, 10),
    Row("caches", "extra", caches.caches, (), 0, 5),
    Row("health", "extra", health.health, (), 14, 0),
    Row("split-gaps", "extra", gaps.against_colocated, (), 7, 8),
    Row("split-goodput", "long", goodput.against_colocated, (), 7, 8),
    Row("memory-vision", "extra", memory.vision_model, (), 24, 0),
    Row("scale-streams", "extra", scaling.streams, (), 7, 4),
    Row("large", "long", speed.large_model, _LLAMA, 70, 27),
    # Last, because the engine's threads and memory stay in this process.
    Row("kv-error", "targets", kv_error.added_kl, (), 240, 0),
)


def select(names: str) -> list[Row]:
    """The rows that a list of names with commas stands for: of rows, groups, or first words."""
    wanted = {name.strip() for name in names.split(",")}
    known = ["all", *HEADINGS, "scorecard", *(row.name for row in ROWS)]
    if unknown := sorted(wanted.difference(*map(_names, ROWS))):
        raise BenchmarkError(f"no row is called {shorten(unknown[0])}; known: {', '.join(known)}")
    return [row for row in ROWS if wanted & _names(row)]


def require_folders(row: Row, setup: Setup) -> None:
    if setup.llama_server and row.group in ("server", "long"):
        return
    for flag in row.needs:
        if flag not in setup.folders:
            raise BenchmarkError(f"the row {row.name} needs {flag}; give it, or choose --rows")


def _names(row: Row) -> set[str]:
    names = {"all", row.group, row.name, row.name.partition("-")[0]}
    if names & _SCORECARD:
        names.add("scorecard")
    return names | {"headline"} if row.group == "server" else names  # that group's other name
