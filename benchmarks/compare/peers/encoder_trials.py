"""Finds an embedding peer's best settings, by trying the values of one setting after another.

The scores are remembered for each kind of CPU.
"""

import statistics
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from benchmarks.compare import machine, work
from benchmarks.compare.embedders import QUERY, Embed
from benchmarks.compare.peers.encoders import EncoderPeer, Setting
from benchmarks.compare.setup import Model, Setup, progress
from benchmarks.embedding_texts import Lengths, passages

_SECONDS = 1.0
_QUERIES = 20
_BATCH_TOKENS = (256, 1, 768, 2048)  # 1 gives each text a batch to itself

Trial = list[tuple[Setting, float]]


def likeliest(setup: Setup, peer: EncoderPeer, lengths: Lengths) -> Setting:
    return Setting(**{name: each[0] for name, each in _choices(setup, peer, lengths).items()})


async def hold(
    setup: Setup, model: Model, peer: EncoderPeer, at: Callable[[Setting], Embed], lengths: Lengths
) -> Trial:
    """Each setting tried and its seconds, fastest first. Queries go one by one."""
    texts: list[str] = []

    async def seconds(setting: Setting) -> float:
        if lengths == QUERY:
            jobs = [[text] for text in passages(_QUERIES, lengths, "trial")]
            return statistics.median((await at(setting)(jobs * 2)).seconds[_QUERIES:])
        few = passages(2, lengths, "warm-up")
        if not texts:
            each = min((await at(setting)([few, few])).seconds) / len(few)
            texts.extend(passages(texts_in(_SECONDS, each), lengths, "trial"))
        return (await at(setting)([few, texts])).seconds[-1]

    async def search() -> list[tuple[dict[str, Any], float]]:
        tried: dict[Setting, float] = {}
        best = likeliest(setup, peer, lengths)
        for name, values in _choices(setup, peer, lengths).items():
            for value in values:
                if (setting := replace(best, **{name: value})) not in tried:
                    tried[setting] = await seconds(setting)
                    progress(f"  trial of {peer.name} {setting}: {tried[setting]:.4g} s")
            best = min(tried, key=tried.__getitem__)
        return [(vars(setting), score) for setting, score in tried.items()]

    key = zlib.crc32(f"{machine.this_cpu()} {_choices(setup, peer, lengths)} {lengths}".encode())
    file = work.place(setup, model, "trials") / f"{peer.name}-{key:08x}.json"
    trial = [(Setting(**setting), score) for setting, score in await work.remembered(file, search)]
    return sorted(trial, key=lambda each: each[1])


def texts_in(seconds: float, seconds_each: float) -> int:
    """An even number, so that two streams can share them."""
    return 2 * max(1, round(seconds / seconds_each / 2))


def _choices(setup: Setup, peer: EncoderPeer, lengths: Lengths) -> Mapping[str, Sequence[Any]]:
    if lengths == QUERY:
        return {"option": peer.options, "streams": (1,), "batch_tokens": (1,)}
    return {"option": peer.options, "streams": (len(setup.cores), 1), "batch_tokens": _BATCH_TOKENS}
