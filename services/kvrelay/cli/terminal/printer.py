"""Prints an answer from a gateway or a local runner: as it streams, or as JSON at its end."""

import json
import math
import os
import re
import sys
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, Self, TextIO

from kvrelay.cli.options.generation import GenerationOptions
from kvrelay.client import Answer, Delta, PositionLogprobs, Stats, TokenLogprob
from kvrelay.core.request import Infill, Request

if TYPE_CHECKING:
    from kvrelay.runner import Generation, MultimodalRunner
    from kvrelay.tokenizer.tokenizer import Tokenizer

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class AnswerPrinter:
    """Use as a `with` block, so that an answer that is cut short still ends its line."""

    def __init__(self, *, as_json: bool = False, stats: bool = False) -> None:
        self._as_json = as_json
        self._stats = stats
        self._line_open = False
        self._reasoning_open = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._end_reasoning()
        if self._line_open:
            print(flush=True)

    def delta(self, delta: Delta) -> None:
        """Reasoning goes to standard error, so that a pipe gets the answer alone."""
        if delta.reasoning and not self._as_json:
            self._reasoning_open = True
            reasoning = _dimmed(_printable(delta.reasoning, sys.stderr))
            print(reasoning, end="", file=sys.stderr, flush=True)
        self.text(delta.text)

    def text(self, piece: str) -> None:
        """Show the next stretch of the answer at once, unless JSON was asked for."""
        if self._as_json or not piece:
            return
        self._end_reasoning()
        self._line_open = True
        print(_printable(piece, sys.stdout), end="", flush=True)

    def finish(self, answer: Answer) -> None:
        self._end_reasoning()
        print(json.dumps(answer_to_json(answer)) if self._as_json else "", flush=True)
        self._line_open = False
        if self._stats:
            print(describe(answer.stats), file=sys.stderr)

    def _end_reasoning(self) -> None:
        if self._reasoning_open:
            print("\n", file=sys.stderr, flush=True)
        self._reasoning_open = False


def answer_to_json(answer: Answer) -> dict[str, Any]:
    """The object that `--json` prints."""
    stats = asdict(answer.stats)
    result = {
        "text": answer.text,
        "token_ids": list(answer.token_ids),
        "finish_reason": answer.finish_reason,
        "seed": answer.seed,
        "stats": {name: round(v, 3) if name.endswith("_ms") else v for name, v in stats.items()},
    }
    if answer.reasoning:
        result["reasoning"] = answer.reasoning
    if answer.logprobs:
        result["logprobs"] = [
            {**_token_to_json(position.chosen), "top": list(map(_token_to_json, position.top))}
            for position in answer.logprobs
        ]
    return result


def describe(stats: Stats) -> str:
    """Three lines that say who did what, and how long it took."""
    rate = ""
    if stats.generated_tokens > 1 and stats.decode_ms > 0:
        rate = f" ({(stats.generated_tokens - 1) / stats.decode_ms * 1000:.1f} tokens/s)"
    moves = f", after {stats.migrations} migration(s)" if stats.migrations else ""
    moves += f", resumed {stats.resumes} time(s)" if stats.resumes else ""
    drafts = f", {stats.accepted_tokens} of {stats.drafted_tokens} drafted tokens accepted"
    relayed = f"{stats.kv_bytes:,} bytes of KV, the last {stats.handoff_ms:.1f} ms after prefill"
    return (
        f"prefill  {stats.prefill_worker}: {stats.prompt_tokens} prompt tokens "
        f"({stats.cached_tokens} cached), first token after {stats.first_token_ms:.0f} ms\n"
        f"handoff  {relayed if stats.kv_bytes else 'none'}\n"
        f"decode   {stats.decode_worker}: {stats.generated_tokens} tokens from position "
        f"{stats.start_pos} in {stats.decode_ms:.0f} ms{rate}"
        f"{drafts if stats.drafted_tokens else ''}{moves}"
    )


def _token_to_json(token: TokenLogprob) -> dict[str, Any]:
    return {
        "token_id": token.token_id,
        "token": token.piece.decode(errors="replace"),
        "logprob": token.logprob if math.isfinite(token.logprob) else None,
    }


def _dimmed(text: str) -> str:
    plain = not sys.stderr.isatty() or os.environ.get("NO_COLOR")
    return text if plain else f"\x1b[2m{text}\x1b[22m"


def _printable(text: str, stream: TextIO) -> str:
    """Keep a model's escape codes from driving the terminal. A pipe gets the text unchanged."""
    if stream.isatty():
        text = _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)
    encoding = stream.encoding or "utf-8"
    return text.encode(encoding, errors="replace").decode(encoding)


def print_answer(runner: "MultimodalRunner", request: Request, options: GenerationOptions) -> None:
    """Generate in this process, and print the answer in the same form as a cluster's."""
    # Imported late, so that `generate` and `chat` load no model code.
    from kvrelay.prompt.checks import check_options
    from kvrelay.runner import GenerationConfig

    assert not isinstance(request.input, Infill), "no flag gives a suffix"
    check_options(request, runner.prompter.vocab_size)  # for the same errors as a gateway's
    with AnswerPrinter(as_json=options.as_json, stats=options.stats) as printer:
        config = GenerationConfig.of(request, runner.prompter.sampling_defaults)
        generation = runner.generate(request.input, config, printer.text)
        answer = Answer(
            generation.text,
            generation.token_ids,
            "stop" if generation.finish_reason == "stop" else "length",
            generation.seed,
            _local_stats(generation),
            logprobs=_local_logprobs(generation, runner.prompter.tokenizer),
        )
        printer.finish(answer)


def _local_stats(generation: "Generation") -> Stats:
    stats = generation.stats
    return Stats(
        stats.num_prompt_tokens,
        stats.num_generated_tokens,
        start_pos=stats.start_pos,
        prefill_worker="local",
        decode_worker="local",
        prefill_ms=stats.prefill_ms,
        first_token_ms=stats.time_to_first_token_ms or 0.0,
        decode_ms=stats.decode_ms,
        total_ms=stats.total_ms,
        drafted_tokens=stats.drafted_tokens,
        accepted_tokens=stats.accepted_tokens,
    )


def _local_logprobs(
    generation: "Generation", tokenizer: "Tokenizer"
) -> tuple[PositionLogprobs, ...]:
    def entry(token_id: int, logprob: float) -> TokenLogprob:
        return TokenLogprob(token_id, logprob, tokenizer.token_bytes(token_id))

    return tuple(
        PositionLogprobs(entry(token_id, each.chosen), tuple(entry(*top) for top in each.top))
        for token_id, each in zip(generation.token_ids, generation.logprobs, strict=False)
    )
