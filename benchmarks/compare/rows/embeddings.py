"""Embedding: kvrelay with one worker, through HTTP, against bare engines, on two threads.

- Short texts have 10 to 80 words. Long ones are about the model's length, and are cut to it.
- Each round has new texts, and a side takes as many of them as it embeds in about two seconds.
  A rate leaves out padding. A query has 6 to 12 words, and a round's figure is the median of 30.
- kvrelay's times are its HTTP client's, from text to the last byte of the vectors. A peer's are
  those of its forward passes and pooling alone, on texts already tokenized, sorted and batched.
- A peer's trial chooses the size of its batches, and whether its threads share one batch or each
  have their own, which for OpenVINO is the latency or the throughput hint.
- OpenVINO's float is bfloat16 where the CPU has it, and its int8 is calibrated by NNCF. It has run
  every shape of batch before that shape is timed.
- ONNX Runtime has its transformer optimizer's graph, and its int8 rounds each batch as it comes.
- Cosines are with sentence-transformers in float32, on the same 64 short and 16 long texts for all
  sides, each at the setting that is timed.
- With --drop-below, a peer whose rate is far behind in the first round is spared the others.
"""

import asyncio
import statistics
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, partial
from typing import Literal

import numpy as np

from benchmarks.compare.arena import Arena, Figures
from benchmarks.compare.embedders import QUERY, Embed, NewTexts, through_http
from benchmarks.compare.peers import encoder_trials, encoders
from benchmarks.compare.results import Goal, Line, Side
from benchmarks.compare.servers import start_embedding
from benchmarks.compare.setup import BenchmarkError, Model
from benchmarks.embedding_reference import Agreement, Pipeline, cosines, expected_vectors
from benchmarks.embedding_texts import SHORT, Lengths

_SECONDS = 2.0
_MOST_TEXTS = 4096
_QUERIES = 30
_TARGET = 2.0  # times the fastest peer's rate
_ALLOWED_MS = 2.0  # over the fastest peer, for HTTP and for tokenizing


@dataclass(frozen=True)
class Measure:
    """Every side begins with the same `sample` of texts, which warms it up and is scored."""

    title: str
    lengths: Lengths
    sample: int

    @property
    def is_bulk(self) -> bool:
        return self.lengths != QUERY


async def against_peers(arena: Arena, size: Literal["small", "base"]) -> list[Line]:
    setup = arena.setup
    model = setup.small_embedder if size == "small" else setup.base_embedder
    pipeline = await asyncio.to_thread(Pipeline, model.name)
    # A word is about 1.4 tokens.
    long = round(0.6 * pipeline.max_tokens), round(0.8 * pipeline.max_tokens)
    measures = [
        Measure("short texts", SHORT, 64),
        Measure("long texts", long, 16),
        Measure("one query", QUERY, _QUERIES),
    ]
    peers = await encoders.peers(setup, model, pipeline)
    server = await arena.for_this_row(start_embedding(model, setup))
    arena.notes["kvrelay"] = " ".join([model.name, *server.flags])
    sides: dict[str, Mapping[Measure, Embed]] = {
        "kvrelay": dict.fromkeys(measures, partial(through_http, server))
    }
    for peer in peers:
        if peer.file:
            sides[peer.name] = await _at_its_best(arena, model, peer, pipeline, measures)
    absent = tuple(Side(peer.name, [], "cannot run it") for peer in peers if not peer.file)
    lines = []
    for measure in measures:
        embeds = {name: side[measure] for name, side in sides.items()}
        ours, *others = await _rounds(arena, model, measure, embeds, pipeline)
        lines += _lines(model, measure, ours, (*others, *absent))
    return lines


async def _at_its_best(
    arena: Arena,
    model: Model,
    peer: encoders.EncoderPeer,
    pipeline: Pipeline,
    measures: list[Measure],
) -> dict[Measure, Embed]:
    setup = arena.setup
    at = await arena.for_this_row(encoders.start(setup, peer, pipeline))
    best = {each: encoder_trials.likeliest(setup, peer, each.lengths) for each in measures}
    for measure in measures if setup.tune else ():
        await arena.settle()
        trial = await encoder_trials.hold(setup, model, peer, at, measure.lengths)
        best[measure] = trial[0][0]
        scores = {str(setting): seconds for setting, seconds in trial}
        arena.notes[f"{peer.name} trials, {measure.title}, lowest wins"] = scores
    arena.notes[peer.name] = {measure.title: vars(setting) for measure, setting in best.items()}
    return {measure: at(setting) for measure, setting in best.items()}


async def _rounds(
    arena: Arena, model: Model, measure: Measure, embeds: Mapping[str, Embed], pipeline: Pipeline
) -> list[Side]:
    """kvrelay is the first of `embeds`."""
    new = NewTexts()
    sample = new.take(measure.sample, measure.lengths, "sample")
    expected = await asyncio.to_thread(expected_vectors, model.name, sample)
    texts_of = cache(
        partial(new.take, _MOST_TEXTS if measure.is_bulk else _QUERIES, measure.lengths)
    )
    seconds_each: dict[str, float] = {}
    first_round: dict[str, float] = {}

    async def embed(name: str, texts: list[str]) -> tuple[float, np.ndarray]:
        """The figure, and the vectors."""
        done = await embeds[name]([texts] if measure.is_bulk else [[text] for text in texts])
        if done.tokens != (tokens := sum(map(len, pipeline.tokens(texts)))):
            raise BenchmarkError(f"{name} counted {done.tokens} of {tokens} tokens")
        if measure.is_bulk:
            seconds_each[name] = done.seconds[0] / len(texts)
            return tokens / done.seconds[0], done.vectors
        return statistics.median(done.seconds) * 1000, done.vectors

    async def turn(name: str, content: str, run: int) -> Figures:
        texts = texts_of(content)
        if measure.is_bulk:
            if run and _is_far_behind(name, first_round, arena.setup.drop_below):
                return {}
            texts = texts[: encoder_trials.texts_in(_SECONDS, seconds_each[name])]
        figure, _ = await embed(name, texts)
        first_round.setdefault(name, figure)
        return {measure.title: figure}

    scores = {name: cosines((await embed(name, sample))[1], expected) for name in embeds}
    rounds = await arena.in_turn({name: partial(turn, name) for name in embeds})
    return [
        Side(name, [run[measure.title] for run in runs if run], str(Agreement.of(scores[name])))
        for name, runs in rounds.items()
    ]


def _is_far_behind(name: str, rates: Mapping[str, float], share: float) -> bool:
    ours, *peers = rates
    return name != ours and rates[name] < share * max(rates[peer] for peer in peers)


def _lines(model: Model, measure: Measure, ours: Side, peers: tuple[Side, ...]) -> list[Line]:
    title = f"{model.title}: {measure.title}"
    scored = f"{title} (least / mean cosine)"
    contenders = [peer for peer in peers if len(peer.values) == len(ours.values)]
    if measure.is_bulk:
        fastest = max(contenders, key=lambda peer: peer.median)
        return [Line(scored, "tokens/s", ours, fastest, Goal(at_least=_TARGET), peers)]
    fastest = min(contenders, key=lambda peer: peer.median)
    allowed = Side(
        f"{fastest.name} + {_ALLOWED_MS:g} ms", [x + _ALLOWED_MS for x in fastest.values]
    )
    return [
        Line(scored, "ms", ours, fastest, Goal(sooner=True), peers),
        Line(title, "ms", ours, allowed, Goal(at_most=1.0)),
    ]
