"""Speculation on against off: the large model in int8, colocated on two threads, over gRPC.

Each round has another of the prompts in speculation.toml, so the range shows how the gain depends
on the prompt. Answers are greedy and end where the model ends them, or at the row's limit. A rate
is the tokens after the first over their time. For eight streams that time is from the earliest
first token to the last token of all. Tokens that differ between the two sides stop the row.
"""

import asyncio
import time
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from benchmarks.compare import bundles
from benchmarks.compare.arena import Arena, Figures
from benchmarks.compare.results import Goal, Line
from benchmarks.compare.servers import Kvrelay, KvrelayConfig, Server
from benchmarks.compare.setup import BenchmarkError
from kvrelay.client import Answer

_PROMPTS = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))


@dataclass(frozen=True)
class Task:
    """Each of `requests` has a `prompt`, and perhaps a `schema`."""

    title: str
    target: float
    requests: Sequence[dict[str, Any]]
    streams: int = 1
    max_tokens: int = 80
    drafted: bool = False


def _about_passages(instruction: str) -> list[dict[str, Any]]:
    return [{"prompt": f"{each[instruction]}\n\n{each['text']}"} for each in _PROMPTS["passages"]]


_PROSE, _QUESTIONS = ([{"prompt": p} for p in _PROMPTS[kind]] for kind in ("prose", "questions"))
TASKS = {
    "edit": Task("editing a text in the prompt", 2.0, _about_passages("edit")),
    "quote": Task("quoting a text in the prompt", 2.0, _about_passages("quote")),
    "json": Task("JSON under a schema", 1.3, _PROMPTS["records"]),
    "prose": Task("free prose", 0.97, _PROSE),
    "streams": Task("eight streams", 0.97, _PROSE + _QUESTIONS, streams=8, max_tokens=40),
    "draft": Task("with a draft model", 1.3, _QUESTIONS, drafted=True),
}


async def on_against_off(arena: Arena, task: Task) -> list[Line]:
    off = KvrelayConfig(arena.setup.large, threads=2, cores=2)
    on = replace(off, speculate=True)
    if task.drafted:
        await bundles.bundle_of(arena.setup, arena.setup.text)
        on = replace(on, flags=(f"--draft-model={arena.setup.text.name}",))
    written: dict[int, list[tuple[int, ...]]] = {}

    async def probe(server: Server, content: str, run: int) -> Figures:
        assert isinstance(server, Kvrelay)
        places = range(run * task.streams, (run + 1) * task.streams)
        requests = [task.requests[place % len(task.requests)] for place in places]
        done = await asyncio.gather(*(_ask(server, each, task, content) for each in requests))
        answers, times = zip(*done, strict=True)
        tokens = [answer.token_ids for answer in answers]
        if written.setdefault(run, tokens) != tokens:
            raise BenchmarkError(f"speculation changed the tokens of round {run + 1}")
        return {
            "tokens/s": rate_after_first(times),
            "tokens": sum(map(len, tokens)),
            "drafted": sum(answer.stats.drafted_tokens for answer in answers),
            "accepted": sum(answer.stats.accepted_tokens for answer in answers),
        }

    ours, theirs = await arena.kvrelays(on, off)
    pairs = await arena.paired(ours, theirs, probe)
    for count in "tokens", "drafted", "accepted":
        arena.notes[count] = [figures[count] for figures in pairs.figures[0]]
    line = pairs.line("tokens/s", f"Speculation: {task.title}", "tokens/s", Goal(task.target))
    return [
        replace(line, ours=replace(line.ours, name="on"), theirs=replace(line.theirs, name="off"))
    ]


def rate_after_first(streams: Sequence[Sequence[float]]) -> float:
    """Each stream is the times at which its tokens came."""
    seconds = max(times[-1] for times in streams) - min(times[0] for times in streams)
    if not seconds:
        raise BenchmarkError("an answer came all at once, and so has no rate")
    return sum(len(times) - 1 for times in streams) / seconds


async def _ask(
    server: Kvrelay, request: dict[str, Any], task: Task, salt: str
) -> tuple[Answer, list[float]]:
    times: list[float] = []
    async with server.client.stream(
        request["prompt"],
        json_schema=request.get("schema"),
        max_tokens=task.max_tokens,
        temperature=0,
        cache_salt=salt,
    ) as stream:
        async for delta in stream:
            times += [time.perf_counter()] * len(delta.token_ids)
        return stream.answer, times
