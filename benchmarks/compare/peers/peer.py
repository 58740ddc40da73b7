"""What is asked of every engine, and the trial that finds a peer's best settings."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass

from benchmarks.compare import work
from benchmarks.compare.setup import Bits, Model, Setup, progress


@dataclass(frozen=True)
class Shape:
    """Streams with prompts of their own, which each take `steps` steps after a first token."""

    streams: int
    prompt: int
    steps: int


ONE = Shape(streams=1, prompt=512, steps=24)
EIGHT = Shape(streams=8, prompt=32, steps=16)
# The run that gives each measure.
MEASURES = {"prefill": ONE, "one stream": ONE, "eight streams": EIGHT}

# Tokens a second, by measure.
Rates = dict[str, float]
Run = Callable[[Shape], Awaitable[Rates]]


def rates(shape: Shape, prompt_seconds: float, step_seconds: float) -> Rates:
    decode = shape.streams * shape.steps / step_seconds
    if shape == EIGHT:
        return {"eight streams": decode}
    return {"prefill": shape.prompt / prompt_seconds, "one stream": decode}


@dataclass(frozen=True)
class Peer:
    """`settings` are those worth trying, each with the shapes that it might help."""

    name: str
    settings: Mapping[str, Sequence[Shape]]
    open: Callable[[str], AbstractAsyncContextManager[Run]]


async def trial(setup: Setup, peer: Peer, model: Model, bits: Bits) -> dict[str, Rates]:
    """The rates at each setting, from one run."""

    async def compute() -> dict[str, Rates]:
        tried: dict[str, Rates] = {setting: {} for setting in peer.settings}
        for setting, shapes in peer.settings.items():
            async with peer.open(setting) as run:
                for shape in shapes:
                    tried[setting] |= await run(shape)
            shown = ", ".join(f"{name} {rate:.4g}" for name, rate in tried[setting].items())
            progress(f"  trial of {peer.name} {setting}: {shown}")
        return tried

    path = work.place(setup, model, f"trial-{peer.name}-{bits}.json")
    return await work.remembered(path, compute)


def best_settings(tried: Mapping[str, Rates]) -> dict[str, str]:
    """The fastest setting for each measure."""
    return {
        measure: max((each.get(measure, 0), setting) for setting, each in tried.items())[1]
        for measure in MEASURES
    }
