"""kvrelay under a bulk embedding job: its memory, and what a query from someone else waits.

- A job is short texts for the small model, in requests of 2,048, one after another on a connection.
- Memory is the proportional set size of all the server's processes, read ten times a second. The
  jobs go to a new server, smallest first.
- Queries come on another connection, with 20 ms between an answer and the next query: first 200
  alone, and then for as long as a job of 10,000 texts lasts. There are at most three rounds.
"""

import asyncio
import secrets
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import takewhile

import numpy as np

from benchmarks.compare import machine
from benchmarks.compare.arena import Arena, Figures
from benchmarks.compare.embedders import QUERY, Connection, NewTexts, read, through_http
from benchmarks.compare.results import Goal, Line, Side
from benchmarks.compare.servers import Embedding, start_embedding
from benchmarks.embedding_texts import SHORT

_MEMORY_JOBS = (1_000, 10_000, 40_000)
_JOB = 10_000
_QUERIES_ALONE, _MOST_QUERIES = 200, 10_000
_PAUSE = 0.02
_MOST_ROUNDS = 3
_PERCENTILES = {"median": 50, "p99": 99}
# A query may take the longer of these.
_ALLOWED_TIMES, _ALLOWED_MS = 3, 50.0


async def under_a_job(arena: Arena) -> list[Line]:
    model, new = arena.setup.small_embedder, NewTexts()
    server = await arena.for_this_row(start_embedding(model, arena.setup))
    arena.notes["kvrelay"] = " ".join([model.name, *server.flags])
    await through_http(server, [new.take(1, QUERY, secrets.token_hex())])
    await arena.settle()
    memory = await _memory(server, model.title, new)
    return [*await _waits(arena, server, model.title, new), *memory]


async def _memory(server: Embedding, title: str, new: NewTexts) -> list[Line]:
    idle, lines = Side("idle", [machine.proportional_bytes(server.pid) / 1e6]), []
    for count in _MEMORY_JOBS:
        texts = new.take(count, SHORT, secrets.token_hex())
        job, peak = asyncio.create_task(through_http(server, [texts])), 0
        while not job.done():
            await asyncio.wait([job], timeout=0.1)
            peak = max(peak, machine.proportional_bytes(server.pid))
        await job
        sides = Side("peak", [peak / 1e6]), idle
        lines.append(Line(f"{title}: memory for a job of {count:,} texts", "MB", *sides, Goal()))
    return lines


async def _waits(arena: Arena, server: Embedding, title: str, new: NewTexts) -> list[Line]:
    async def alone(content: str, run: int) -> Figures:
        return await asyncio.to_thread(_queries, server, new.take(_QUERIES_ALONE, QUERY, content))

    async def beside(content: str, run: int) -> Figures:
        texts = new.take(_MOST_QUERIES, QUERY, content), new.take(_JOB, SHORT, content)
        return await asyncio.to_thread(_queries_beside, server, *texts)

    turns = {"alone": alone, "during the job": beside}
    rounds = await arena.in_turn(turns, min(arena.setup.runs, _MOST_ROUNDS))
    arena.notes["the job's tokens/s"] = [round(run["tokens/s"]) for run in rounds["during the job"]]
    lines = []
    for figure in _PERCENTILES:
        quiet, busy = (Side(name, [run[figure] for run in runs]) for name, runs in rounds.items())
        allowed = Side("allowed", [max(_ALLOWED_TIMES * ms, _ALLOWED_MS) for ms in quiet.values])
        heading = f"{title}: {figure} of a query beside a job of {_JOB:,} texts"
        lines.append(Line(heading, "ms", busy, quiet, Goal()))
        lines.append(Line(heading, "ms", busy, allowed, Goal(at_most=1.0)))
    return lines


def _queries_beside(server: Embedding, queries: list[str], texts: list[str]) -> Figures:
    # The job's JSON is written before and read after, or the queries would wait for this process.
    with closing(Connection(server)) as connection, ThreadPoolExecutor(1) as pool:
        job = pool.submit(connection.timed, connection.bodies(texts))
        figures = _queries(server, takewhile(lambda _: not job.done(), queries))
        seconds, answers = job.result()
    tokens, _ = read(answers, len(texts))
    return figures | {"tokens/s": tokens / seconds}


def _queries(server: Embedding, queries: Iterable[str]) -> Figures:
    times = []
    with closing(Connection(server)) as connection:
        for query in queries:
            time.sleep(_PAUSE)
            seconds, _ = connection.timed(connection.bodies([query]))
            times.append(seconds * 1000)
    return {name: float(np.percentile(times, share)) for name, share in _PERCENTILES.items()}
