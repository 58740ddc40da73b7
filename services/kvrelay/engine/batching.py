"""Divides one step's rows among the running sequences, fairly among their callers.

Each answer gets one row, and prompts fill the rest of a chunk (chunked prefill, as in Sarathi).
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from kvrelay.core.cache_layout import KVDType
from kvrelay.core.config import ModelConfig, TextConfig
from kvrelay.core.fairness import is_key
from kvrelay.engine.cache.manager import CacheManager
from kvrelay.engine.sequence import Sequence, SequenceStatus
from kvrelay.engine.settings import EngineSettings

# Shorter prompts go first. Once younger ones have done this many times a prompt's own work ahead
# of it, it gets two parts in three of all further work.
_PATIENCE = 4
_MAX_READING = 4  # image files that are read at one time
_READING_SECONDS = 1.0
_CROWD_SIZE = 4  # times `spare_rows`: a key with that many more requests than another is a crowd
# Beside another key, a crowd's prompts get this part of a chunk. Its images get this part of the
# steps, as do its prompts while its answers wait for rows.
_CROWD_PART = 16
_GREAT_DEPTH = 65_536  # past it chunks shrink in step with depth, or one would pass for a hang

# How many multiply-adds of a matmul take as long as one of attention.
_ATTENTION_SLOWNESS = {KVDType.INT8: 1, KVDType.FLOAT16: 3}
_RANKING_COST = 1024  # of normalizing and ranking one logit, in int8 multiply-adds
_LEAST_EVEN_DEPTH = 1024  # for any model small enough to have less, a step is short anyway


@dataclass
class SchedulerOutput:
    """What one step does."""

    work: list[tuple[Sequence, int]] = field(default_factory=list)  # and how many positions
    sample: list[Sequence] = field(default_factory=list)  # those that then get a token
    encode: Sequence | None = None  # whose images get a slice of the vision tower's work
    preempted: list[Sequence] = field(default_factory=list)
    spare_rows: int = 0  # that drafts may add, in a step that only continues answers
    low: bool = False  # whether all of its work has low priority


class Batcher:
    """Of prompts that begin alike, whichever has its turn computes their next block.

    The others take that block from the cache, so none depends on another's fate.
    """

    def __init__(
        self,
        config: ModelConfig,
        cache: CacheManager,
        settings: EngineSettings,
        clock: Callable[[], float],
    ) -> None:
        self._vision, self._cache, self._settings = config.vision, cache, settings
        self._prompt_chunk = settings.prompt_chunk(config.text)
        self._even_depth = _even_depth(config.text, cache.layout.dtype)
        self._scoring_cost = _scoring_cost(config.text)
        self._clock = clock
        self._steps = 0

    def reset_patience(self, sequence: Sequence) -> None:
        """Call this when a sequence has got its blocks."""
        sequence.patience = _PATIENCE * self.cost(sequence)

    def cost(self, sequence: Sequence) -> int:
        """The work left on a prompt, in positions. A vision patch costs about as much as one."""
        vision, text = self._vision, self._work(sequence, sequence.num_uncomputed_tokens)
        if vision is None or not sequence.needs_images:
            return text
        pending = (sequence.job.prompt.images[index] for index in sequence.pending_images)
        return text + sum(vision.patches_in(s.length) for image in pending for s in image.spans)

    def batch(
        self, ready: list[Sequence], running: list[Sequence], waiting: list[Sequence]
    ) -> SchedulerOutput:
        """`ready` are the running sequences that have positions to compute, and blocks for them."""
        self._steps += 1
        output = SchedulerOutput()
        decoding: list[Sequence] = []
        prompts: list[Sequence] = []
        for sequence in ready:
            if sequence.num_uncomputed_tokens > 1:
                self._cache.catch_up(sequence)
                if not self._cache.max_chunk(sequence):
                    continue  # its window has moved past its blocks; the next step finds more
            is_decoding = sequence.num_uncomputed_tokens == 1 and not sequence.needs_images
            (decoding if is_decoding else prompts).append(sequence)
        self._divide(output, decoding, prompts, running, waiting)
        completed = {s for s, count in output.work if count == s.num_uncomputed_tokens}
        output.sample = [
            sequence
            for sequence in running
            if sequence.status is SequenceStatus.GENERATING
            and (sequence in completed or sequence.hidden is not None)
        ]
        if (
            not prompts
            and output.sample
            and output.sample == [s for s, _ in output.work if s.sampler]
        ):
            output.spare_rows = self._spare_rows(decoding)
        return output

    def _divide(
        self,
        output: SchedulerOutput,
        decoding: list[Sequence],
        prompts: list[Sequence],
        running: list[Sequence],
        waiting: list[Sequence],
    ) -> None:
        """A key with a crowd of requests gets a small part of each step that it shares."""
        chunk, spare_rows = self._settings.chunk_size, self._settings.spare_rows
        crowds = _crowding_keys(decoding + prompts, waiting, _CROWD_SIZE * spare_rows)
        part = -(-chunk // _CROWD_PART)
        if crowds and all(sequence.caller in crowds for sequence in decoding):
            # The others have only prompts, which a longer step slows far less than an answer.
            decoding = sorted(decoding, key=lambda sequence: sequence.last_step)[:part]
            part *= 4
        for sequence in _decoding_turns(decoding, spare_rows // 4 if crowds else spare_rows):
            sequence.last_step = self._steps
            output.work.append((sequence, 1))
        if not prompts:
            return
        if not (crowds or any(map(_is_answering, running))):
            chunk = self._prompt_chunk
        # Decoding rows share the chunk, so that the batch still fits one call of a program.
        budget = max(chunk - len(output.work), (chunk + 1) // 2)
        theirs = [sequence for sequence in prompts if sequence.caller in crowds]
        if self._steps % _CROWD_PART:
            # A new answer of theirs would only join those that wait for a row.
            is_rationed = len(output.work) < len(decoding)
            theirs = [] if is_rationed else [s for s in theirs if not s.needs_images]
        may_read = not self._reads_enough_images(running)
        if theirs:
            budget = max(budget - part, 1)
            self._add_prompts(output, theirs, part, chunk, may_read)
        if not output.encode:
            others = [sequence for sequence in prompts if sequence.caller not in crowds]
            self._add_prompts(output, others, budget, chunk, may_read)

    def _add_prompts(
        self,
        output: SchedulerOutput,
        prompts: list[Sequence],
        budget: int,
        chunk: int,
        may_read: bool,
    ) -> None:
        """First one whose patience has run out, then each caller's shortest, then its next."""
        overdue = [sequence for sequence in prompts if sequence.patience < 0][:1]
        prompts = overdue + _by_turns(
            sorted((s for s in prompts if s not in overdue), key=self.cost)
        )
        if not may_read:
            prompts = [s for s in prompts if s.encoding or not s.needs_images]
        computing: set[bytes] = set()
        for rank, sequence in enumerate(self._cache.leaders(prompts)):
            if sequence.needs_images:
                if rank == 0:
                    sequence.began_images_at = sequence.began_images_at or self._clock()
                    output.encode = sequence
                    _charge(sequence, self._settings.chunk_size, prompts)
                    return
                continue
            # Part of a longer prompt would only delay the first token of those that end here.
            if rank and self._work(sequence, sequence.num_uncomputed_tokens) > budget:
                continue
            if (key := self._cache.next_key(sequence)) in computing:
                continue
            computing.update([key] if key else [])
            count = self._affordable(sequence, min(budget, self._longest_chunk(sequence, chunk)))
            count = min(count, self._cache.max_chunk(sequence), sequence.until_rope_switch)
            output.work.append((sequence, count))
            _charge(sequence, work := self._work(sequence, count), prompts)
            if (budget := budget - work) <= 0:
                return

    def _reads_enough_images(self, running: list[Sequence]) -> bool:
        """Tiles wait in memory for the tower. A file that is slow to read stops counting."""
        since = self._clock() - _READING_SECONDS
        return sum(bool(s.reading) and s.began_images_at > since for s in running) >= _MAX_READING

    def _spare_rows(self, decoding: list[Sequence]) -> int:
        """The rows that these answers leave for drafts, within the chunk and their fair turns."""
        rows = self._settings.chunk_size
        if len(decoding) > 1 and (fair := _fair_rows(decoding, self._settings.spare_rows)):
            rows = min(rows, fair)
        return rows - len(decoding)

    def _work(self, sequence: Sequence, count: int) -> int:
        """What a sequence's next positions cost, with the head's work on those that are scored."""
        return count + int(len(sequence.scoring_among(count)) * self._scoring_cost)

    def _affordable(self, sequence: Sequence, budget: int) -> int:
        """How many of a sequence's next positions `budget` pays for. At least one."""
        counts = range(1, min(sequence.num_uncomputed_tokens, budget) + 1)
        return bisect_right(counts, budget, key=lambda count: self._work(sequence, count)) or 1

    def _longest_chunk(self, sequence: Sequence, chunk: int) -> int:
        """Rows deep in a prompt cost several times more, and everyone waits for a step to end."""
        depth = sequence.num_computed_tokens
        cost = 1 + depth / self._even_depth
        parts = (4 if cost >= 3 else 2 if cost >= 2 else 1) * (1 + depth // _GREAT_DEPTH)
        return -(-chunk // parts)


def _is_answering(sequence: Sequence) -> bool:
    return sequence.status is SequenceStatus.GENERATING and sequence.num_uncomputed_tokens <= 1


def _fair_rows(decoding: list[Sequence], spare_rows: int) -> int | None:
    """Each caller gets as many rows as the one that wants fewest, and all share `spare_rows` more.

    A step takes longer with each row, so one caller's crowd would slow another's single answer.
    None, for a single caller, is no limit.
    """
    wanted = Counter(sequence.caller for sequence in decoding)
    return min(wanted.values()) * len(wanted) + spare_rows if len(wanted) > 1 else None


def _decoding_turns(decoding: list[Sequence], spare_rows: int) -> list[Sequence]:
    """The answers that get a row. Within a caller, those that have rested longest go first."""
    if len(decoding) < 2 or (rows := _fair_rows(decoding, spare_rows)) is None:
        return decoding
    chosen = set(_by_turns(sorted(decoding, key=lambda sequence: sequence.last_step))[:rows])
    return [sequence for sequence in decoding if sequence in chosen]


def _crowding_keys(ready: list[Sequence], waiting: list[Sequence], margin: int) -> set[str]:
    """The API keys in a step that have over `margin` more requests than another in it."""
    if len(keys := set(filter(is_key, {sequence.caller for sequence in ready}))) < 2:
        return set()
    counts = Counter(sequence.caller for sequence in ready + waiting)
    most = min(counts[key] for key in keys) + margin
    return {key for key in keys if counts[key] > most}


def _by_turns(sequences: list[Sequence]) -> list[Sequence]:
    """Round robin: every caller's first, then every caller's second, and so on."""
    seen: Counter[str] = Counter()
    turns = {}
    for sequence in sequences:
        turns[sequence] = seen[sequence.caller]
        seen[sequence.caller] += 1
    return sorted(sequences, key=turns.__getitem__)


def _charge(served: Sequence, work: int, prompts: list[Sequence]) -> None:
    """Take the work that `served` was given from the patience of the older prompts."""
    if served.patience < 0:
        served.patience += work // 2 + 1
    for sequence in prompts:
        if sequence.arrival < served.arrival:
            sequence.patience -= work


def _even_depth(text: TextConfig, dtype: KVDType) -> float:
    """The position at which a row's attention takes as long as its linear layers."""
    attention = 2 * text.query_channels * _ATTENTION_SLOWNESS[dtype]
    return max(sum(text.layer_weights) / attention, _LEAST_EVEN_DEPTH)


def _scoring_cost(text: TextConfig) -> float:
    """What scoring adds to a position, in positions: the head, and layers that others skip."""
    weights, usual = text.layer_weights, max((text.last_keeping_layer, *text.cross_layers)) + 1
    head = text.vocab_size * (text.hidden_size + _RANKING_COST)
    return (head + sum(weights[usual:])) / sum(weights[:usual])
