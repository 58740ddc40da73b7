"""Prints tokens made in this process in the same form as a cluster's answer."""

import time
from collections.abc import Iterable

from kvrelay.cli.generation_options import GenerationOptions
from kvrelay.cli.output import AnswerPrinter
from kvrelay.client import Answer, PositionLogprobs, Stats, TokenLogprob
from kvrelay.core.job import FinishReason, Job, Token
from kvrelay.core.request import Request
from kvrelay.prompt.prompter import Prompter


def print_answer(
    tokens: Iterable[Token],
    job: Job,
    prompter: Prompter,
    request: Request,
    options: GenerationOptions,
) -> None:
    stream = prompter.text_stream(request)
    seen: list[Token] = []
    pieces: list[str] = []
    times = [time.monotonic()]
    with AnswerPrinter(as_json=options.as_json, stats=options.stats) as printer:
        for token in tokens:
            seen.append(token)
            times.append(time.monotonic())
            pieces.append(stream.push(token.id) + (stream.finish() if token.finish_reason else ""))
            printer.text(pieces[-1])
            if stream.stopped:
                break
        stopped = stream.stopped or seen[-1].finish_reason is FinishReason.STOP
        answer = Answer(
            "".join(pieces),
            tuple(token.id for token in seen),
            "stop" if stopped else "length",
            job.sampling.seed or 0,
            _stats(job, times),
            logprobs=_logprobs(seen, prompter),
        )
        printer.finish(answer)


def _stats(job: Job, times: list[float]) -> Stats:
    start, first, last = (1000 * times[index] for index in (0, 1, -1))
    return Stats(
        len(job.prompt),
        len(times) - 1,
        start_pos=len(job.prompt),
        prefill_worker="local",
        decode_worker="local",
        prefill_ms=first - start,
        first_token_ms=first - start,
        decode_ms=last - first,
        total_ms=last - start,
    )


def _logprobs(tokens: list[Token], prompter: Prompter) -> tuple[PositionLogprobs, ...]:
    def entry(token_id: int, logprob: float) -> TokenLogprob:
        return TokenLogprob(token_id, logprob, prompter.tokenizer.token_bytes(token_id))

    return tuple(
        PositionLogprobs(
            entry(t.id, t.logprobs.chosen), tuple(entry(*top) for top in t.logprobs.top)
        )
        for t in tokens
        if t.logprobs
    )
