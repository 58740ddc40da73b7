"""Keeps the servers that a row needs, finds the peer's best settings, and pairs the runs."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import psutil

from benchmarks.compare import bundles, loads
from benchmarks.compare.results import Goal, Line, Side
from benchmarks.compare.servers import (
    Kvrelay,
    KvrelayConfig,
    PeerConfig,
    Server,
    start_kvrelay,
    start_peer,
)
from benchmarks.compare.setup import BenchmarkError, Setup, progress

Figures = dict[str, float]
# Measures a server once, with the requests that the string decides. The number is the run's.
Probe = Callable[[Server, str, int], Awaitable[Figures]]
# The same, of whatever it is bound to.
Turn = Callable[[str, int], Awaitable[Figures]]
Opened = TypeVar("Opened")

# The servers put a separator or two around the tiles differently. A tile is 64 tokens.
_MARKUP_TOKENS = 3
_IDLE_SHARE = 0.06  # of one core: a single clock tick in the time that `settle` watches


@dataclass(frozen=True)
class Pairs:
    servers: tuple[Server, Server]
    figures: tuple[list[Figures], list[Figures]]

    def line(self, figure: str, title: str, unit: str, goal: Goal) -> Line:
        ours, theirs = (
            Side(server.name, [run[figure] for run in runs])
            for server, runs in zip(self.servers, self.figures, strict=True)
        )
        return Line(title, unit, ours, theirs, goal)


class Arena:
    """A kvrelay cluster lives on while rows go on using it. A peer lives for one row."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.notes: dict[str, Any] = {}
        self._clusters: dict[KvrelayConfig, tuple[Kvrelay, AsyncExitStack]] = {}
        self._used: set[KvrelayConfig] = set()
        self._peers = AsyncExitStack()

    @asynccontextmanager
    async def row(self) -> AsyncIterator[None]:
        self.notes, self._used = {}, set()
        try:
            async with self._peers:
                yield
        except BaseException:
            await self.close()
            raise

    async def close(self) -> None:
        self._used = set()
        await self._close_unused()

    async def kvrelay(self, config: KvrelayConfig) -> Kvrelay:
        self._used.add(config)
        if config not in self._clusters:
            async with AsyncExitStack() as stack:
                server = await stack.enter_async_context(start_kvrelay(config, self.setup))
                await _warm_up(server)
                self._clusters[config] = server, stack.pop_all()
        server = self._clusters[config][0]
        self.notes[server.name] = " ".join([config.model.name, *server.flags])
        return server

    async def kvrelays(self, *configs: KvrelayConfig) -> list[Kvrelay]:
        """Stops the clusters that the row does not use, and then starts these side by side."""
        self._used.update(configs)
        await self._close_unused()
        for config in configs:  # an export is timed, and so runs alone
            await bundles.bundle_of(self.setup, config.model, config.bits)
        started = await asyncio.gather(*map(self.kvrelay, configs), return_exceptions=True)
        for each in started:
            if isinstance(each, BaseException):
                raise each
        return [await self.kvrelay(config) for config in configs]

    async def for_this_row(self, peer: AbstractAsyncContextManager[Opened]) -> Opened:
        return await self._peers.enter_async_context(peer)

    async def best_peer(
        self,
        config: PeerConfig,
        choices: Mapping[str, Sequence[Any]],
        cost: Callable[[Server, str], Awaitable[float]],
    ) -> Server:
        """Try the other values of one setting after another, and keep the lowest `cost`."""
        tried: dict[str, float] = self.notes.setdefault("llama-server trials, lowest wins", {})
        content = secrets.token_hex()

        async def trial(config: PeerConfig) -> tuple[float, PeerConfig, Server, AsyncExitStack]:
            stack = await self._peers.enter_async_context(AsyncExitStack())
            server = await stack.enter_async_context(start_peer(config, self.setup))
            await _warm_up(server)
            if not self.setup.tune:
                return 0.0, config, server, stack
            await self.settle()
            score = tried[" ".join(server.flags)] = await cost(server, content)
            progress(f"  trial {score:.4g}: {' '.join(server.flags)}")
            return score, config, server, stack

        best = await trial(config)
        for name, values in choices.items() if self.setup.tune else ():
            for value in values:
                other = await trial(replace(best[1], **{name: value}))
                best, loser = (other, best) if other[0] < best[0] else (best, other)
                await loser[3].aclose()
        _, _, server, _ = best
        self.notes[server.name] = " ".join([config.model.title, "Q8_0", *server.flags])
        return server

    async def paired(
        self, ours: Server, theirs: Server, probe: Probe, runs: int | None = None
    ) -> Pairs:
        async def turn(server: Server, content: str, run: int) -> Figures:
            figures = await probe(server, content, run)
            if ours.image_prompt_tokens and theirs.image_prompt_tokens:
                self.notes["image prompt tokens"] = require_same_tiles(ours, theirs)
            return figures

        turns = {server.name: partial(turn, server) for server in (ours, theirs)}
        figures = await self.in_turn(turns, runs)
        return Pairs((ours, theirs), (figures[ours.name], figures[theirs.name]))

    async def in_turn(
        self, turns: Mapping[str, Turn], runs: int | None = None
    ) -> dict[str, list[Figures]]:
        """Each side's figures from each round. Every other round goes in the opposite order."""
        rounds: dict[str, list[Figures]] = {name: [] for name in turns}
        for run in range(runs or self.setup.runs):
            content = secrets.token_hex()
            for name in list(turns)[:: -1 if run % 2 else 1]:
                await self.settle()
                rounds[name].append(figures := await turns[name](content, run))
                shown = ", ".join(f"{figure} {value:.4g}" for figure, value in figures.items())
                progress(f"  round {run + 1}, {name}: {shown}")
        return rounds

    async def settle(self) -> None:
        """Wait until the servers use next to no CPU, so that none slows another's run."""
        await self._close_unused()
        for _ in range(300):
            began, used = time.perf_counter(), _servers_cpu_seconds()
            await asyncio.sleep(0.2)
            if _servers_cpu_seconds() - used < _IDLE_SHARE * (time.perf_counter() - began):
                return
        raise BenchmarkError("the servers were still busy a minute after the last request")

    async def _close_unused(self) -> None:
        for config in self._clusters.keys() - self._used:
            await self._clusters.pop(config)[1].aclose()


def require_same_tiles(ours: Server, theirs: Server) -> dict[str, list[int]]:
    counts = {s.name: sorted(n or 0 for n in s.image_prompt_tokens) for s in (ours, theirs)}
    every = [count for each in counts.values() for count in each]
    if not min(every) or max(every) - min(every) > _MARKUP_TOKENS:
        raise BenchmarkError(f"the servers cut the image differently; prompt tokens: {counts}")
    return counts


async def _warm_up(server: Server) -> None:
    await server.ask(loads.text(32, 4, secrets.token_hex()))


def _servers_cpu_seconds() -> float:
    return sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children(recursive=True))
