"""Chooses the workers for a prompt, by what they have cached and how busy they are.

Every cost is in positions of text to prefill.
"""

import asyncio
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from kvrelay.core.block_keys import prompt_keys
from kvrelay.core.config import ModelConfig
from kvrelay.core.job import Prompt
from kvrelay.gateway.fleet.remote_worker import RemoteWorker

_INLINE_POSITIONS = 8192  # whose keys take under a millisecond
_TILE_COST = 512  # the vision tower's work on one tile
_RUNNING_COST = 256  # sharing each decode step with one more stream
_WAITING_COST = 8192  # queueing behind a request that is itself waiting for KV memory


@dataclass(frozen=True)
class Route:
    """Without a prefill worker, the decode worker computes the prompt."""

    decode: RemoteWorker
    prefill: RemoteWorker | None
    work: int


@dataclass(frozen=True)
class Preference:
    """What a request's earlier attempts ask of the next one."""

    numerics: str | None = None
    avoid: Collection[RemoteWorker] = ()

    def rank(self, worker: RemoteWorker) -> tuple[bool, bool, bool]:
        """Lower is better, and outweighs any cost. Like numerics keep the tokens exact."""
        unlike = self.numerics is not None and worker.numerics != self.numerics
        return worker in self.avoid, worker.lagging, unlike


async def find_cached(
    prompt: Prompt, config: ModelConfig, pools: Sequence[Sequence[RemoteWorker]]
) -> dict[RemoteWorker, int]:
    """Ask how much of `prompt` each worker has, in the pools that offer a choice."""
    workers = [worker for pool in pools if len(pool) > 1 for worker in pool if not worker.lagging]
    if not workers:
        return {}
    if prompt.images or len(prompt) > _INLINE_POSITIONS:
        keys = await asyncio.to_thread(prompt_keys, prompt, config)  # hashes the image files too
    else:
        keys = prompt_keys(prompt, config)
    if not keys:
        return {}
    # A worker that leaves the fleet meanwhile has its channel closed, which cancels its lookup.
    lookups = (worker.cached_positions(keys) for worker in workers)
    counts = await asyncio.gather(*lookups, return_exceptions=True)
    return {w: count for w, count in zip(workers, counts, strict=True) if isinstance(count, int)}


def choose(
    prompt: Prompt,
    decoders: Sequence[RemoteWorker],
    prefillers: Sequence[RemoteWorker],
    cached: Mapping[RemoteWorker, int],
    preference: Preference,
) -> Route:
    """Pick the cheapest of each role; among equals, the one that was picked longest ago."""

    def work(worker: RemoteWorker) -> int:
        return _work(prompt, cached.get(worker, 0))

    def decode_cost(worker: RemoteWorker) -> int:
        return work(worker) + worker.active * _RUNNING_COST + worker.waiting * _WAITING_COST

    decode = min(decoders, key=lambda w: (preference.rank(w), decode_cost(w), w.last_used))
    if not prefillers:
        return Route(decode, None, 0)
    prefill = min(prefillers, key=lambda w: (preference.rank(w), w.backlog + work(w), w.last_used))
    return Route(decode, prefill, work(prefill))


def _work(prompt: Prompt, cached: int) -> int:
    tiles = sum(span.stop > cached for image in prompt.images for span in image.spans)
    return max(len(prompt) - cached, 1) + tiles * _TILE_COST
