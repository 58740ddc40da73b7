"""The prefix cache's disk tier: copies full blocks from the pool to files and back.

No file is touched on the engine's thread.
"""

import asyncio
import logging
import queue
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import NamedTuple, TypeVar

from kvrelay.core.block_keys import snapshot_keys
from kvrelay.core.cache_layout import BLOCK_SIZE
from kvrelay.core.executor import FairExecutor
from kvrelay.core.job import ONCE_SALT
from kvrelay.core.limits import MIB
from kvrelay.engine.cache.checkpoints import KeptBlock, hit_keys, longest_hit
from kvrelay.engine.cache.manager import CacheManager
from kvrelay.engine.sequence import Sequence
from kvrelay.kv.block_files import BlockFiles
from kvrelay.kv.pool import KVPool

logger = logging.getLogger(__name__)

T = TypeVar("T")
# Runs a command on the engine's thread, and waits for it.
OnEngine = Callable[[Callable[[], None]], Awaitable[None]]

_BATCH_BYTES = 64 * MIB  # what one request holds of its files at a time
_DISK_SECONDS = 5.0  # a disk that takes longer over one batch of blocks is taken not to have them
_MAX_QUEUED = 65_536
_SECONDS_A_BLOCK = 0.001


class _Unsaved(NamedTuple):
    kept: KeptBlock
    uses: int  # the allocator's count for the block, which changes when it is reused
    used_at: float


class DiskTier:
    """The writer holds no block, so that a slow disk can never keep memory from a request."""

    def __init__(self, cache: CacheManager, pool: KVPool, files: BlockFiles) -> None:
        self.files = files
        self._cache, self._pool, self._layout = cache, pool, cache.layout
        self._batch = max(_BATCH_BYTES // cache.layout.block_bytes, 1)
        self._unsaved: queue.SimpleQueue[_Unsaved | None] = queue.SimpleQueue()
        self._writer = threading.Thread(target=self._save_all, name="disk", daemon=True)
        self._readers = FairExecutor("disk")

    def start(self) -> None:
        self._cache.on_kept = self._offer
        self._writer.start()

    def stop(self, timeout: float) -> None:
        """Wait at most this long for the blocks that are still unsaved."""
        self._unsaved.put(None)
        self._writer.join(timeout)

    def count(self, keys: list[bytes]) -> Future[int]:
        """How many of these blocks a hit on disk would cover."""
        count = partial(longest_hit, self._layout, keys, 0, self.files.count)
        return self._readers.submit(0, count)

    async def restore(self, sequence: Sequence, on_engine: OnEngine) -> None:
        """Take a sequence that has just got its blocks as far as the disk can."""
        keys = sequence.block_keys[: sequence.num_reusable_tokens // BLOCK_SIZE]
        try:
            if self._layout.needs_checkpoints:
                await self._restore_checkpoint(sequence, keys, on_engine)
            else:
                await self._restore_blocks(sequence, keys, on_engine)
        except TimeoutError:
            self.files.reads["failed"] += 1

    async def _restore_blocks(
        self, sequence: Sequence, keys: list[bytes], on_engine: OnEngine
    ) -> None:
        """Each block counts as soon as it is read, unless the pool has it by then."""

        def take(first: int, blocks: list[memoryview]) -> None:
            for number, block in enumerate(blocks, first):
                self._cache.catch_up(sequence)
                if sequence.num_computed_tokens // BLOCK_SIZE == number:
                    self._write([sequence.block_tables[0][number]], [block])
                    self._cache.mark_cached(sequence, (number + 1) * BLOCK_SIZE)
            self._cache.catch_up(sequence)

        while wanted := keys[(first := sequence.num_computed_tokens // BLOCK_SIZE) :]:
            if blocks := await self._read(wanted[: self._batch]):
                await on_engine(partial(take, first, blocks))
            if len(blocks) < min(len(wanted), self._batch):
                return

    async def _restore_checkpoint(
        self, sequence: Sequence, keys: list[bytes], on_engine: OnEngine
    ) -> None:
        """All or nothing. Files go into empty blocks, which count only once every file is read."""
        first = sequence.num_computed_tokens // BLOCK_SIZE
        place = first + await _in_time(self.count(keys[first:]))
        if place == first or (targets := self._targets(sequence, keys, first, place)) is None:
            return
        for batch in self._batches(list(targets)):
            if len(blocks := await self._read(batch)) < len(batch):
                return
            await on_engine(partial(self._write, [targets[key] for key in batch], blocks))
        state: list[memoryview] = []
        for batch in self._batches([*snapshot_keys(keys[place - 1], self._layout.state_blocks)]):
            state += await self._read(batch)

        def take() -> None:
            if self._layout.recurrent is not None:
                self._write(sequence.block_tables[self._layout.recurrent], state)
            sequence.checkpoints.add(place)
            self._cache.skip_to(sequence, place)
            self._cache.mark_cached(sequence, place * BLOCK_SIZE)

        if len(state) == self._layout.state_blocks:
            await on_engine(take)

    def _targets(
        self, sequence: Sequence, keys: list[bytes], first: int, place: int
    ) -> dict[bytes, int] | None:
        """For each key that a hit needs, the block that `skip_to` will put in its place.

        None if the sequence has too few blocks, as when it has been preempted.
        """
        targets: dict[bytes, int] = {}
        tables = sequence.block_tables
        for group, own in enumerate(hit_keys(self._layout, keys, first, place)):
            stop = place - self._cache.skipped_blocks(sequence, group, place)
            if not tables or len(tables[group]) < stop:
                return None
            targets |= zip(own, tables[group][stop - len(own) : stop], strict=True)
        return targets

    def _batches(self, keys: list[bytes]) -> list[list[bytes]]:
        return [keys[start : start + self._batch] for start in range(0, len(keys), self._batch)]

    async def _read(self, keys: list[bytes]) -> list[memoryview]:
        """The blocks of these keys, up to the first that is missing."""

        def read() -> list[memoryview]:
            blocks = []
            for key in keys:
                if (block := self.files.read(key)) is None:
                    break
                blocks.append(block)
            return blocks

        return await _in_time(self._readers.submit(len(keys), read))

    def _write(self, targets: list[int], blocks: list[memoryview]) -> None:
        for target, block in zip(targets, blocks, strict=True):
            self._pool.data[target].data.cast("B")[:] = block

    def _offer(self, sequence: Sequence, blocks: list[KeptBlock]) -> None:
        if sequence.job.prompt.cache_salt.startswith(ONCE_SALT):
            return
        if self._unsaved.qsize() > _MAX_QUEUED:
            self.files.writes["dropped"] += len(blocks)
            return
        arrival = time.time() - (time.monotonic() - sequence.arrival)
        for kept in blocks:
            # Later blocks count as older: a prefix is of use without its tail, and not the reverse.
            used_at = arrival - kept.depth * _SECONDS_A_BLOCK
            self._unsaved.put(_Unsaved(kept, self._cache.allocator.uses[kept.block], used_at))

    def _save_all(self) -> None:
        with suppress(OSError):  # the first write will say what is wrong
            self.files.budget.count()
        for unsaved in iter(self._unsaved.get, None):
            kept, size = unsaved.kept, self._layout.block_bytes
            data = self._pool.read(kept.group, [kept.block], 0, BLOCK_SIZE)
            if len(data) < size:  # the block's own padding may hold another request's KV
                data = memoryview(bytes(data).ljust(size, b"\0"))
            self.files.save(kept.key, data, unsaved.used_at, partial(self._is_intact, unsaved))

    def _is_intact(self, unsaved: _Unsaved) -> bool:
        return self._cache.allocator.uses[unsaved.kept.block] == unsaved.uses


async def _in_time(reading: Future[T]) -> T:
    return await asyncio.wait_for(asyncio.wrap_future(reading), _DISK_SECONDS)
