"""The messages between services as core types, and back."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import asdict, replace

import numpy as np

from kvrelay.core.encoding import Sequences
from kvrelay.core.errors import InvalidRequestError
from kvrelay.core.fairness import Priority
from kvrelay.core.fingerprint import Fingerprint
from kvrelay.core.job import (
    AnswerStructure,
    DraftResult,
    Job,
    Logprobs,
    PlacedImage,
    Prompt,
    Scores,
    Thought,
    Token,
    TokenRange,
    ToolCallSpec,
)
from kvrelay.rpc import public_messages as public
from kvrelay.rpc.public_messages import refuse_unknown_fields
from kvrelay.v1 import kv_pb2, worker_pb2


def fingerprint_to_proto(fingerprint: Fingerprint) -> kv_pb2.Fingerprint:
    return kv_pb2.Fingerprint(**asdict(fingerprint))


def fingerprint_from_proto(message: kv_pb2.Fingerprint) -> Fingerprint:
    return Fingerprint(
        message.weights, message.quantization, message.backend, message.tokenizer, message.kv_layout
    )


def prompt_to_proto(prompt: Prompt) -> worker_pb2.Prompt:
    images = [
        worker_pb2.PlacedImage(
            image=public.image_to_proto(placed.image),
            spans=[worker_pb2.Span(start=span.start, length=span.length) for span in placed.spans],
        )
        for placed in prompt.images
    ]
    return worker_pb2.Prompt(
        token_ids=prompt.token_ids,
        images=images,
        cache_salt=prompt.cache_salt,
        tenant=prompt.tenant,
        adapter=prompt.adapter,
    )


def prompt_from_proto(prompt: worker_pb2.Prompt) -> Prompt:
    images = tuple(
        PlacedImage(
            public.image_from_proto(placed.image),
            tuple(TokenRange(span.start, span.length) for span in placed.spans),
        )
        for placed in prompt.images
    )
    return Prompt(tuple(prompt.token_ids), images, prompt.cache_salt, prompt.tenant, prompt.adapter)


def priority_to_proto(priority: Priority) -> worker_pb2.Priority:
    return worker_pb2.Priority(low=priority.low, weight=priority.weight)


def priority_from_proto(message: worker_pb2.Priority) -> Priority:
    if not 0 <= message.weight < math.inf:
        raise InvalidRequestError(f"a weight must be finite and above 0, not {message.weight}")
    return Priority(message.low, message.weight or 1.0)


def decode_request(
    job: Job, fingerprint: Fingerprint, *, prefill_address: str = "", age_seconds: float = 0.0
) -> worker_pb2.DecodeRequest:
    thought, calls = job.structure.thought, job.structure.calls
    return worker_pb2.DecodeRequest(
        fingerprint=fingerprint_to_proto(fingerprint),
        prompt=prompt_to_proto(job.prompt),
        generated=job.generated,
        sampling=public.sampling_to_proto(job.sampling),
        max_tokens=job.max_tokens,
        stop_token_ids=sorted(job.stop_token_ids),
        logprobs=job.logprobs,
        constraint=public.constraint_to_proto(job.constraint) if job.constraint else None,
        prefill_address=prefill_address,
        age_seconds=age_seconds,
        thought=worker_pb2.Thought(**asdict(thought)) if thought else None,
        calls=worker_pb2.Calls(**asdict(calls)) if calls else None,
        score_from=job.score_from,
        prediction=job.prediction,
        priority=priority_to_proto(job.priority),
    )


def job_from_proto(request: worker_pb2.DecodeRequest) -> Job:
    refuse_unknown_fields(request)
    return Job(
        prompt=prompt_from_proto(request.prompt),
        sampling=public.sampling_from_proto(request.sampling),
        max_tokens=request.max_tokens,
        stop_token_ids=frozenset(request.stop_token_ids),
        logprobs=request.logprobs if request.HasField("logprobs") else None,
        constraint=public.constraint_from_proto(request.constraint)
        if request.HasField("constraint")
        else None,
        generated=tuple(request.generated),
        structure=AnswerStructure(
            _thought_from_proto(request.thought) if request.HasField("thought") else None,
            _calls_from_proto(request.calls) if request.HasField("calls") else None,
        ),
        score_from=request.score_from if request.HasField("score_from") else None,
        prediction=tuple(request.prediction),
        priority=priority_from_proto(request.priority),
    )


def _thought_from_proto(thought: worker_pb2.Thought) -> Thought:
    budget = thought.budget if thought.HasField("budget") else None
    return Thought(
        thought.opening, thought.closing, thought.begun, budget, thought.channels, thought.ended
    )


def _calls_from_proto(calls: worker_pb2.Calls) -> ToolCallSpec:
    tools = tuple(map(public.tool_from_proto, calls.tools))
    return ToolCallSpec(calls.format, tools, calls.required, calls.parallel)


def scores_to_proto(scores: Scores, token_ids: Iterator[int]) -> worker_pb2.Scores:
    """Takes the scored tokens from `token_ids`."""
    positions = [public.logprobs_to_proto(next(token_ids), each) for each in scores.positions]
    return worker_pb2.Scores(positions=positions, ranks=[each.rank for each in scores.positions])


def scores_from_proto(scores: worker_pb2.Scores) -> list[Logprobs]:
    pairs = zip(scores.positions, scores.ranks, strict=True)
    return [replace(public.logprobs_from_proto(each), rank=rank) for each, rank in pairs]


def step_to_proto(tokens: Iterable[Token]) -> worker_pb2.StepTokens:
    return worker_pb2.StepTokens(tokens=map(_token_to_proto, tokens))


def step_from_proto(step: worker_pb2.StepTokens) -> list[Token]:
    return list(map(_token_from_proto, step.tokens))


def _token_to_proto(token: Token) -> worker_pb2.Token:
    return worker_pb2.Token(
        id=token.id,
        finish_reason=public.finish_reason_to_proto(token.finish_reason),
        logprobs=public.logprobs_to_proto(token.id, token.logprobs) if token.logprobs else None,
        **token.draft_result._asdict(),
    )


def _token_from_proto(token: worker_pb2.Token) -> Token:
    return Token(
        token.id,
        public.finish_reason_from_proto(token.finish_reason),
        public.logprobs_from_proto(token.logprobs) if token.HasField("logprobs") else None,
        DraftResult(token.drafted, token.accepted, token.predicted),
    )


def encode_request(
    sequences: Sequences, fingerprint: Fingerprint, request: int, is_short: bool, priority: Priority
) -> worker_pb2.EncodeRequest:
    return worker_pb2.EncodeRequest(
        fingerprint=fingerprint_to_proto(fingerprint),
        tokens=sequences.tokens.astype("<i4", copy=False).tobytes(),
        lengths=sequences.lengths,
        unpooled=sequences.unpooled,
        request=request,
        is_short=is_short,
        priority=priority_to_proto(priority),
    )


def sequences_from_proto(request: worker_pb2.EncodeRequest) -> Sequences:
    if len(tokens := request.tokens) % 8:
        raise InvalidRequestError(f"{len(tokens)} bytes are no whole number of tokens")
    pairs = np.frombuffer(tokens, "<i4").reshape(-1, 2)
    return Sequences(pairs, list(request.lengths), request.unpooled)
