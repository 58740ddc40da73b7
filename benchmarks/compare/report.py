"""The results as Markdown."""

import json
from collections.abc import Mapping

from benchmarks.compare.results import Line, RowResult, Side

_HEADINGS = ("Measure", "kvrelay", "Against", "Ratio", "Range of ratios", "Runs", "Target", "Met")


def markdown(rows: Mapping[str, RowResult]) -> str:
    lines = [line for row in rows.values() for line in row.lines]
    peer = [line for line in lines if line.theirs.name == "llama-server"]
    parts = [
        "Each side's figure is its median. The ratio is the median of the paired runs' ratios."
    ]
    if peer:
        parts += ["## Against llama-server", table(peer)]
    if others := [line for line in lines if line not in peer]:
        parts += ["## On its own", table(others)]
    machines = dict.fromkeys(_facts(row.machine) for row in rows.values())
    parts += ["## Machine", *machines, "## Settings"]
    parts += [f"`{name}`\n\n{_facts(row.notes)}" for name, row in rows.items()]
    return "\n\n".join(parts) + "\n"


def table(lines: list[Line]) -> str:
    rows = [_HEADINGS, ("---",) * len(_HEADINGS), *map(_cells, lines)]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _cells(line: Line) -> tuple[str, ...]:
    goal, ratios = line.goal, line.ratios
    target = "" if goal.at_least is None else f"≥ {goal.at_least:g}x"
    target += "" if goal.at_most is None else f"≤ {goal.at_most:g}x"
    return (
        line.title,
        _figure(line.ours, line.unit),
        _figure(line.theirs, line.unit),
        f"{number(line.ratio)}x{' lower' if goal.sooner and line.ratio >= 1 else ''}",
        f"{number(min(ratios))} to {number(max(ratios))}" if len(ratios) > 1 else "",
        str(len(ratios)),
        target,
        {True: "yes", False: "**no**", None: ""}[goal.met_by(line.ratio)],
    )


def _figure(side: Side, unit: str) -> str:
    label = side.name.removeprefix("kvrelay ")
    return f"{number(side.median)} {unit}" + ("" if label == "llama-server" else f" ({label})")


def _facts(facts: Mapping[str, object]) -> str:
    """Lists and tables of trials stay in the JSON."""
    return "\n".join(
        f"- {name}: `{value if isinstance(value, str) else json.dumps(value)}`"
        for name, value in facts.items()
        if "trials" not in name
    )
