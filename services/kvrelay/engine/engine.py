"""The engine that every runner and worker drives. A step is: schedule, draft, run, commit."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path

import numpy as np
import torch

from kvrelay.backends.loading import load_backend
from kvrelay.core.bundle import Bundle
from kvrelay.core.cache_layout import BLOCK_SIZE, blocks_for
from kvrelay.core.errors import (
    DamagedKVError,
    InvalidRequestError,
    KvrelayError,
    MismatchError,
    PreemptedError,
    shorten,
)
from kvrelay.core.fairness import Load
from kvrelay.core.job import Job, PrefillResult, Scores, Token
from kvrelay.core.prompt_settings import PromptSettings
from kvrelay.core.resources import usable_cores
from kvrelay.engine.adapters import opened_adapters
from kvrelay.engine.background import BackgroundTasks, request_fault
from kvrelay.engine.batching import SchedulerOutput
from kvrelay.engine.cache.manager import CacheManager
from kvrelay.engine.capacity import Footprint, choose_capacity, tile_slots
from kvrelay.engine.image_prefiller import ImagePrefiller
from kvrelay.engine.priority_lock import PriorityLock
from kvrelay.engine.scheduler import Scheduler
from kvrelay.engine.self_test import tested_arithmetic
from kvrelay.engine.sequence import Draft, Sequence, SequenceStatus, check_job
from kvrelay.engine.settings import EngineSettings
from kvrelay.engine.speculation.draft_model import DraftModel
from kvrelay.engine.speculation.speculator import Speculator
from kvrelay.engine.speculation.step_costs import MAX_ROWS
from kvrelay.engine.text_prefiller import TextPrefiller
from kvrelay.engine.token_generator import Rows, TokenGenerator, next_logits, score_rows
from kvrelay.grammar.cache import GrammarCache
from kvrelay.grammar.channels import channels_of
from kvrelay.kernels.memory import collapse_resident_memory
from kvrelay.kernels.stages import Interrupt, InterruptError
from kvrelay.kv.pool import KVPool
from kvrelay.models.backend import Backend
from kvrelay.models.batch import BatchSegment
from kvrelay.models.decoder import Decoder
from kvrelay.tokenizer.tokenizer import Tokenizer, require_same_tokens

# What a step did for a sequence: a prefill's count of computed positions, scores, a token, its end.
Event = tuple[Sequence, int | Scores | Token | KvrelayError]

# A step waits for its constrained tokens for a share of its own time, and for what sampling each
# would take on this thread anyway. Then it goes on without those that are late.
_MASK_GRACE = 0.25
_SAMPLING_SECONDS = 0.001


@dataclass(kw_only=True)
class Counters:
    prompt_positions: int = 0
    generated_tokens: int = 0
    preemptions: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0


@dataclass(kw_only=True)
class EngineStatus(Counters):
    """An engine's counters since the start, and its gauges. `active` includes `waiting`."""

    cached_positions: int
    images_encoded: int
    active: int
    waiting: int
    blocks_in_use: int
    blocks_cached: int
    blocks_total: int
    pending_positions: int


@dataclass
class Outputs:
    """What running a plan gave: logits for each sequence to sample, scores, an image's fault."""

    logits: list[Rows]
    scores: dict[Sequence, Scores | KvrelayError]  # with the faults of sequences that failed alone
    image_fault: KvrelayError | None = None


class Engine:
    """Not thread-safe. Add a sequence to `scheduler`, set its status, and call `step`."""

    def __init__(self, bundle: Bundle, backend: Backend, settings: EngineSettings) -> None:
        config, settings = bundle.config, settings.for_bundle(bundle)
        self.bundle = bundle
        self.counters = Counters()
        self.plan = SchedulerOutput()  # of the step under way
        self.interrupt = Interrupt()  # while it is set, a step of low priority is given up
        capacity = choose_capacity(bundle, settings)
        self.context, self._chunk_size = capacity.context, settings.chunk_size
        self.layout = Footprint(config, settings).layout
        self.pool = KVPool(self.layout, capacity.blocks)
        self.cache = CacheManager(
            *(config, capacity.blocks, settings, self.pool.copy),
            usual_blocks=capacity.usual_blocks,
            message_ends=_message_ends(bundle) if self.layout.needs_checkpoints else (),
        )
        self.scheduler = Scheduler(config, self.cache, settings)
        self.priority_lock = PriorityLock(settings.priority_lock)
        self.adapters, threads = settings.adapters, settings.threads or usable_cores()
        with opened_adapters(self.adapters, bundle) as adapters:
            self.decoder = Decoder(config, backend, self.pool, threads, adapters)
        self.background = BackgroundTasks()
        self.images = ImagePrefiller(
            bundle, backend, self.decoder, settings.prefix_cache, self.background
        )
        self.text = TextPrefiller(config.text, self.layout, self.decoder, self.images)
        self.tokens = TokenGenerator(lambda: self.grammars, self.context)
        self.arithmetic = tested_arithmetic(bundle, backend, self.layout.dtype)
        self.numerics = self.arithmetic.numerics
        self.speculator: Speculator | None = None
        # Elsewhere a draft's rows would round the others differently, and so change tokens.
        if settings.speculate and bundle.is_batch_invariant:
            drafting = _draft_model(bundle, settings)
            self.speculator = Speculator(config.text, self.cache, self.context, drafting)

    @cached_property
    def grammars(self) -> GrammarCache:
        """Loaded on demand: a tokenizer is tens of megabytes, and only constraints need it."""
        tokenizer = Tokenizer.load(self.bundle.prompt_folder)
        return GrammarCache(tokenizer, self.bundle.config.text.vocab_size)

    @classmethod
    def load(
        cls,
        bundle: Bundle,
        settings: EngineSettings | None = None,
        backend: Callable[[Bundle, int], Backend] = load_backend,
    ) -> "Engine":
        """Verify the bundle, load it (by default on its own backend) and warm it up."""
        settings = settings or EngineSettings()
        choose_capacity(bundle, settings)  # refuse a small pool before the slow part
        bundle.verify()
        engine = cls(bundle, backend(bundle, settings.threads or usable_cores()), settings)
        unused = iter(range(engine.pool.blocks))
        tables = [list(islice(unused, size)) for size in engine.cache.footprint.by_group(2, 0)]
        engine.decoder.logits(engine.decoder.forward([BatchSegment([0, 0], 0, tables)]))
        collapse_resident_memory()
        return engine

    def sequence(self, job: Job, age: float = 0.0, caller: str = "") -> Sequence:
        """Check a job and make its sequence. Any thread may call this."""
        config = self.bundle.config
        if not self.decoder.has_adapter(job.prompt.adapter):
            raise MismatchError(
                f"the worker does not hold the adapter {shorten(job.prompt.adapter)}"
            )
        check_job(job, config, self.context, self.decoder.embedding_rows)
        longest = min(len(job.prompt) + job.max_tokens, self.context)
        needed = self.cache.footprint.blocks(longest, len(job.prompt.images))
        if needed > self.pool.blocks:
            raise InvalidRequestError(
                f"the request needs {needed} KV blocks and the pool has {self.pool.blocks}; "
                "send fewer images, lower max_tokens or raise --kv-cache-size"
            )
        arrival, has_cross = time.monotonic() - age, bool(config.text.cross_layers)
        return Sequence(job, arrival, caller, config.text.rope_switch, has_cross)

    def step(self, *, isolate: bool = False) -> list[Event] | None:
        """Do one batch of work, or return None if there is none.

        With `isolate`, a forward pass that raises fails only the sequences that make it raise.
        """
        may_run_low = self.priority_lock.may_run_low(not self.scheduler.serves_low)
        self.plan = plan = self.scheduler.schedule(may_run_low)
        drafting = self.speculator.draft(plan) if self.speculator else []
        started = time.perf_counter()
        try:
            outputs = self._run(plan, isolate)
        except InterruptError:  # nothing is committed, so a later step computes the same rows
            events = self.preemption_events(plan.preempted)
            for sequence in drafting:
                sequence.draft = Draft()
        else:
            seconds = time.perf_counter() - started
            if self.speculator:
                self.speculator.measure(seconds)
            events = self._commit(plan, outputs) + self._commit_constrained(_MASK_GRACE * seconds)
        for sequence in drafting:
            self.cache.free_lookahead(sequence)
        self.plan = SchedulerOutput()
        return events if events or plan.work or plan.encode else None

    def status(self) -> EngineStatus:
        """Any thread may call this."""
        held, allocator = self.scheduler.waiting + self.scheduler.running, self.cache.allocator
        return EngineStatus(
            **vars(self.counters),
            cached_positions=self.cache.cached_positions,
            images_encoded=self.images.images_encoded,
            active=len(held),
            waiting=len(self.scheduler.waiting),
            blocks_in_use=allocator.in_use,
            blocks_cached=allocator.cached,
            blocks_total=allocator.total,
            pending_positions=_pending_positions(self.scheduler, held),
        )

    def low_load(self) -> Load:
        """The part of its status that has low priority. Any thread may call this."""
        waiting = [sequence for sequence in self.scheduler.waiting if sequence.low]
        held = waiting + [sequence for sequence in self.scheduler.running if sequence.low]
        return Load(len(held), len(waiting), _pending_positions(self.scheduler, held))

    @contextmanager
    def hold(self, job: Job) -> Iterator[Sequence]:
        """A sequence with its blocks, for a caller that has the engine to itself."""
        sequence = self.sequence(job)
        try:
            if sequence not in self.scheduler.add(sequence):
                raise InvalidRequestError("other sequences hold the KV blocks that this one needs")
            yield sequence
        finally:
            self.scheduler.remove(sequence)

    def generate(self, job: Job) -> Iterator[Token]:
        """Run one job to its end, for a caller that has the engine to itself."""
        with self.hold(job) as sequence:
            sequence.status = SequenceStatus.GENERATING
            while (events := self.step()) is not None:
                for _, event in events:
                    if isinstance(event, KvrelayError):
                        raise event
                    if isinstance(event, Token):
                        yield event

    def result(self, sequence: Sequence) -> PrefillResult:
        """What decoding needs, beside the KV, of a sequence whose prefill is complete."""
        if sequence.hidden is None:
            raise RuntimeError("the sequence has not been prefilled")
        return PrefillResult(
            sequence.num_computed_tokens, sequence.hidden.numpy().tobytes(), sequence.cross_mask
        )

    def check_result(self, sequence: Sequence, result: PrefillResult) -> None:
        config = self.bundle.config
        slots = tile_slots(config, len(sequence.job.prompt.images))
        for name, actual, expected in (
            ("positions", result.start_pos, sequence.length),
            ("bytes in its hidden row", len(result.hidden), 4 * config.text.hidden_size),
            ("entries in its cross-attention mask", len(result.cross_mask), slots),
        ):
            if actual != expected:
                raise DamagedKVError(f"the handoff has {actual} {name}, not {expected}")

    def accept(self, sequence: Sequence, result: PrefillResult) -> None:
        """Take over a prefill that was done elsewhere, once its KV is written and checked."""
        sequence.hidden = torch.tensor(np.frombuffer(result.hidden, np.float32))[None]
        sequence.cross_mask = result.cross_mask
        sequence.images_ready = True
        self.cache.mark_computed(sequence, result.start_pos)

    def preemption_events(self, preempted: list[Sequence]) -> list[Event]:
        self.counters.preemptions += len(preempted)
        cause = "the KV pool is full, and another request needs its blocks"
        return [(sequence, PreemptedError(cause)) for sequence in preempted]

    def _run(self, plan: SchedulerOutput, isolate: bool) -> Outputs:
        """All of a step's model work. It writes KV and rows, which do not count as done yet."""
        faults: dict[Sequence, KvrelayError] = {}
        # KV can be written twice, but a recurrent state that has moved on cannot go back.
        can_repeat = plan.low and not self.layout.state_blocks
        try:
            with self.interrupt.allowed() if can_repeat else nullcontext():
                scoring = self.text.fill(plan.work) if plan.work else {}
        except Exception as error:
            if isinstance(error, InterruptError) or not isolate:
                raise
            scoring, faults = self.text.fill_apart(plan.work)
            plan.work = [(s, count) for s, count in plan.work if s not in faults]
            plan.sample = [s for s in plan.sample if s not in faults]
        scores = {each: score_rows(self.decoder, each, rows) for each, rows in scoring.items()}
        outputs = Outputs(next_logits(self.decoder, plan.sample), scores | faults)
        if plan.encode:
            try:
                self.images.advance(plan.encode)
            except Exception as error:
                outputs.image_fault = request_fault(error, "encoding an image")
        return outputs

    def _commit(self, plan: SchedulerOutput, outputs: Outputs) -> list[Event]:
        """Only here do positions count as computed, blocks enter the cache and answers grow."""
        events = self.preemption_events(plan.preempted)
        for sequence, count in plan.work:
            if sequence.sampler is None:
                self.counters.prompt_positions += count
            self.cache.mark_computed(sequence, sequence.num_computed_tokens + count)
            self.scheduler.charge(sequence, count)
        if plan.encode:
            self.scheduler.charge(plan.encode, self._chunk_size)
        for sequence, scores in outputs.scores.items():
            if isinstance(scores, KvrelayError):
                sequence.status = SequenceStatus.IDLE
            events.append((sequence, scores))
        events += [
            (s, s.num_computed_tokens)
            for s, _ in plan.work
            if s.status is SequenceStatus.PREFILLING
        ]
        look_ahead = self.speculator is not None and len(plan.sample) < MAX_ROWS
        for sequence, logits in zip(plan.sample, outputs.logits, strict=True):
            if sequence.job.guided:
                self.tokens.start_commit(sequence, logits, self.background, look_ahead)
            else:
                events += self._counted(sequence, self.tokens.commit(sequence, logits))
        if plan.encode and outputs.image_fault:
            plan.encode.status, plan.encode.encoding = SequenceStatus.IDLE, None
            events.append((plan.encode, outputs.image_fault))
        return events

    def _commit_constrained(self, grace: float) -> list[Event]:
        """Collect the tokens chosen under grammars. A late one sits out steps until it comes."""
        tasks = {s: s.choosing for s in self.scheduler.running if s.choosing}
        if quick := {e: s for s, e in tasks.items() if not s.has_slow_masks}:
            rows = sum(1 + len(sequence.draft.tokens) for sequence in quick.values())
            wait(quick, grace + rows * _SAMPLING_SECONDS)
        done = [sequence for sequence, task in tasks.items() if task.done()]
        return [event for s in done for event in self._counted(s, self.tokens.end_commit(s))]

    def _counted(self, sequence: Sequence, results: list[Token | KvrelayError]) -> list[Event]:
        for result in results:
            if isinstance(result, Token):
                self.counters.generated_tokens += 1
                self.counters.drafted_tokens += result.draft_result.drafted
                self.counters.accepted_tokens += result.draft_result.accepted
            else:
                sequence.status = SequenceStatus.IDLE
        if len(results) > 1:
            self.scheduler.charge(sequence, len(results) - 1)
            self._commit_draft(sequence, self.cache.num_stored_tokens(sequence))
        sequence.replay_inputs = None
        return [(sequence, result) for result in results]

    def _commit_draft(self, sequence: Sequence, stop: int) -> None:
        """Count a draft's accepted tokens, block by block, so that a state can be snapshotted."""
        first = sequence.num_computed_tokens
        while (start := sequence.num_computed_tokens) < stop:
            end = min(stop, start + BLOCK_SIZE - start % BLOCK_SIZE)
            if sequence.replay_inputs is not None and self.layout.recurrent is not None:
                rows = sequence.replay_inputs[:, start - first : end - first]
                self.decoder.replay(sequence.block_tables[self.layout.recurrent], rows)
            self.cache.mark_computed(sequence, end)


def _message_ends(bundle: Bundle) -> frozenset[int]:
    """With channels, a message has an end of its own, which is no EOS token."""
    settings = PromptSettings.read(bundle.prompt_folder)
    ends, specials = frozenset(settings.tokenizer.eos_ids), settings.tokenizer.specials
    channels = channels_of(settings.chat.template) if settings.chat else None
    return ends | {specials[channels.end]} if channels and channels.end in specials else ends


def _draft_model(target: Bundle, settings: EngineSettings) -> DraftModel | None:
    if settings.draft_model is None:
        return None
    draft = Bundle.open(Path(settings.draft_model))
    require_same_tokens(target, draft)
    draft.verify()
    threads = settings.threads or usable_cores()
    return DraftModel(draft, load_backend(draft, threads), target.config.text.vocab_size, threads)


def _pending_positions(scheduler: Scheduler, held: list[Sequence]) -> int:
    """The work left on all prompts. A block that several of them lack counts once."""
    prompts = [sequence for sequence in held if sequence.sampler is None]
    lacking = [key for s in prompts for key in s.block_keys[blocks_for(s.num_computed_tokens) :]]
    repeated = (len(lacking) - len(set(lacking))) * BLOCK_SIZE
    return max(sum(map(scheduler.batcher.cost, prompts)) - repeated, 0)
