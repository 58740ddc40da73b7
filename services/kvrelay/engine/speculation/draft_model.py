"""Guesses with a draft model: a small model that has the same tokenizer."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate, pairwise

import numpy as np

from kvrelay.core.bundle import Bundle
from kvrelay.core.cache_layout import blocks_for
from kvrelay.engine.capacity import draft_capacity, whole_layout
from kvrelay.engine.sampler import Row
from kvrelay.engine.sequence import Sequence
from kvrelay.engine.speculation.drafters import Guess
from kvrelay.engine.speculation.expert_reads import ExpertReads
from kvrelay.engine.speculation.step_costs import Timing
from kvrelay.kv.pool import KVPool
from kvrelay.models.backend import Backend
from kvrelay.models.batch import BatchSegment
from kvrelay.models.decoder import Decoder

_CHUNK = 128  # the most positions that it catches up on in one step
_POSITIONS_A_TOKEN = 8  # as many as it is worth catching up on, for each token still to come
# The small model's own probability for a token, and the prior of a guess that has at least that.
_PRIORS = ((0.9, 0.96), (0.7, 0.84), (0.5, 0.7), (0.3, 0.48), (0.0, 0.28))


@dataclass
class _Slot:
    """The KV of `tokens`, which are one answer's from position `start` on, and then guesses.

    A recurrent `state` takes no guess, since it could not give one up. Those move a copy.
    """

    blocks: range
    state: range
    guessed_state: range
    owner: "ModelDrafter | None" = None
    start: int = 0
    tokens: list[int] = field(default_factory=list)
    certain: int = 0  # how many of them are no guesses


class DraftModel:
    """A small decoder whose pool is a few slots, each for one answer's last `window` tokens.

    Nothing is given back: a new answer takes the slot that has gone unused for longest.
    """

    def __init__(self, bundle: Bundle, backend: Backend, vocab_size: int, threads: int) -> None:
        self.window, slots = draft_capacity(bundle)
        self.reads = ExpertReads(bundle.config.text)
        self.timing = Timing(self.reads)  # of one guess, from one row
        layout = whole_layout(bundle)
        state = layout.state_blocks
        edges = list(accumulate([blocks_for(self.window), state, state] * slots, initial=0))
        parts = [range(*pair) for pair in pairwise(edges)]
        self.slots = list(map(_Slot, parts[0::3], parts[1::3], parts[2::3]))
        self._pool = KVPool(layout, edges[-1])
        self._decoder = Decoder(bundle.config, backend, self._pool, threads)
        self._vocab_size = vocab_size
        self._long_rope = self.window > bundle.config.text.rope_switch

    def slot_of(self, owner: "ModelDrafter") -> _Slot:
        slot = next((each for each in self.slots if each.owner is owner), self.slots[0])
        self.slots.remove(slot)
        self.slots.append(slot)
        if slot.owner is not owner:
            slot.owner, slot.start, slot.tokens, slot.certain = owner, 0, [], 0
        return slot

    def fill(self, slot: _Slot, tokens: list[int]) -> None:
        self._decoder.forward([self._segment(slot, tokens, outputs=0)])

    def logits(self, slot: _Slot, tokens: list[int]) -> Row:
        """Add the tokens, and give the last one's logits over the large model's vocabulary."""
        hidden = self._decoder.forward([self._segment(slot, tokens, outputs=1)])
        own = self._decoder.logits(hidden).numpy()[0, : self._vocab_size]
        return np.concatenate([own, np.full(self._vocab_size - len(own), -np.inf, np.float32)])

    def _segment(self, slot: _Slot, tokens: list[int], outputs: int) -> BatchSegment:
        """The draft model sees an image as its placeholder tokens, or as token 0 if it has none."""
        rows, start = self._decoder.embedding_rows, len(slot.tokens)
        slot.tokens += tokens
        if start == slot.certain:
            for source, target in zip(slot.state, slot.guessed_state, strict=True):
                self._pool.copy(source, target)
        state = slot.state if start < slot.certain else slot.guessed_state
        known = [each if each < rows else 0 for each in tokens]
        return BatchSegment(known, start, [slot.blocks, state], outputs, long_rope=self._long_rope)


class ModelDrafter:
    """Samples as the answer itself does, with the same noise."""

    def __init__(self, model: DraftModel) -> None:
        self._model = model

    def guesses(self, sequence: Sequence) -> Iterator[Guess]:
        model, slot = self._model, self._model.slot_of(self)
        unseen = self._catch_up(slot, sequence)
        ahead = 0
        while unseen and sequence.sampler and len(slot.tokens) + len(unseen) <= model.window:
            started = time.perf_counter()
            logits = model.logits(slot, unseen)
            if not np.isfinite(logits.max()):
                return
            token, probability = sequence.sampler.guess(logits, ahead)
            if len(unseen) <= 2:
                growth = model.reads.growth(1, len(unseen) - 1)
                model.timing.add((time.perf_counter() - started) / (1 + growth))
            yield Guess(token, next(prior for least, prior in _PRIORS if probability >= least))
            unseen, ahead = [token], ahead + 1

    def _catch_up(self, slot: _Slot, sequence: Sequence) -> list[int]:
        """The tokens that the next pass must add, or none while too many are missing for that."""
        _drop_wrong_guesses(slot, sequence.token_ids)
        window = self._model.window
        # Positions count from the slot's start, so moving it means computing them all again.
        if sequence.length - slot.start >= (window if slot.tokens else window // 2):
            slot.start, slot.tokens = sequence.length - window // 2, []
        unseen = sequence.token_ids[slot.start + len(slot.tokens) :]
        slot.certain = len(slot.tokens)
        if len(unseen) <= _CHUNK:
            slot.certain += len(unseen)
            return unseen
        if len(unseen) <= _POSITIONS_A_TOKEN * (sequence.job.max_tokens - sequence.generated):
            slot.certain += _CHUNK
            self._model.fill(slot, unseen[:_CHUNK])
        return []


def _drop_wrong_guesses(slot: _Slot, token_ids: list[int]) -> None:
    """Cut a slot back to the tokens that the answer has, less the last, whose logits are needed.

    With a recurrent state, right guesses go as well, and all must if that has gone too far.
    """
    most = min(len(slot.tokens), len(token_ids) - slot.start - 1)
    kept = min(slot.certain, most)
    if slot.state:
        kept = kept if kept == min(slot.certain, len(slot.tokens)) else 0
    else:
        while kept < most and slot.tokens[kept] == token_ids[slot.start + kept]:
            kept += 1
    del slot.tokens[kept:]
