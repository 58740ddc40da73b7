"""Samples the next token of each sequence whose positions are all filled."""

from collections.abc import Callable
from typing import Protocol

import torch

from kvrelay.core.errors import KvrelayError
from kvrelay.core.job import FinishReason, Token
from kvrelay.engine.request_faults import request_fault
from kvrelay.engine.sampler import Row, Sampler, logprobs_of
from kvrelay.engine.sequence import Goal, Sequence
from kvrelay.prompt.grammar.matcher import Grammars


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
        try:
            return self._next_token(sequence, logits)
        except Exception as error:
            return request_fault(error, "sampling")

    def _next_token(self, sequence: Sequence, logits: Row) -> Token:
        job = sequence.job
        if sequence.sampler is None:
            matcher = self._grammars().matcher(job.constraint) if job.constraint else None
            sequence.sampler = Sampler(job, len(logits), matcher)
        token = sequence.sampler.sample(logits)
        sequence.token_ids.append(token)
        sequence.hidden = None

        reason = None
        if token in job.stop_token_ids or sequence.sampler.finished:
            reason = FinishReason.STOP
        elif sequence.generated >= job.max_tokens or sequence.length >= self._context:
            reason = FinishReason.LENGTH
        if reason:
            sequence.goal = Goal.HOLD
        logprobs = None if job.logprobs is None else logprobs_of(logits, token, job.logprobs)
        return Token(token, reason, logprobs)
