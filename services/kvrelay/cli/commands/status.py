"""`kvrelay status`: the models that a gateway serves, and its workers."""

import json
from collections.abc import Iterator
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
    "aliases",
    "base",
    "state",
    "reason",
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
    """Show each model's state, aliases, use and context, and each worker's state and load.

    \b
    Examples:
      kvrelay status
      kvrelay status --json --target gateway.internal:50051
    """
    timeout = _DEFAULT_TIMEOUT_SECONDS if connection.timeout is None else connection.timeout
    with connection.connect() as client:
        models, workers = client.list_models(timeout=timeout), client.status(timeout=timeout)
    if as_json:
        facts = [{name: getattr(model, name) for name in _JSON_FACTS} for model in models]
        first = facts[0] if facts else dict.fromkeys(_JSON_FACTS)
        print(json.dumps(first | {"models": facts, "workers": list(map(asdict, workers))}))
    else:
        print("\n\n".join("\n".join(lines) for lines in _paragraphs(models, workers) if lines))


def _paragraphs(models: "list[ModelInfo]", workers: "list[Worker]") -> Iterator[list[str]]:
    is_alone = len(models) == 1
    for model in models:
        own = [worker for worker in workers if is_alone or worker.model == model.model]
        yield _headlines(model, with_state=not is_alone or model.state != "ready")
        yield _table(own, _encodes(model))
        yield _notes(model, own)
    if not models:
        yield ["The gateway serves no model."]
    names = {model.model for model in models}
    if others := [worker for worker in workers if not is_alone and worker.model not in names]:
        yield ["Workers of no listed model:"]
        yield _table(others, encodes=False)
        yield _reasons(others)
    if not workers:
        yield ["The gateway knows no workers."]


def _encodes(model: "ModelInfo") -> bool:
    return model.task in ("embed", "rerank")


def _headlines(model: "ModelInfo", with_state: bool) -> list[str]:
    facts: list[str] = [model.state] if with_state and model.state else []
    if model.base:
        facts.append(f"an adapter on the workers of {model.base}")
    elif model.backend:  # a model that has not loaded has only its names and its state
        facts += [model.backend, model.quantization, _use(model)]
    lines = [f"{model.model}: {', '.join(facts)}"]
    if model.aliases:
        lines.append(f"Aliases: {', '.join(model.aliases)}")
    if model.reason:
        lines.append(f"Reason: {model.reason}")
    return lines


def _use(model: "ModelInfo") -> str:
    length = model.context_length
    if model.task == "embed":
        return f"embeds up to {length} tokens in {model.dimensions} dimensions"
    if model.task == "rerank":
        return f"reranks, with up to {length} tokens for a query and a document"
    return f"context {length}, {'text and images' if model.accepts_images else 'text only'}"


def _table(workers: "list[Worker]", encodes: bool) -> list[str]:
    """An embedder's or a reranker's workers have neither roles that differ nor KV."""
    rows = [row[1:-1] if encodes else row for row in (_HEADINGS, *map(_cells, workers))]
    return table_lines(rows) if workers else []


def _reasons(workers: "list[Worker]") -> list[str]:
    return [f"{w.address} is {w.state}: {w.reason}" for w in workers if w.reason]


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
    notes += _reasons(workers)
    live = [worker for worker in workers if worker.state != "down"]
    notes += [
        f"{worker.name} failed its self-test, so it takes over no answer and keeps no KV on disk: "
        f"{worker.self_test_failure}"
        for worker in live
        if worker.self_test_failure
    ]
    if len({worker.numerics for worker in live}) > 1:
        same, results = ("text", "numbers") if _encodes(model) else ("seed", "tokens")
        notes.append(
            f"These workers round differently, so one {same} can give different {results}:"
        )
        notes += [f"  {worker.name}: {worker.numerics}" for worker in live]
        if len({worker.role for worker in live}) > 1 and not _encodes(model):
            notes.append("A prefill worker serves only the decode workers that round as it does.")
    return notes
