"""A runner's sequence in the engine that the workers use."""

from collections.abc import Iterator
from dataclasses import replace

from kvrelay.backends.loading import load_backend
from kvrelay.core import limits
from kvrelay.core.bundle import Bundle
from kvrelay.core.cache_layout import BLOCK_SIZE
from kvrelay.core.errors import KvrelayError
from kvrelay.core.job import Job, Token
from kvrelay.engine.capacity import pool_bytes, whole_layout
from kvrelay.engine.engine import Engine, Event
from kvrelay.engine.sequence import SequenceStatus
from kvrelay.engine.settings import EngineSettings
from kvrelay.models.kv_conversion import write_converted
from kvrelay.models.vision.tower import ImageFeatures
from kvrelay.runner.kv_file import KVState
from kvrelay.runner.session import BackendFactory, Session


class EngineSession(Session):
    """Without `kv_cache`, every token is computed from position 0. Images are encoded once."""

    def __init__(
        self,
        bundle: Bundle,
        context: int,
        backend: BackendFactory | None,
        settings: EngineSettings,
        kv_cache: bool,
    ) -> None:
        super().__init__()
        if bundle.config.text.cache.state_blocks and kv_cache:
            settings = replace(settings, prefix_cache=True)  # a state goes back by its snapshots
        else:
            # It overwrites positions when it goes back, so its blocks must not be shared.
            size = pool_bytes(bundle, context, limits.MAX_IMAGES, settings.kv_dtype)
            settings = replace(settings, kv_cache_bytes=size, prefix_cache=False)
        self.engine = Engine.load(bundle, settings, backend or load_backend)
        self.kv_cache = kv_cache
        self._features: dict[int, ImageFeatures] = {}
        self._is_in_a_step = False  # stays true if a step is interrupted

    def prefill(self, job: Job, reusable: int) -> Iterator[None]:
        self._begin(job, reusable if self.kv_cache else 0)
        self.sequence.status = SequenceStatus.PREFILLING
        while self.sequence.num_uncomputed_tokens:
            list(self._step())
            if not self.kv_cache and self.sequence.features:
                self._features = dict(self.sequence.features)
            yield

    def generate(self) -> Iterator[Token]:
        sequence = self.sequence
        sequence.status = SequenceStatus.GENERATING
        while sequence.status is SequenceStatus.GENERATING:
            for _, event in self._step():
                if isinstance(event, Token):
                    if not self.kv_cache:
                        sequence.num_computed_tokens, sequence.features = 0, dict(self._features)
                    yield event

    def state(self) -> KVState:
        """A copy of the sequence, which `prefill` has completed."""
        sequence, pool = self.sequence, self.engine.pool
        slots = self.engine.cache.handoff_slots(sequence, held=0)
        contents = {
            group.kind: pool.gather(index, sequence.block_tables[index], 0, len(own)).tobytes()
            for index, (group, own) in enumerate(zip(pool.layout.groups, slots, strict=True))
            if own
        }
        return KVState(
            sequence.job.prompt, self.engine.result(sequence), contents, pool.layout.dtype
        )

    def restore(self, state: KVState) -> None:
        """Replace the sequence. A state that does not fit is refused before anything changes."""
        engine, job = self.engine, Job(state.prompt)
        trial = engine.sequence(job)
        engine.check_result(trial, state.result)
        saved = whole_layout(engine.bundle, state.dtype)
        slots = list(map(len, engine.cache.handoff_slots(trial, held=0)))
        if saved.recurrent is not None:
            slots[saved.recurrent] = saved.state_blocks * BLOCK_SIZE
        pairs = zip(saved.groups, slots, strict=True)
        state.check_sizes({group.kind: count * group.slot_bytes for group, count in pairs})
        self._begin(job, reusable=0)
        for index, group in enumerate(saved.groups):
            data, table = state.contents.get(group.kind), self.sequence.block_tables[index]
            if data and saved.dtype is engine.layout.dtype:
                engine.pool.scatter(index, table, 0, data)
            elif data:
                kernel, gains = engine.decoder.attention, engine.decoder.key_gains
                write_converted(engine.pool, kernel, gains, saved, index, table, data)
        engine.accept(self.sequence, state.result)

    def _begin(self, job: Job, reusable: int) -> None:
        old, new = self.sequence, self.engine.sequence(job)
        crossing = new.cross_attention and (old.job.prompt.images or job.prompt.images)
        if crossing and old.job.prompt.images != job.prompt.images:
            reusable = 0  # under cross-attention even the text before an image depends on it
        keep = self._inherit(new, reusable)
        if crossing and keep and keep > job.prompt.images[-1].spans[0].start:
            new.images_ready, new.cross_mask = True, old.cross_mask
        has_state = self.engine.layout.state_blocks and old.block_tables
        if has_state and (keep < old.num_computed_tokens or self._is_in_a_step):
            # The state goes back by a hit, which must give no more than is to be kept.
            self.engine.scheduler.remove(old)
            self.engine.cache.forget_past(old, keep)
            keep, new.hidden = 0, None
        self.engine.scheduler.hand_over(old, new, keep)
        self.sequence, self._features, self._is_in_a_step = new, {}, False

    def _step(self) -> Iterator[Event]:
        self._is_in_a_step = True
        events = self.engine.step()
        self._is_in_a_step = False
        if events is None:
            raise RuntimeError("the engine is idle, though its one sequence is unfinished")
        for sequence, event in events:
            if isinstance(event, KvrelayError):
                raise event
            yield sequence, event
