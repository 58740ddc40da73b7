"""Chooses the workers for a prompt, by what they have cached and how busy they are.

Every cost is in positions of text to prefill.
"""

import hashlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from kvrelay.core.job import Prompt
from kvrelay.gateway.fleet.remote_worker import Marks, RemoteWorker
from kvrelay.gateway.fleet.survey import Survey

_TILE_COST = 512  # the vision tower's work on one tile
_RUNNING_COST = 256  # sharing each decode step with one more stream
_WAITING_COST = 8192  # queueing behind a request that is itself waiting for KV memory
# A prompt that is mostly being computed already joins that work, short of a great crowd.
_JOINING_WORTH = 16
# Waiting delays one prompt, and computing also those after it. A backlog is also seen late, so it
# may be the very prefix that the worker now has.
_OWN_WORK_WEIGHT = 2
_LOT_BLOCK = 3  # a shorter prompt costs little to compute twice


@dataclass(frozen=True)
class Route:
    """Without a prefill worker, the decode worker computes the prompt."""

    decode: RemoteWorker
    prefill: RemoteWorker | None
    work: int
    marks: Marks


@dataclass(frozen=True)
class Preference:
    """What a request's earlier attempts ask of the next one."""

    numerics: str | None = None
    avoid: Collection[RemoteWorker] = ()

    def rank(self, worker: RemoteWorker) -> tuple[bool, bool, bool]:
        """Lower is better, and outweighs any cost. Like numerics keep the tokens exact."""
        unlike = self.numerics is not None and worker.numerics != self.numerics
        return worker in self.avoid, worker.lagging, unlike


def choose(
    prompt: Prompt,
    decoders: Sequence[RemoteWorker],
    prefillers: Sequence[RemoteWorker],
    found: Survey,
    preference: Preference,
) -> Route:
    """Pick the cheapest of each role; among equals, by lot or the one picked longest ago."""

    def work(worker: RemoteWorker, encodes: bool = True) -> tuple[int, int]:
        """What the prompt adds to the worker's work, and how strongly other prompts draw it."""
        cached, coming = found.cached.get(worker, 0), found.coming(worker)
        left = _work(prompt, max(cached, coming.positions), coming.images if encodes else ())
        saved = _work(prompt, cached, ()) - left
        return left, saved * _JOINING_WORTH if saved >= left else 0

    def decode_cost(worker: RemoteWorker) -> int:
        left, pull = work(worker, encodes=not prefillers)
        return left - pull + worker.active * _RUNNING_COST + worker.waiting * _WAITING_COST

    def prefill_cost(worker: RemoteWorker) -> int:
        left, pull = work(worker)
        return left * _OWN_WORK_WEIGHT - pull + worker.backlog

    def best(workers: Sequence[RemoteWorker], cost: Callable[[RemoteWorker], int]) -> RemoteWorker:
        return min(
            workers, key=lambda w: (preference.rank(w), cost(w), _lot(found.marks, w), w.last_used)
        )

    decode = best(decoders, decode_cost)
    if not prefillers:
        return Route(decode, None, 0, found.marks)
    prefill = best(prefillers, prefill_cost)
    return Route(decode, prefill, work(prefill)[0], found.marks)


def _work(prompt: Prompt, cached: int, encoded: Collection[tuple[bytes, bytes]]) -> int:
    images = (
        i for i in prompt.images if not encoded or (prompt.cache_scope, i.digest) not in encoded
    )
    tiles = sum(span.stop > cached for image in images for span in image.spans)
    return max(len(prompt) - cached, 1) + tiles * _TILE_COST


def _lot(marks: Marks, worker: RemoteWorker) -> bytes:
    """The same on every gateway, so that like prompts which reach several at once still meet."""
    drawn_by = [digest for _, digest in sorted(marks.images)] or marks.block_keys[_LOT_BLOCK:]
    return hashlib.sha256(drawn_by[0] + worker.name.encode()).digest() if drawn_by else b""
