"""Texts to embed, cut from what the repository and Python's standard library already hold.

They are the same on every run with the same release of Python.
"""

import inspect
import random
from collections.abc import Callable, Collection
from functools import cache
from importlib import import_module
from importlib.resources import files
from pathlib import Path
from pydoc_data.topics import topics

# The least and the most words.
Lengths = tuple[int, int]
SHORT: Lengths = (10, 80)

_MODULES = ("argparse", "calendar", "difflib", "fractions", "heapq", "statistics", "textwrap")


def varied_texts(count: int = 500) -> list[str]:
    """All different. The kinds take turns, so a smaller count gives the start of a larger one."""
    rng = random.Random(0)
    kinds: list[Callable[[], str]] = [
        lambda: _passage(rng, _prose(), SHORT),
        lambda: _other_language(rng),
        lambda: _code(rng),
        lambda: _word(rng),
        # Models stop at 128 to 512 tokens. These fall on both sides of each such limit.
        lambda: _passage(rng, _english(), (90, 420)),
        lambda: _passage(rng, _english(), (520, 900)),
        lambda: _passage(rng, _prose(), (2, 9)),
        lambda: _passage(rng, _manual(), SHORT),
        lambda: _passage(rng, _prose(), SHORT),
        lambda: _passage(rng, _prose(), (80, 200)),
    ]
    texts: dict[str, None] = {}
    turn = 0
    while len(texts) < count:
        texts[kinds[turn % len(kinds)]()] = None
        turn += 1
    return list(texts)


def passages(count: int, lengths: Lengths, seed: str, unlike: Collection[str] = ()) -> list[str]:
    """English, half of it prose and half Python's manual. They may overlap, but all differ."""
    rng = random.Random(seed)
    texts: dict[str, None] = {}
    while len(texts) < count:
        if (text := _passage(rng, rng.choice([_prose(), _manual()]), lengths)) not in unlike:
            texts[text] = None
    return list(texts)


def _passage(rng: random.Random, words: list[str], lengths: Lengths) -> str:
    return " ".join(_stretch(rng, words, lengths))


def _stretch(rng: random.Random, parts: list[str], lengths: Lengths) -> list[str]:
    length = min(rng.randint(*lengths), len(parts))
    start = rng.randint(0, len(parts) - length)
    return parts[start : start + length]


def _other_language(rng: random.Random) -> str:
    # Cut by characters, since some scripts have no spaces.
    paragraph = rng.choice(_calibration("languages").strip().split("\n\n"))
    return "".join(_stretch(rng, list(paragraph), (20, 240))).strip()


def _code(rng: random.Random) -> str:
    return "\n".join(_stretch(rng, _source_lines(), (3, 25)))


def _word(rng: random.Random) -> str:
    return rng.choice([word for word in _stretch(rng, _prose(), (200, 200)) if word.isalpha()])


@cache
def _english() -> list[str]:
    return _prose() + _manual()[: len(_prose())]


@cache
def _prose() -> list[str]:
    own = Path(__file__).with_name("prose.txt").read_text(encoding="utf-8")
    return " ".join([own, *map(_calibration, ("articles", "everyday", "questions"))]).split()


@cache
def _manual() -> list[str]:
    """Without the rules of its tables and headings, which take a token for each character."""
    words = " ".join(topics[name] for name in sorted(topics)).split()
    return [word for word in words if len(word) < 4 or any(map(str.isalnum, word))]


@cache
def _source_lines() -> list[str]:
    sources = (inspect.getsource(import_module(name)) for name in _MODULES)
    return [line for source in sources for line in source.splitlines() if line.strip()]


@cache
def _calibration(name: str) -> str:
    return (files("kvrelay.hub") / "calibration_text" / f"{name}.txt").read_text(encoding="utf-8")
