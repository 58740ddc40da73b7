"""Samples the next token of each sequence whose positions are all filled."""

from collections.abc import Callable
from typing import Protocol

import torch

from kvrelay.core.errors import KvrelayError
from kvrelay.core.job import FinishReason, Logprobs, Token
from kvrelay.engine.errands import Errands
from kvrelay.engine.request_faults import request_fault
from kvrelay.engine.sampler import Row, Sampler, logprobs_of
from kvrelay.engine.sequence import Goal, Sequence
from kvrelay.prompt.grammar.grammars import Grammars

Choice = tuple[int, Logprobs | None]


class Head(Protocol):
    """The last step of a decoder."""

    def logits(self, hidden: torch.Tensor) -> torch.Tensor: ...


class TokenGenerator:
    def __init__(self, decoder: Head, grammars: Callable[[], Grammars], context: int) -> None:
        self._decoder = decoder
        self._grammars = grammars
        self._context = context

    def generate(self, sequences: list[Sequence]) -> list[Token | KvrelayError]:
        """Append one token to each. A row that fails gives its error and spares the others."""
        return [self.commit(*pair) for pair in zip(sequences, self.logits(sequences), strict=True)]

    def logits(self, sequences: list[Sequence]) -> list[Row]:
        """Each sequence's row, from one call of the head. No sequence changes."""
        if not sequences:
            return []
        hidden = torch.cat([s.hidden for s in sequences if s.hidden is not None])
        return list(self._decoder.logits(hidden).numpy())

    def commit(self, sequence: Sequence, logits: Row) -> Token | KvrelayError:
        """Choose a token and append it. Only here do penalties and the grammar move on."""
        return self._append(sequence, lambda: self._choose(sequence, logits))

    def start_commit(self, sequence: Sequence, logits: Row, errands: Errands) -> None:
        """`commit` as an errand, for a guided answer. Call `end_commit` once `choosing` is done."""
        slow = sequence.has_slow_masks
        spent = sequence.sampler.seconds / (sequence.generated or 1) if sequence.sampler else 0
        sequence.hidden = None
        sequence.choosing = errands.start(
            "slow masks" if slow else "masks", spent, lambda: self._choose(sequence, logits)
        )

    def end_commit(self, sequence: Sequence) -> Token | KvrelayError:
        choosing, sequence.choosing = sequence.choosing, None
        assert choosing is not None
        return self._append(sequence, choosing.result)

    def _choose(self, sequence: Sequence, logits: Row) -> Choice:
        """Touches nothing of the sequence but its sampler, so it may run on another thread."""
        job = sequence.job
        if sequence.sampler is None:
            guide = self._grammars().guide(job, sequence.grammars) if job.guided else None
            sequence.sampler = Sampler(job, len(logits), guide)
        token = sequence.sampler.sample(logits)
        return token, None if job.logprobs is None else logprobs_of(logits, token, job.logprobs)

    def _append(self, sequence: Sequence, choose: Callable[[], Choice]) -> Token | KvrelayError:
        try:
            token, logprobs = choose()
        except Exception as error:
            return request_fault(error, "sampling")
        sequence.token_ids.append(token)
        sequence.hidden = None

        job, reason = sequence.job, None
        if sequence.sampler and sequence.sampler.finished:
            reason = FinishReason.STOP
        elif sequence.generated >= job.max_tokens or sequence.length >= self._context:
            reason = FinishReason.LENGTH
        if reason:
            sequence.goal = Goal.HOLD
        return Token(token, reason, logprobs)
