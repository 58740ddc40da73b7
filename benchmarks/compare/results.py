"""The figures, and the file that keeps them. Measuring a row again replaces it there."""

import json
import math
import statistics
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from benchmarks.compare.setup import BenchmarkError


@dataclass(frozen=True)
class Goal:
    """The ratio is ours over theirs. With `sooner` it is theirs over ours: a gain in latency."""

    at_least: float | None = None
    at_most: float | None = None
    sooner: bool = False

    def met_by(self, ratio: float) -> bool | None:
        if self.at_least is not None:
            return ratio >= self.at_least
        return None if self.at_most is None else ratio <= self.at_most


@dataclass(frozen=True)
class Side:
    """A table of peers shows the `remark` beside the figure, or in place of one that is missing."""

    name: str
    values: list[float]
    remark: str = ""

    @property
    def median(self) -> float:
        return statistics.median(self.values)


@dataclass(frozen=True)
class Line:
    """One line of the table. The sides' values pair up by position.

    Where `theirs` is the fastest of several peers, `peers` has them all.
    """

    title: str
    unit: str
    ours: Side
    theirs: Side
    goal: Goal
    peers: tuple[Side, ...] = ()

    @property
    def ratios(self) -> list[float]:
        above, below = (self.theirs, self.ours) if self.goal.sooner else (self.ours, self.theirs)
        pairs = zip(above.values, below.values, strict=True)
        # A goodput can be zero. Zero against zero is a draw.
        return [a / b if b else math.inf if a else 1.0 for a, b in pairs]

    @property
    def ratio(self) -> float:
        return statistics.median(self.ratios)

    @classmethod
    def from_json(cls, line: dict[str, Any]) -> Self:
        sides = Side(**line["ours"]), Side(**line["theirs"])
        peers = tuple(Side(**peer) for peer in line.get("peers", ()))
        return cls(line["title"], line["unit"], *sides, Goal(**line["goal"]), peers)


@dataclass(frozen=True)
class RowResult:
    lines: list[Line]
    notes: dict[str, Any]
    machine: dict[str, str]
    seconds: float


def load(path: Path) -> dict[str, RowResult]:
    if not path.exists():
        return {}
    try:
        return {
            name: RowResult(**row | {"lines": [Line.from_json(line) for line in row["lines"]]})
            for name, row in json.loads(path.read_text()).items()
        }
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise BenchmarkError(f"{path} is not a results file: {error!r:.100}") from error


def save(path: Path, name: str, row: RowResult) -> None:
    rows = load(path) | {name: row}
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps({n: asdict(each) for n, each in rows.items()}, indent=1) + "\n")
    partial.replace(path)
