"""`kvrelay status`: the workers that a gateway knows."""

import json
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from kvrelay.cli.options.client import ClientOptions
from kvrelay.cli.options.groups import with_option_groups

if TYPE_CHECKING:
    from kvrelay.client import ModelInfo, Worker

_DEFAULT_TIMEOUT_SECONDS = 10.0
_HEADINGS = ("ROLE", "NAME", "ADDRESS", "PID", "STATE", "ACTIVE", "WAITING", "KV BLOCKS")


@with_option_groups
def command(
    connection: ClientOptions,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Show the served model, and each worker's state and load.

    \b
    Examples:
      kvrelay status
      kvrelay status --json --target gateway.internal:50051
    """
    timeout = _DEFAULT_TIMEOUT_SECONDS if connection.timeout is None else connection.timeout
    with connection.connect() as client:
        model, workers = client.model_info(timeout=timeout), client.status(timeout=timeout)
    if as_json:
        print(json.dumps({"model": model.model, "workers": list(map(asdict, workers))}))
    else:
        print("\n".join([_headline(model), "", *_table(workers), *_notes(workers)]))


def _headline(model: "ModelInfo") -> str:
    return (
        f"{model.model}: {model.backend}, {model.quantization}, context {model.context_length}, "
        f"{'text and images' if model.accepts_images else 'text only'}"
    )


def _table(workers: "list[Worker]") -> list[str]:
    """Plain columns that are never cut to the terminal's width, so that grep and awk work."""
    rows = [_HEADINGS, *map(_cells, workers)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _cells(worker: "Worker") -> tuple[str, ...]:
    blocks = f"{worker.kv_blocks_in_use}/{worker.kv_blocks_total}"
    identity = (worker.role, worker.name or "-", worker.address, str(worker.pid or "-"))
    return (
        *identity,
        worker.state,
        f"{worker.active_requests}",
        f"{worker.waiting_requests}",
        blocks,
    )


def _notes(workers: "list[Worker]") -> list[str]:
    notes = [f"{w.address} is {w.state}: {w.reason}" for w in workers if w.reason]
    if not workers:
        notes.append("The gateway knows no workers.")
    live = [worker for worker in workers if worker.state != "down"]
    if len({worker.numerics for worker in live}) > 1:
        notes.append("These workers round differently, so one seed can give different tokens:")
        notes += [f"  {worker.name}: {worker.numerics}" for worker in live]
    return ["", *notes] if notes else []
