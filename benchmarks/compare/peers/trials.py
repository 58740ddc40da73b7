"""Finds each peer's best settings, from one run of each setting at the row's own shapes.

Every peer is tried with both types of KV. One that is then hopelessly behind on all the measures of
a shape is spared the other settings there. Runs are remembered for each kind of CPU.
"""

import zlib
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from benchmarks.compare import machine, work
from benchmarks.compare.peers.peer import Peer, Rates, Run, Shape
from benchmarks.compare.setup import Bits, Model, Setup, progress

_KV_TYPES = 2


@dataclass
class Trial:
    """The rates at each setting, and the shapes on which the peer is hopelessly behind."""

    rates: dict[str, Rates] = field(default_factory=dict)
    hopeless: list[Shape] = field(default_factory=list)

    def best(self, measure: str) -> tuple[float, str]:
        """The highest rate, and its setting."""
        return max((each.get(measure, 0), setting) for setting, each in self.rates.items())


async def hold(
    setup: Setup, peers: Sequence[Peer], model: Model, bits: Bits, shapes: Sequence[Shape]
) -> dict[str, Trial]:
    """By the peer's name."""
    trials = {peer.name: Trial() for peer in peers}

    async def try_settings(peer: Peer, part: slice) -> None:
        trial = trials[peer.name]
        for setting, kinds in list(peer.settings.items())[part]:
            if wanted := [s for s in shapes if s.kind in kinds and s not in trial.hopeless]:
                files = {s: _file(setup, model, bits, peer, setting, s) for s in wanted}
                rates = trial.rates[setting] = await _rates(peer, setting, files)
                shown = ", ".join(f"{name} {rate:.4g}" for name, rate in rates.items())
                progress(f"  trial of {peer.name} {setting}: {shown}")

    def is_hopeless(trial: Trial, measure: str) -> bool:
        fastest, _ = max(other.best(measure) for other in trials.values())
        # The square leaves as much room again for what another setting or a quieter moment gains.
        return trial.best(measure)[0] < setup.drop_below**2 * fastest

    for peer in peers:
        await try_settings(peer, slice(_KV_TYPES))
    for trial in trials.values():
        trial.hopeless = [s for s in shapes if all(is_hopeless(trial, m) for m in s.titles)]
    for peer in peers:
        await try_settings(peer, slice(_KV_TYPES, None))
    return trials


def _file(setup: Setup, model: Model, bits: Bits, peer: Peer, setting: str, shape: Shape) -> Path:
    key = zlib.crc32(f"{machine.this_cpu()} {setting} {shape}".encode())
    return work.place(setup, model, "trials") / f"{peer.name}-{bits}-{key:08x}.json"


async def _rates(peer: Peer, setting: str, files: dict[Shape, Path]) -> Rates:
    """The peer is loaded only if a run is not remembered, and then once."""
    rates: Rates = {}
    opened: Run | None = None
    async with AsyncExitStack() as stack:

        async def run(shape: Shape) -> Rates:
            nonlocal opened
            opened = opened or await stack.enter_async_context(peer.open(setting))
            return await opened(shape)

        for shape, file in files.items():
            rates |= await work.remembered(file, partial(run, shape))
    return rates
