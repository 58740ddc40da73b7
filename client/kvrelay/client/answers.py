"""What the gateway sends back, as plain frozen values."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Literal, Self

from kvrelay.client.messages import Message, ToolCall, ToolCallDelta
from kvrelay.v1 import inference_pb2 as pb

FinishReason = Literal["stop", "length", "tool_calls"]

_FINISH_REASONS: dict[int, FinishReason] = {
    pb.FINISH_REASON_LENGTH: "length",
    pb.FINISH_REASON_TOOL_CALLS: "tool_calls",
}


@dataclass(frozen=True)
class TokenLogprob:
    """A token and its natural log probability. `piece` can be part of a UTF-8 character."""

    token_id: int
    logprob: float
    piece: bytes

    @classmethod
    def from_proto(cls, token: pb.TokenLogprob) -> Self:
        return cls(token.token_id, token.logprob, token.piece)


@dataclass(frozen=True)
class PositionLogprobs:
    """The token generated at one position, and the likeliest ones there, best first."""

    chosen: TokenLogprob
    top: tuple[TokenLogprob, ...]

    @classmethod
    def from_proto(cls, position: pb.PositionLogprobs) -> Self:
        top = tuple(map(TokenLogprob.from_proto, position.top))
        return cls(TokenLogprob.from_proto(position.chosen), top)


@dataclass(frozen=True)
class Delta:
    """The next stretch of an answer. `text` is empty while a possible stop string is held back.

    All of an answer's reasoning comes before its text, and all of its text before its calls.
    """

    text: str
    token_ids: tuple[int, ...] = ()
    logprobs: tuple[PositionLogprobs, ...] = ()
    reasoning: str = ""
    tool_calls: tuple[ToolCallDelta, ...] = ()

    @classmethod
    def from_proto(cls, delta: pb.Delta) -> Self:
        logprobs = tuple(map(PositionLogprobs.from_proto, delta.logprobs))
        calls = tuple(map(ToolCallDelta.from_proto, delta.tool_calls))
        return cls(delta.text, tuple(delta.token_ids), logprobs, delta.reasoning, calls)


@dataclass(frozen=True)
class Stats:
    """Token counts, workers and times, as `Usage` and `GenerateStats` in the proto define them."""

    prompt_tokens: int
    generated_tokens: int
    cached_tokens: int = 0
    start_pos: int = 0
    kv_bytes: int = 0
    prefill_worker: str = ""
    decode_worker: str = ""
    migrations: int = 0
    queue_ms: float = 0.0
    prefill_ms: float = 0.0
    handoff_ms: float = 0.0
    first_token_ms: float = 0.0
    decode_ms: float = 0.0
    total_ms: float = 0.0
    reasoning_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    accepted_prediction_tokens: int = 0
    rejected_prediction_tokens: int = 0
    resumes: int = 0

    @classmethod
    def from_proto(cls, summary: pb.Summary) -> Self:
        usage, stats = summary.usage, summary.stats
        names = (each.name for each in fields(cls))
        return cls(**{n: getattr(usage if hasattr(usage, n) else stats, n) for n in names})


@dataclass(frozen=True)
class Answer:
    """A finished answer. Sending `receipt` with the same request repeats it.

    `tool_calls` leaves out a call that the token limit cut short. `model` is the name of the model
    that answered, even if the request gave an alias.
    """

    text: str
    token_ids: tuple[int, ...]
    finish_reason: FinishReason
    seed: int
    stats: Stats
    logprobs: tuple[PositionLogprobs, ...] = ()
    request_id: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    stop_string: str = ""
    model: str = ""
    receipt: str = ""
    system_fingerprint: str = ""

    @property
    def message(self) -> Message:
        """The answer as a turn, to append to the conversation."""
        return Message("assistant", self.text, self.reasoning, self.tool_calls)

    @classmethod
    def from_events(cls, deltas: list[Delta], summary: pb.Summary) -> Self:
        return cls(
            text="".join(delta.text for delta in deltas),
            token_ids=tuple(token for delta in deltas for token in delta.token_ids),
            finish_reason=_FINISH_REASONS.get(summary.finish_reason, "stop"),
            seed=summary.seed,
            stats=Stats.from_proto(summary),
            logprobs=tuple(position for delta in deltas for position in delta.logprobs),
            request_id=summary.request_id,
            reasoning="".join(delta.reasoning for delta in deltas),
            tool_calls=tuple(map(ToolCall.from_proto, summary.tool_calls)),
            stop_string=summary.stop_string,
            model=summary.model,
            receipt=summary.receipt,
            system_fingerprint=summary.system_fingerprint,
        )


@dataclass(frozen=True)
class Scores:
    """`token_ids` is the whole prompt, and `logprobs` has an entry for each from `start` on."""

    token_ids: tuple[int, ...]
    logprobs: tuple[PositionLogprobs, ...]
    cached_tokens: int = 0

    @property
    def total(self) -> float:
        """The log probability of all the scored tokens together."""
        return sum(position.chosen.logprob for position in self.logprobs)

    @classmethod
    def from_proto(cls, scores: pb.ScoreResponse) -> Self:
        logprobs = tuple(map(PositionLogprobs.from_proto, scores.logprobs))
        return cls(tuple(scores.token_ids), logprobs, scores.usage.cached_tokens)


@dataclass(frozen=True)
class Usage:
    """The tokens that an embedder or a reranker read."""

    prompt_tokens: int


@dataclass(frozen=True)
class Embeddings:
    """A vector for each text, in order. `truncated` has the index of each text that was cut."""

    vectors: list[list[float]]
    truncated: tuple[int, ...]
    usage: Usage

    @classmethod
    def from_replies(cls, replies: Mapping[int, pb.EmbedResponse]) -> Self:
        """`replies` are in order, and keyed by the index of their first text."""
        embeddings = [each for reply in replies.values() for each in reply.embeddings]
        return cls(
            [list(each.values) for each in embeddings],
            tuple(index for index, each in enumerate(embeddings) if each.truncated),
            Usage(sum(reply.usage.prompt_tokens for reply in replies.values())),
        )


@dataclass(frozen=True)
class RankedDocument:
    """A document's index in the caller's list, and its score. Higher is better."""

    index: int
    score: float


@dataclass(frozen=True)
class Ranking:
    """The best documents first. `truncated` also has those that were cut and are not among them."""

    results: tuple[RankedDocument, ...]
    truncated: tuple[int, ...]
    usage: Usage

    @classmethod
    def from_replies(cls, replies: Mapping[int, pb.RerankResponse], top_n: int | None) -> Self:
        """`replies` are in order, and keyed by the index of their first document."""
        results = [
            RankedDocument(start + each.index, each.score)
            for start, reply in replies.items()
            for each in reply.results
        ]
        results.sort(key=lambda each: -each.score)  # stable, so equal scores keep their order
        return cls(
            tuple(results[:top_n]),
            tuple(start + index for start, reply in replies.items() for index in reply.truncated),
            Usage(sum(reply.usage.prompt_tokens for reply in replies.values())),
        )


@dataclass(frozen=True)
class ModelInfo:
    """A served model, with the size limits and sampling defaults of a request, keyed by name.

    `context_length` is what the workers serve, and `bundle_context_length` what they would with
    more memory. `tool_format` names how the model writes calls, and `reasons` says whether its
    chat template supports reasoning. `task` says what the model is for, and `dimensions` is the
    length of an embedder's vectors, or else 0. `base` is the model whose workers run an adapter,
    and `reason` says why a model failed. One that has not loaded has only its names and `state`.
    """

    model: str
    family: str
    backend: str
    quantization: str
    context_length: int
    vocab_size: int
    accepts_images: bool
    eos_token_ids: tuple[int, ...]
    fingerprint: str
    version: str
    limits: Mapping[str, int]
    sampling_defaults: Mapping[str, float]
    bundle_context_length: int
    tool_format: str
    reasons: bool
    task: Literal["generate", "embed", "rerank"]
    dimensions: int
    aliases: tuple[str, ...]
    base: str
    state: Literal["ready", "loading", "asleep", "down", "failed"]
    reason: str

    @classmethod
    def from_proto(cls, info: pb.GetModelInfoResponse) -> Self:
        values = {each.name: getattr(info, each.name) for each in fields(cls)}
        values["eos_token_ids"] = tuple(info.eos_token_ids)
        values["aliases"] = tuple(info.aliases)
        values["limits"] = dict(sorted(info.limits.items()))
        # The proto holds every default as a double, but a request's top_k must be an integer.
        values["sampling_defaults"] = {
            name: int(value) if name == "top_k" else value
            for name, value in sorted(info.sampling_defaults.items())
        }
        return cls(**values)


@dataclass(frozen=True)
class Worker:
    """One worker, as the gateway last saw it. `reason` says why it is down, if it is."""

    role: Literal["prefill", "decode"]
    name: str
    address: str
    pid: int
    state: Literal["ready", "draining", "down"]
    reason: str
    active_requests: int
    waiting_requests: int
    kv_blocks_in_use: int
    kv_blocks_total: int
    numerics: str
    context_length: int
    contexts: int
    model: str
    instruction_set: str
    self_test_failure: str

    @classmethod
    def from_proto(cls, worker: pb.WorkerInfo) -> Self:
        values = {each.name: getattr(worker, each.name) for each in fields(cls)}
        values["role"] = "prefill" if worker.role == pb.WORKER_ROLE_PREFILL else "decode"
        states = {pb.WORKER_STATE_READY: "ready", pb.WORKER_STATE_DRAINING: "draining"}
        values["state"] = states.get(worker.state, "down")
        return cls(**values)
