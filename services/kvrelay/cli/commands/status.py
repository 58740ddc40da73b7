"""`kvrelay status`: the workers that a gateway knows."""

import json
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from kvrelay.cli.options.client import ClientOptions
from kvrelay.cli.options.flags import with_option_groups
from kvrelay.cli.terminal import table_lines
from kvrelay.core.sampling_defaults import describe

if TYPE_CHECKING:
    from kvrelay.client import ModelInfo, Worker

_DEFAULT_TIMEOUT_SECONDS = 10.0
_JSON_FACTS = (
    "model",
    "task",
    "dimensions",
    "context_length",
    "bundle_context_length",
    "sampling_defaults",
)
_HEADINGS = ("ROLE", "NAME", "ADDRESS", "PID", "STATE", "ACTIVE", "WAITING", "KV BLOCKS")


@with_option_groups
def command(
    connection: ClientOptions,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Show the served model, what it is for, its context, and each worker's state and load.

    \b
    Examples:
      kvrelay status
      kvrelay status --json --target gateway.internal:50051
    """
    timeout = _DEFAULT_TIMEOUT_SECONDS if connection.timeout is None else connection.timeout
    with connection.connect() as client:
        model, workers = client.model_info(timeout=timeout), client.status(timeout=timeout)
    if as_json:
        facts = {name: getattr(model, name) for name in _JSON_FACTS}
        print(json.dumps(facts | {"workers": list(map(asdict, workers))}))
    else:
        rows = [_HEADINGS, *map(_cells, workers)]
        # An embedder's or a reranker's workers have neither roles that differ nor KV.
        table = table_lines([row[1:-1] for row in rows] if _encodes(model) else rows)
        print("\n".join([_headline(model), "", *table, "", *_notes(model, workers)]).rstrip())


def _encodes(model: "ModelInfo") -> bool:
    return model.task in ("embed", "rerank")


def _headline(model: "ModelInfo") -> str:
    length = model.context_length
    if model.task == "embed":
        use = f"embeds up to {length} tokens in {model.dimensions} dimensions"
    elif model.task == "rerank":
        use = f"reranks, with up to {length} tokens for a query and a document"
    else:
        use = f"context {length}, {'text and images' if model.accepts_images else 'text only'}"
    return f"{model.model}: {model.backend}, {model.quantization}, {use}"


def _cells(worker: "Worker") -> list[str]:
    blocks = f"{worker.kv_blocks_in_use}/{worker.kv_blocks_total}"
    identity = worker.role, worker.name or "-", worker.address, worker.pid or "-"
    load = worker.active_requests, worker.waiting_requests, blocks
    return list(map(str, (*identity, worker.state, *load)))


def _notes(model: "ModelInfo", workers: "list[Worker]") -> list[str]:
    defaults, whole = model.sampling_defaults, model.bundle_context_length
    notes = [f"Sampling defaults: {describe(defaults)}"] if defaults else []
    if short := [worker for worker in workers if 0 < worker.context_length < whole]:
        notes.append(f"These workers have KV memory for less than the bundle's context of {whole}:")
        notes += [f"  {worker.name}: {worker.context_length}" for worker in short]
    notes += [f"{w.address} is {w.state}: {w.reason}" for w in workers if w.reason]
    if not workers:
        notes.append("The gateway knows no workers.")
    live = [worker for worker in workers if worker.state != "down"]
    if len({worker.numerics for worker in live}) > 1:
        same, results = ("text", "numbers") if _encodes(model) else ("seed", "tokens")
        notes.append(
            f"These workers round differently, so one {same} can give different {results}:"
        )
        notes += [f"  {worker.name}: {worker.numerics}" for worker in live]
    return notes
