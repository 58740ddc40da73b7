"""The engine's input and output: a tokenized job with its defaults resolved, and its tokens."""

import hashlib
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cached_property
from typing import NamedTuple

from kvrelay.core.fairness import Priority
from kvrelay.core.request import Image, Tool
from kvrelay.core.sampling import Constraint, Sampling


@dataclass(frozen=True)
class Thought:
    """The markers around a model's reasoning, such as "<think>" and "</think>".

    `begun` is true if the prompt ends inside the reasoning. `budget` limits its tokens.

    `channels` names the format of a model that writes a header before each part of its answer, such
    as "harmony". The markers then only stand for those headers in inline reasoning. `ended` is true
    if the prompt ends inside such an answer's text.
    """

    opening: str
    closing: str
    begun: bool = False
    budget: int | None = None
    channels: str = ""
    ended: bool = False


@dataclass(frozen=True)
class ToolCallSpec:
    """The tool calls that an answer may make, in the call format named by `format`.

    If `tools` is empty, the model is kept from starting a call at all.
    """

    format: str
    tools: tuple[Tool, ...]
    required: bool = False
    parallel: bool = True

    @property
    def size(self) -> int:
        return sum(len(tool.name) + len(tool.parameters) for tool in self.tools)


@dataclass(frozen=True)
class AnswerStructure:
    """What an answer can hold beside its text. The order is reasoning, text, then tool calls."""

    thought: Thought | None = None
    calls: ToolCallSpec | None = None


# What a grammar is compiled from.
Rules = Constraint | ToolCallSpec
# The prefix of a cache salt that is used only once. Its blocks are not worth storing.
ONCE_SALT = "kvrelay-once:"


class TokenRange(NamedTuple):
    """The `length` consecutive positions of a prompt that begin at `start`."""

    start: int
    length: int

    @property
    def stop(self) -> int:
        return self.start + self.length


@dataclass(frozen=True)
class PlacedImage:
    """An image and its positions: a span for each tile, or one position under cross-attention.

    The positions are explicit because a model can generate its own image token.
    """

    image: Image
    spans: tuple[TokenRange, ...]

    @cached_property
    def digest(self) -> bytes:
        """A hash of the file and its detail. Images with equal digests have equal embeddings."""
        digest = hashlib.sha256(self.image.detail.encode() + b"\0")
        digest.update(self.image.data)
        return digest.digest()


@dataclass(frozen=True)
class Prompt:
    """A tokenized prompt. `tenant` is a digest of its tenant; tenants share no cached data.

    `adapter` is the digest of the LoRA adapter that runs it, or empty for the base model.
    """

    token_ids: tuple[int, ...]
    images: tuple[PlacedImage, ...] = ()
    cache_salt: str = ""
    tenant: str = ""
    adapter: str = ""

    @property
    def cache_scope(self) -> bytes:
        """Only prompts with equal scopes share blocks and embeddings."""
        return hashlib.sha256(ascii((self.tenant, self.cache_salt, self.adapter)).encode()).digest()

    def __len__(self) -> int:
        return len(self.token_ids)

    def followed_by(self, token_ids: tuple[int, ...]) -> "Prompt":
        return replace(self, token_ids=self.token_ids + token_ids)


@dataclass(frozen=True)
class Job:
    """One answer to generate. For a prefill, only `prompt` is needed.

    `generated` holds the tokens of an earlier attempt, which count towards `max_tokens`. With
    `score_from`, the prompt's tokens from that position on are scored first, and `max_tokens` may
    be 0. `prediction` is a guess at the answer: it can speed decoding up, and never changes a
    token.
    """

    prompt: Prompt
    sampling: Sampling = field(default_factory=Sampling)
    max_tokens: int = 1
    stop_token_ids: frozenset[int] = frozenset()
    logprobs: int | None = None
    constraint: Constraint | None = None
    generated: tuple[int, ...] = ()
    structure: AnswerStructure = field(default_factory=AnswerStructure)
    score_from: int | None = None
    prediction: tuple[int, ...] = ()
    priority: Priority = field(default_factory=Priority)

    @property
    def guided(self) -> bool:
        """Whether the sampler may have to mask tokens. Reasoning between tags needs no mask."""
        thought = self.structure.thought
        steers_thought = thought and (thought.budget is not None or thought.channels)
        return bool(self.constraint or self.structure.calls or steers_thought)

    @property
    def rules(self) -> list[Rules]:
        return rules_of(self.constraint, self.structure.calls)


def rules_of(constraint: Constraint | None, calls: ToolCallSpec | None) -> list[Rules]:
    """The grammars that an answer needs. Required and optional calls use the same grammar."""
    of_calls = replace(calls, required=False) if calls and calls.tools else None
    return [each for each in (constraint, of_calls) if each]


class FinishReason(StrEnum):
    STOP = "stop"
    LENGTH = "length"
    TOOL_CALLS = "tool_calls"  # set by the answer's reader, never by the engine


@dataclass(frozen=True)
class Logprobs:
    """The chosen token's log probability, and the likeliest (token, log probability) pairs.

    A scored prompt's token also has a `rank`, which is 1 for the likeliest.
    """

    chosen: float
    top: tuple[tuple[int, float], ...]
    rank: int = 0


@dataclass(frozen=True)
class Scores:
    """The log probabilities of a prompt's next few tokens."""

    positions: tuple[Logprobs, ...]


class DraftResult(NamedTuple):
    """What one token decided about the speculative draft of its step.

    `drafted` counts the draft token at its position, and any later ones discarded with it.
    `accepted` says that the draft token was right, and `predicted` that it came from the job's
    `prediction`.
    """

    drafted: int = 0
    accepted: bool = False
    predicted: bool = False


@dataclass
class DraftCounts:
    """The totals of an answer's draft results, under the names that its stats use."""

    drafted_tokens: int = 0
    accepted_tokens: int = 0
    accepted_prediction_tokens: int = 0
    rejected_prediction_tokens: int = 0

    def add(self, draft_result: DraftResult) -> None:
        self.drafted_tokens += draft_result.drafted
        self.accepted_tokens += draft_result.accepted
        if draft_result.predicted:
            self.accepted_prediction_tokens += draft_result.accepted
            self.rejected_prediction_tokens += draft_result.drafted - draft_result.accepted


@dataclass(frozen=True)
class Token:
    """A generated token. The last of an answer has a finish reason."""

    id: int
    finish_reason: FinishReason | None = None
    logprobs: Logprobs | None = None
    draft_result: DraftResult = field(default=DraftResult(), compare=False)


@dataclass(frozen=True)
class PrefillResult:
    """What a prefill worker hands to a decode worker beside the KV."""

    start_pos: int
    hidden: bytes  # the last position's hidden state, as float32
    cross_mask: bytes = b""  # one byte for each image tile
