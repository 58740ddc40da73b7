"""What an answer is made of, whichever transport carries it. The fields are inference.proto's."""

from dataclasses import dataclass
from typing import NamedTuple

from kvrelay.core.job import FinishReason


class TokenLogprob(NamedTuple):
    token_id: int
    logprob: float
    piece: bytes


class PositionLogprobs(NamedTuple):
    chosen: TokenLogprob
    top: tuple[TokenLogprob, ...]


class Delta(NamedTuple):
    """`text` is empty while it is held back; `logprobs` is empty unless they were asked for."""

    text: str
    token_ids: tuple[int, ...]
    logprobs: tuple[PositionLogprobs, ...] = ()


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    generated_tokens: int
    cached_tokens: int


@dataclass(frozen=True)
class GenerateStats:
    start_pos: int
    kv_bytes: int
    prefill_worker: str
    decode_worker: str
    migrations: int
    queue_ms: float
    prefill_ms: float
    handoff_ms: float
    first_token_ms: float
    decode_ms: float
    total_ms: float


@dataclass(frozen=True)
class Summary:
    finish_reason: FinishReason
    usage: Usage
    stats: GenerateStats
    seed: int
    request_id: str
