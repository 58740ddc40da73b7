"""The results as pictures."""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.compare.report import number
from benchmarks.compare.results import Line, RowResult

_BLUE, _ORANGE, _GREY = "#2b6cb0", "#dd6b20", "#a0aec0"
_DPI = 100
_WIDE_TICKS = (0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100, 200, 500)
_CLOSE_TICKS = (0.25, 0.5, 0.75, 1, 1.5, 2, 3, 5)


def draw(rows: Mapping[str, RowResult], folder: Path) -> None:
    """ratios.png is the headline, server.png is against llama-server, split.png the mixed load."""
    lines = [line for row in rows.values() for line in row.lines]
    if fastest := [replace(x, title=f"{x.title} ({x.theirs.name})") for x in lines if x.peers]:
        title = "kvrelay against the fastest peer on each measure, on two threads"
        _ratios(fastest, title).savefig(folder / "ratios.png", dpi=_DPI)
    # A logarithmic axis has no place for a goodput of zero.
    peer = [x for x in lines if x.theirs.name == "llama-server" and 0 < x.ratio < math.inf]
    if peer:
        title = "kvrelay's gain over llama-server, on the same cores"
        _ratios(peer, title).savefig(folder / "server.png", dpi=_DPI)
    if mixed := [rows[name].lines for name in ("split-gaps", "gaps") if name in rows]:
        _split(mixed).savefig(folder / "split.png", dpi=_DPI)


def _ratios(lines: list[Line], title: str) -> Figure:
    figure = Figure((9.5, 1.2 + 0.34 * len(lines)), layout="constrained")
    axes = figure.subplots()
    reach = [1.0]
    for at, line in enumerate(lines):
        ratios = [ratio for ratio in line.ratios if 0 < ratio < math.inf] or [line.ratio]
        axes.barh(at, line.ratio - 1, 0.6, left=1, color=_BLUE if line.ratio >= 1 else _ORANGE)
        axes.hlines(at, min(ratios), max(ratios), color="black", linewidth=1)
        right = max(*ratios, 1)
        label = f"{number(line.ratio)}x"
        axes.annotate(label, (right, at), (7, 0), textcoords="offset points", va="center")
        reach += [right, min(ratios)]
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log")
    ticks = _WIDE_TICKS if max(reach) / min(reach) > 8 else _CLOSE_TICKS
    axes.set_xticks(ticks, [f"{tick:g}x" for tick in ticks])
    axes.set_xlim(min(reach) / 1.2, max(reach) * (1.2 * max(reach) / min(reach)) ** 0.18)
    axes.minorticks_off()
    axes.set_yticks(range(len(lines)), [line.title for line in lines])
    axes.invert_yaxis()
    axes.set_xlabel("median of the rounds; line: range")
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(title)
    return figure


def _split(rows: list[list[Line]]) -> Figure:
    figure = Figure((7, 5), layout="constrained")
    panels = list(zip(*rows, strict=True))
    for index, lines in enumerate(panels):
        axes = figure.add_subplot(len(panels), 1, index + 1)
        sides = [lines[-1].ours, *(line.theirs for line in lines)]
        colours = [_BLUE, *[_GREY] * len(lines)]
        bars = axes.barh([s.name for s in sides], [s.median for s in sides], 0.7, color=colours)
        axes.bar_label(bars, [f"{number(s.median)} {lines[0].unit}" for s in sides], padding=4)
        axes.set_title(lines[0].title, loc="left")
        axes.margins(x=0.18)
        axes.set_xticks([])
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    return figure
