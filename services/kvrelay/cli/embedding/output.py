"""Writes vectors as JSON lines on standard output, and progress on a terminal."""

import json
import sys
from collections.abc import Iterable, Iterator
from functools import cache

from rich.console import Console
from rich.progress import Progress

from kvrelay.cli.embedding.batching import Vectors
from kvrelay.cli.embedding.inputs import Record


def write_vectors(batches: Iterable[tuple[list[Record], Vectors]], total_bytes: int | None) -> None:
    """Write each batch as it comes. `total_bytes` is the input's size, if that is known."""
    console = Console(stderr=True)
    # Vectors that go to the terminal show the progress themselves, and would tear the bar.
    hidden = not console.is_interactive or sys.stdout.isatty()
    bar = Progress(console=console, transient=True, redirect_stdout=False)
    task = bar.add_task("0 texts", total=total_bytes)
    texts = truncated = 0
    if not hidden:
        bar.start()
    try:
        for records, result in batches:
            print("\n".join(_json_lines(records, result)), flush=True)
            texts, truncated = texts + len(records), truncated + len(result.truncated)
            size = sum(record.size for record in records)
            bar.update(task, advance=size, description=f"{texts:,} texts")
    finally:
        if not hidden:
            bar.stop()
    if truncated or not hidden:
        print(f"Texts embedded: {texts:,}. Truncated: {truncated:,}.", file=sys.stderr)


def _json_lines(records: list[Record], result: Vectors) -> Iterator[str]:
    truncated = set(result.truncated)
    for index, (record, vector) in enumerate(zip(records, result.vectors, strict=True)):
        facts = {"source": record.source, "line": record.line, "truncated": index in truncated}
        values = _template(len(vector)).format(*map(float, vector))
        yield f'{json.dumps(record.kept | facts)[:-1]}, "embedding": [{values}]}}'


@cache
def _template(dimensions: int) -> str:
    """Nine digits name a float32 exactly. `json` would print seventeen."""
    return ", ".join(["{:.9}"] * dimensions)
