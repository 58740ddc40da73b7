"""Answers with `echo` or `prompt_logprobs`, which return the prompt and its log probabilities."""

import asyncio
import codecs
import math
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

from kvrelay.core.job import FinishReason
from kvrelay.core.request import Request
from kvrelay.gateway import raw_tokens
from kvrelay.gateway.gateway import Gateway
from kvrelay.gateway.receipts import ReceiptWriter
from kvrelay.gateway.scoring import ScoredPrompt, with_a_token_to_draw
from kvrelay.output.events import Delta, PositionLogprobs, Summary, TokenLogprob
from kvrelay.prompt.checks import check_options
from kvrelay.prompt.prompter import Prompter
from kvrelay.tokenizer.tokenizer import Tokenizer

# How far ahead in the prompt a token is looked for, in bytes: a tokenizer can drop white space.
_SLACK = 16
_TOKENS_A_TURN = 256  # yield to the event loop after this many


class EchoedPosition(PositionLogprobs):
    """A token of the prompt. The first one's log probability is NaN.

    `characters` is how much of the prompt's text it covers. That can differ from its bytes: an
    added BOS covers none.
    """

    characters: int

    def __new__(cls, position: PositionLogprobs, characters: int) -> Self:
        echoed = super().__new__(cls, *position)
        echoed.characters = characters
        return echoed


@dataclass(frozen=True, kw_only=True)
class ScoredSummary(Summary):
    """`prompt` gives each of the prompt's tokens but the first, with its alternatives and rank."""

    prompt: Callable[[], Iterator[tuple[PositionLogprobs, int]]]


def alternatives_of(request: Request, prompt_logprobs: int | None) -> int | None:
    """The top logprobs to ask of the worker, which has one number for prompt and answer."""
    return max((n for n in (request.logprobs, prompt_logprobs) if n is not None), default=None)


@asynccontextmanager
async def scored_answer(
    gateway: Gateway, request: Request, prompt_logprobs: int | None, receipt: ReceiptWriter
) -> AsyncIterator[AsyncIterator[Delta | Summary]]:
    """As `Gateway.generate`, with `echo` or `prompt_logprobs` or both. `max_tokens` may be 0."""
    check_options(with_a_token_to_draw(request), gateway.prompter.vocab_size)
    asked = replace(request, logprobs=alternatives_of(request, prompt_logprobs))
    async with gateway.score(asked, receipt=receipt) as scored:
        yield _events(gateway.prompter, request, scored, prompt_logprobs)


async def _events(
    prompter: Prompter, request: Request, scored: ScoredPrompt, prompt_logprobs: int | None
) -> AsyncIterator[Delta | Summary]:
    def ending(summary: Summary) -> Summary:
        if prompt_logprobs is None:
            return summary
        positions = _narrowed(scored.positions(prompter.tokenizer), prompt_logprobs)
        ranks = (each.rank for each in scored.scores)
        return ScoredSummary(**vars(summary), prompt=partial(zip, positions, ranks))

    if request.echo:
        async for delta in _echo(prompter, request, scored):
            yield delta
    if request.max_tokens == 0:
        yield ending(scored.answer.summary(FinishReason.LENGTH))
        return
    async for event in scored.answer:
        if isinstance(event, Summary):
            yield ending(event)
        else:
            yield event._replace(logprobs=tuple(_narrowed(event.logprobs, request.logprobs)))


def _narrowed(
    positions: Iterable[PositionLogprobs], alternatives: int | None
) -> Iterator[PositionLogprobs]:
    if alternatives is not None:
        yield from (each._replace(top=each.top[:alternatives]) for each in positions)


async def _echo(prompter: Prompter, request: Request, scored: ScoredPrompt) -> AsyncIterator[Delta]:
    if request.logprobs is not None:
        for count, delta in enumerate(_scored_deltas(prompter, request, scored), 1):
            yield delta
            if not count % _TOKENS_A_TURN:
                await asyncio.sleep(0)
    elif isinstance(request.input, str):
        yield Delta(request.input, scored.token_ids)
    else:
        yield Delta(raw_tokens.decode(prompter, scored.token_ids), scored.token_ids)


def _scored_deltas(prompter: Prompter, request: Request, scored: ScoredPrompt) -> Iterator[Delta]:
    ids, tokenizer = scored.token_ids, prompter.tokenizer
    if isinstance(request.input, str):
        shares: Iterable[bytes] = cut_by_tokens(tokenizer, request.input.encode(), ids)
    else:
        shares = raw_tokens.pieces(prompter, ids)
    first = PositionLogprobs(TokenLogprob(ids[0], math.nan, tokenizer.token_bytes(ids[0])), ())
    positions = _narrowed(scored.positions(tokenizer), request.logprobs)
    characters = codecs.getincrementaldecoder("utf-8")("replace")
    for index, share in enumerate(shares):
        text = characters.decode(share, final=index == len(ids) - 1)
        position = EchoedPosition(next(positions) if index else first, len(text))
        yield Delta(text, (ids[index],), (position,))


def cut_by_tokens(tokenizer: Tokenizer, text: bytes, token_ids: Sequence[int]) -> Iterator[bytes]:
    """Split `text` into one piece for each token, even where the tokens' bytes differ from it.

    A tokenizer adds BOS and spaces, and may normalize Unicode. Text that a token does not match
    goes to the next token that matches.
    """
    at = unmatched = 0
    for index, token_id in enumerate(token_ids[:-1]):
        piece, found = tokenizer.token_bytes(token_id), at
        if not text.startswith(piece, at):
            if index == 0 and token_id == tokenizer.bos_id:
                piece = b""
            piece = piece.removeprefix(b" ")
            # A composed character has at least a third of the bytes of its parts.
            found = text.find(piece, at, at + 3 * unmatched + _SLACK + len(piece))
        if found < 0:
            unmatched += len(piece)
            yield b""
        else:
            yield text[at : found + len(piece)]
            at, unmatched = found + len(piece), 0
    yield text[at:]
