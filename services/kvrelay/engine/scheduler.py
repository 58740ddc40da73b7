"""Decides who holds KV blocks and what each step computes. It never touches a tensor."""

from bisect import insort
from dataclasses import dataclass, field

from kvrelay.core.block_keys import extend_keys
from kvrelay.core.config import BLOCK_SIZE, ModelConfig
from kvrelay.core.errors import OverloadedError
from kvrelay.engine.sequence import Goal, Sequence
from kvrelay.engine.settings import EngineSettings
from kvrelay.kv.allocator import BlockAllocator
from kvrelay.kv.pool import blocks_for

# Shorter prompts go first, but a prompt is overtaken only until this many times its own work
# has been done for others.
PATIENCE = 4


@dataclass
class Plan:
    """One step: positions to compute for each sequence, and at most one slice of image work.

    `sample` are the sequences that will have a last row to choose a token from.
    """

    work: list[tuple[Sequence, int]] = field(default_factory=list)
    sample: list[Sequence] = field(default_factory=list)
    encode: Sequence | None = None
    preempted: list[Sequence] = field(default_factory=list)


class Scheduler:
    """A sequence gets blocks for its whole prompt at once, or waits holding nothing."""

    def __init__(self, config: ModelConfig, blocks: int, settings: EngineSettings) -> None:
        self.allocator = BlockAllocator(blocks)
        self.waiting: list[Sequence] = []  # oldest first, as is `running`
        self.running: list[Sequence] = []
        self.capacity = settings.max_running + settings.max_waiting
        self._config = config
        self._settings = settings
        self._work_done = 0

    def add(self, sequence: Sequence) -> list[Sequence]:
        """Queue a sequence, and return all that are admitted as a result."""
        insort(self.waiting, sequence, key=_arrival)
        admitted = self.admit()
        if sequence in self.waiting and len(self.waiting) > self._settings.max_waiting:
            self.waiting.remove(sequence)
            raise OverloadedError(
                f"the worker is full: {len(self.running)} requests running, "
                f"{len(self.waiting)} waiting"
            )
        return admitted

    def admit(self) -> list[Sequence]:
        """Strictly in order of age, so that a long prompt is not starved of memory."""
        admitted = []
        while self.waiting and len(self.running) < self._settings.max_running:
            if not self._reserve(self.waiting[0]):
                break
            admitted.append(self.waiting.pop(0))
            insort(self.running, admitted[-1], key=_arrival)
        return admitted

    def remove(self, sequence: Sequence) -> None:
        """Take back whatever the sequence holds. Safe to repeat."""
        for queue in (self.waiting, self.running):
            if sequence in queue:
                queue.remove(sequence)
        self.allocator.release(sequence.cross_blocks + sequence.blocks)
        sequence.blocks, sequence.cross_blocks = [], []

    def hand_over(self, old: Sequence, new: Sequence, keep: int) -> None:
        """Put `new` in the place of `old`, with the KV of its first `keep` positions.

        Only for an engine with no prefix cache, since `new` may overwrite a block's later part.
        """
        if not keep:
            self.remove(old)
            self.add(new)
            return
        kept = blocks_for(keep)
        new.blocks, old.blocks = old.blocks[:kept], old.blocks[kept:]
        new.cross_blocks, old.cross_blocks = old.cross_blocks, []
        new.filled = keep
        self.remove(old)
        insort(self.running, new, key=_arrival)

    def schedule(self) -> Plan:
        """One position for every sequence that is decoding, and a chunk of prompts beside them."""
        plan = Plan()
        prompts = []
        for sequence in list(self.running):
            if sequence.goal is Goal.HOLD or sequence.paused or not sequence.unfilled:
                continue
            if not self._grow(sequence, plan.preempted):
                continue
            if sequence.unfilled == 1 and not sequence.needs_images:
                plan.work.append((sequence, 1))
            else:
                prompts.append(sequence)
        self._plan_prompts(plan, sorted(prompts, key=lambda sequence: sequence.turn))
        completed = {sequence for sequence, count in plan.work if count == sequence.unfilled}
        plan.sample = [
            sequence
            for sequence in self.running
            if sequence.goal is Goal.GENERATE
            and (sequence in completed or sequence.hidden is not None)
        ]
        return plan

    def mark_filled(self, sequence: Sequence, filled: int) -> None:
        """Record positions whose KV is right, and offer their full blocks to later prompts."""
        sequence.filled = filled
        full = filled // BLOCK_SIZE
        if self._settings.prefix_cache and full > sequence.indexed:
            keys = self._keys(sequence)
            for index in range(sequence.indexed, full):
                self.allocator.index.add(keys[index], sequence.blocks[index])
            sequence.indexed = full

    def cost(self, sequence: Sequence) -> int:
        """The work left on a prompt, in positions. A vision patch costs about as much as one."""
        vision = self._config.vision
        if vision is None or not sequence.needs_images:
            return sequence.unfilled
        tiles = sum(len(sequence.job.prompt.images[i].spans) for i in sequence.pending_images)
        return sequence.unfilled + tiles * (vision.tile_size // vision.patch_size) ** 2

    def _plan_prompts(self, plan: Plan, prompts: list[Sequence]) -> None:
        chunk = self._settings.chunk_size
        # Decoding rows share the chunk, so that the batch still fits one call of a program.
        budget = max(chunk - len(plan.work), (chunk + 1) // 2)
        for rank, sequence in enumerate(prompts):
            if sequence.needs_images:
                if rank == 0:
                    plan.encode = sequence
                    self._work_done += chunk
                return
            count = min(sequence.unfilled, budget)
            plan.work.append((sequence, count))
            self._work_done += count
            if not (budget := budget - count):
                return

    def _reserve(self, sequence: Sequence) -> bool:
        hits: list[int] = []
        if self._settings.prefix_cache:
            # One position is always left to compute, since sampling needs its hidden row.
            usable = (sequence.length - 1) // BLOCK_SIZE
            hits = self.allocator.index.match(self._keys(sequence)[:usable])
        own = blocks_for(sequence.length)
        fresh = own - len(hits) + sequence.cross_block_count
        if not self.allocator.can_allocate(fresh, hits):
            return False
        blocks = self.allocator.allocate(fresh, hits)
        sequence.blocks, sequence.cross_blocks = blocks[:own], blocks[own:]
        sequence.indexed = len(hits)
        sequence.cached = sequence.filled = len(hits) * BLOCK_SIZE
        sequence.turn = self._work_done + PATIENCE * self.cost(sequence)
        return True

    def _grow(self, sequence: Sequence, preempted: list[Sequence]) -> bool:
        """Make room for every token, at the cost of the youngest sequences, itself included."""
        missing = blocks_for(sequence.length) - len(sequence.blocks)
        while missing > 0 and sequence not in preempted:
            if self.allocator.can_allocate(missing):
                sequence.blocks += self.allocator.allocate(missing)
                break
            # The blocks of a prefill are being read from another thread, and are soon free anyway.
            victims = (
                s for s in reversed(self.running) if s is sequence or s.goal is not Goal.PREFILL
            )
            preempted.append(next(victims))
            self.remove(preempted[-1])
        return sequence not in preempted

    def _keys(self, sequence: Sequence) -> list[bytes]:
        extend_keys(sequence.block_keys, sequence.token_ids, sequence.job.prompt, self._config)
        return sequence.block_keys


def _arrival(sequence: Sequence) -> float:
    return sequence.arrival
