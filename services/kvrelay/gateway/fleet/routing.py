"""Cache-aware routing: chooses workers by what they have cached and how busy they are.

Every cost is measured in positions of text to prefill.
"""

import asyncio
import hashlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from kvrelay.core.block_keys import prompt_keys, shared_blocks
from kvrelay.core.cache_layout import BLOCK_SIZE
from kvrelay.core.config import ModelConfig
from kvrelay.core.job import Prompt
from kvrelay.gateway.fleet.remote_worker import PromptHashes, RemoteWorker
from kvrelay.v1.worker_pb2 import LookupPrefixResponse

_INLINE_POSITIONS = 8192  # hashing this many takes under a millisecond
_DISK_WORTH = 0.95  # the worth of a position on disk, where one in memory is 1


class InFlight(NamedTuple):
    """The part of a prompt that a worker is already computing for other requests."""

    positions: int = 0
    images: frozenset[tuple[bytes, bytes]] = frozenset()


@dataclass
class CacheLookup:
    """For each worker, the prompt's positions that it has `cached` or `reported` as in flight."""

    hashes: PromptHashes = field(default_factory=PromptHashes)
    cached: dict[RemoteWorker, int] = field(default_factory=dict)
    reported: dict[RemoteWorker, int] = field(default_factory=dict)

    def in_flight(self, worker: RemoteWorker, low: bool) -> InFlight:
        """Combines the worker's report with this gateway's own calls, which may be newer.

        A normal request gains nothing from a low-priority prompt, which it would pause.
        """
        keys, images = self.hashes
        ours = [hashes for call, hashes in worker.prompts.items() if low or not call.low]
        blocks = max((shared_blocks(keys, other.block_keys) for other in ours), default=0)
        shared = frozenset().union(*(images & other.images for other in ours))
        return InFlight(max(blocks * BLOCK_SIZE, self.reported.get(worker, 0)), shared)


async def look_up_caches(
    prompt: Prompt, config: ModelConfig, pools: Sequence[Sequence[RemoteWorker]]
) -> CacheLookup:
    """Ask workers how much of the prompt they have. A pool with only one worker is not asked."""
    workers = [worker for pool in pools if len(pool) > 1 for worker in pool if not worker.lagging]
    if not workers:
        return CacheLookup()
    if prompt.images or len(prompt) > _INLINE_POSITIONS:  # an image's whole file is hashed
        found = CacheLookup(await asyncio.to_thread(_hashes_of, prompt, config))
    else:
        found = CacheLookup(_hashes_of(prompt, config))
    if keys := found.hashes.block_keys:
        # A worker that leaves the fleet meanwhile has its channel closed, which cancels its lookup.
        answers = await asyncio.gather(*(w.look_up(keys) for w in workers), return_exceptions=True)
        for worker, answer in zip(workers, answers, strict=True):
            if isinstance(answer, LookupPrefixResponse):
                on_disk = max(answer.stored_positions - answer.cached_positions, 0)
                found.cached[worker] = answer.cached_positions + int(on_disk * _DISK_WORTH)
                found.reported[worker] = answer.coming_positions
    return found


def _hashes_of(prompt: Prompt, config: ModelConfig) -> PromptHashes:
    images = frozenset((prompt.cache_scope, image.digest) for image in prompt.images)
    return PromptHashes(prompt_keys(prompt, config), images)


_TILE_COST = 512  # the vision tower's work on one tile
_RUNNING_COST = 256  # sharing each decode step with one more stream
_WAITING_COST = 8192  # queueing behind a request that is itself waiting for KV memory
# If a worker is already computing most of a prompt, the saving counts this many times, so the
# prompt goes there unless the worker is very busy.
_JOINING_WORTH = 16
# A prompt's own work counts double against a backlog: waiting delays only this prompt, while
# computing also delays later ones. A reported backlog can also be stale, and be the very prefix
# that the worker now has.
_OWN_WORK_WEIGHT = 2
_RENDEZVOUS_BLOCK = 3  # the block to hash; a shorter prompt is cheap to compute twice


@dataclass(frozen=True)
class Route:
    """The workers for one attempt. Without `prefill`, the decode worker computes the prompt."""

    decode: RemoteWorker
    prefill: RemoteWorker | None
    work: int
    hashes: PromptHashes


@dataclass(frozen=True)
class Preference:
    """What earlier attempts imply for the next: the numerics to match, and workers to avoid."""

    numerics: str | None = None
    avoid: Collection[RemoteWorker] = ()
    low: bool = False  # the request's priority

    def rank(self, worker: RemoteWorker) -> tuple[bool, bool, bool]:
        """Lower is better, and outweighs any cost. Matching numerics keep the tokens identical."""
        unlike = self.numerics is not None and worker.numerics != self.numerics
        return worker in self.avoid, worker.lagging, unlike


def kv_kind(worker: RemoteWorker) -> tuple[str, str]:
    """Only workers of one kind work together, since KV of another would change answers."""
    return worker.kv_dtype, worker.numerics


def choose(
    prompt: Prompt,
    decoders: Sequence[RemoteWorker],
    prefillers: Sequence[RemoteWorker],
    found: CacheLookup,
    preference: Preference,
) -> Route:
    """Pick the cheapest worker of each role. Ties go by hash, then to the least recently used."""

    def work(worker: RemoteWorker, encodes: bool = True) -> tuple[int, int]:
        """The work that the prompt adds to a worker, and its bonus for sharing work in flight."""
        cached, in_flight = found.cached.get(worker, 0), found.in_flight(worker, preference.low)
        left = _work(prompt, max(cached, in_flight.positions), in_flight.images if encodes else ())
        saved = _work(prompt, cached, ()) - left
        return left, saved * _JOINING_WORTH if saved >= left else 0

    def decode_cost(worker: RemoteWorker) -> int:
        left, pull = work(worker, encodes=not prefillers)
        load = worker.load(preference.low)
        return left - pull + load.active * _RUNNING_COST + load.waiting * _WAITING_COST

    def prefill_cost(worker: RemoteWorker) -> int:
        left, pull = work(worker)
        return left * _OWN_WORK_WEIGHT - pull + worker.load(preference.low).backlog

    def best(workers: Sequence[RemoteWorker], cost: Callable[[RemoteWorker], int]) -> RemoteWorker:
        def order(w: RemoteWorker) -> tuple[object, ...]:
            return preference.rank(w), cost(w), _rendezvous_hash(found.hashes, w), w.last_used

        return min(workers, key=order)

    decode = best(decoders, decode_cost)
    prefillers = [worker for worker in prefillers if kv_kind(worker) == kv_kind(decode)]
    if not prefillers:
        return Route(decode, None, 0, found.hashes)
    prefill = best(prefillers, prefill_cost)
    return Route(decode, prefill, work(prefill)[0], found.hashes)


def _work(prompt: Prompt, cached: int, encoded: Collection[tuple[bytes, bytes]]) -> int:
    images = (
        i for i in prompt.images if not encoded or (prompt.cache_scope, i.digest) not in encoded
    )
    tiles = sum(span.stop > cached for image in images for span in image.spans)
    return max(len(prompt) - cached, 1) + tiles * _TILE_COST


def _rendezvous_hash(hashes: PromptHashes, worker: RemoteWorker) -> bytes:
    """Rendezvous hashing, so that every gateway breaks a tie for similar prompts the same way."""
    images = [digest for _, digest in sorted(hashes.images)]
    keys = images or hashes.block_keys[_RENDEZVOUS_BLOCK:]
    return hashlib.sha256(keys[0] + worker.name.encode()).digest() if keys else b""
