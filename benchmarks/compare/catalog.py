"""Every row, with the targets first, in an order that seldom restarts a cluster."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

from benchmarks.compare.arena import Arena
from benchmarks.compare.results import Line
from benchmarks.compare.rows import caches, gaps, goodput, handoff, health, memory, scaling, speed
from benchmarks.compare.setup import BenchmarkError, Setup
from kvrelay.core.errors import shorten

Group = Literal["headline", "extra", "long"]


@dataclass(frozen=True)
class Row:
    """`once` and `each` are rough seconds on two recent cores: to set up, and for each run."""

    name: str
    group: Group
    measure: Callable[[Arena], Awaitable[list[Line]]]
    peer: Literal["text", "vision", "large"] | None
    once: float
    each: float

    def estimate(self, setup: Setup) -> float:
        if "goodput" in self.name:
            return self.once + self.each * setup.goodput_runs * setup.trial_requests
        return self.once + self.each * setup.runs


ROWS = (
    Row("prefill-1", "headline", partial(speed.prefill, threads=1), "text", 16, 2.5),
    Row("decode-1", "headline", partial(speed.one_stream, threads=1), "text", 8, 3.5),
    Row("streams-1", "headline", partial(speed.eight_streams, threads=1), "text", 42, 18),
    Row("prefill-2", "headline", partial(speed.prefill, threads=2), "text", 12, 1.5),
    Row("decode-2", "headline", partial(speed.one_stream, threads=2), "text", 6, 2.5),
    Row("streams-2", "headline", partial(speed.eight_streams, threads=2), "text", 24, 11),
    Row("image", "headline", speed.image, "vision", 16, 5),
    Row("gaps", "headline", gaps.against_peer, "vision", 55, 13),
    Row("goodput", "headline", goodput.against_peer, "vision", 40, 10),
    Row("caches", "extra", caches.caches, None, 0, 5),
    Row("health", "extra", health.health, None, 14, 0),
    Row("split-gaps", "extra", gaps.against_colocated, None, 7, 8),
    Row("split-goodput", "long", goodput.against_colocated, None, 7, 8),
    Row("memory", "extra", memory.memory, None, 24, 0),
    Row("handoff", "extra", handoff.handoff, None, 13, 11),
    Row("scale-tokens", "extra", scaling.tokens, None, 7, 5),
    Row("scale-streams", "extra", scaling.streams, None, 7, 4),
    Row("large", "long", speed.large_model, "large", 70, 27),
)


def select(names: str) -> list[Row]:
    """The rows that a list of row and group names, with commas, stands for."""
    wanted = {name.strip() for name in names.split(",")}
    known = dict.fromkeys(["all", *(row.group for row in ROWS), *(row.name for row in ROWS)])
    if unknown := sorted(wanted - known.keys()):
        raise BenchmarkError(f"no row is called {shorten(unknown[0])}; known: {', '.join(known)}")
    return [row for row in ROWS if wanted & {"all", row.group, row.name}]


def require_files(row: Row, setup: Setup) -> None:
    if row.peer is None:
        return
    files = {
        "text": {"--gguf": setup.text.gguf},
        "vision": {"--vision-gguf": setup.vision.gguf, "--mmproj": setup.vision.mmproj},
        "large": {"--large-gguf": setup.large.gguf},
    }[row.peer]
    for flag, path in {"--llama-server": setup.llama_server, **files}.items():
        if path is None:
            raise BenchmarkError(f"the row {row.name} needs {flag}; give it, or choose --rows")
