"""The results as Markdown."""

import json
from collections.abc import Iterator, Mapping

from benchmarks.compare import catalog
from benchmarks.compare.results import Line, RowResult, Side

_VERDICT = ("Ratio", "Range of ratios", "Rounds", "Target", "Met")


def markdown(rows: Mapping[str, RowResult]) -> str:
    parts = ["Each side's figure is its median. The ratio is the median of the rounds' ratios."]
    for group, heading in catalog.HEADINGS.items():
        names = [row.name for row in catalog.select(group) if row.name in rows]
        if lines := [line for name in names for line in rows[name].lines]:
            parts += [f"## {heading}", *_tables(lines)]
    machines = dict.fromkeys(_facts(row.machine) for row in rows.values())
    parts += ["## Machine", *machines, "## Settings"]
    parts += [f"`{name}`\n\n{_facts(row.notes)}" for name, row in rows.items() if row.notes]
    return "\n\n".join(parts) + "\n"


def _tables(lines: list[Line]) -> list[str]:
    """Lines share a table of peers only if they have the same unit and the same peers."""
    alike: dict[tuple[str, ...], list[Line]] = {}
    for line in lines:
        columns = (line.unit, *(peer.name for peer in line.peers)) if line.peers else ()
        alike.setdefault(columns, []).append(line)
    return [peers_table(each) if columns else table(each) for columns, each in alike.items()]


def table(lines: list[Line]) -> str:
    rows = [
        (
            line.title,
            _figure(line.ours, line.unit),
            _figure(line.theirs, line.unit),
            *_verdict(line),
        )
        for line in lines
    ]
    return _table(("Measure", "kvrelay", "Against", *_VERDICT), rows)


def peers_table(lines: list[Line]) -> str:
    """A column for each peer, with the fastest in bold."""

    def rates(line: Line) -> Iterator[str]:
        for side in line.ours, *line.peers:
            if not side.values:
                yield side.remark
                continue
            rate = number(side.median)
            if len(side.values) < len(line.ours.values):
                rate += " (one round)"
            rate = f"**{rate}**" if side.name == line.theirs.name else rate
            yield f"{rate} ({side.remark})" if side.remark else rate

    names = (side.name for side in (lines[0].ours, *lines[0].peers))
    rows = [(line.title, *rates(line), *_verdict(line)) for line in lines]
    return _table((f"Measure, in {lines[0].unit}", *names, *_VERDICT), rows)


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _table(headings: tuple[str, ...], rows: list[tuple[str, ...]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (headings, ["---"] * len(headings), *rows))


def _verdict(line: Line) -> tuple[str, ...]:
    goal, ratios = line.goal, line.ratios
    target = "" if goal.at_least is None else f"≥ {goal.at_least:g}x"
    target += "" if goal.at_most is None else f"≤ {goal.at_most:g}x"
    return (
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
