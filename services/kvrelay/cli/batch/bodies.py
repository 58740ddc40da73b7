"""Changes a line's body and its reply so that the output depends on nothing but the input."""

import json
from typing import Any, NamedTuple

from kvrelay.cli.batch.lines import GENERATING_URLS, Json, Request

_TIMES = ("created", "created_at", "completed_at")
# Speculation drafts more or less of a prediction as the load changes.
_PREDICTION_COUNTS = ("accepted_prediction_tokens", "rejected_prediction_tokens")


class Tokens(NamedTuple):
    prompt: int = 0
    cached: int = 0  # of the prompt's
    generated: int = 0


def body_to_send(request: Request) -> bytes:
    body = request.body | {"priority": 1}
    if (
        request.url in GENERATING_URLS
        and body.get("seed") in (None, -1)
        and not body.get("receipt")
    ):
        body["seed"] = int(request.id[:13], 16)  # 52 bits, which every JSON parser keeps exactly
    if request.url == "/v1/responses" and body.get("store") is None:
        # A stored response has a random id, and thousands would evict the tenant's conversations.
        body["store"] = False
    # The error handler writes a lone surrogate as the JSON escape that it came from.
    text = json.dumps(body, ensure_ascii=False, separators=(",", ":"))
    return text.encode(errors="backslashreplace")


def make_repeatable(request: Request, reply: Json) -> Tokens:
    """Reset, in place, what a reply takes from the clock, the cache or chance.

    Returns the counts as the server gave them.
    """
    for name in _TIMES:
        _take(reply, name)
    if request.url == "/v1/rerank" and "id" in reply:
        reply["id"] = f"rerank-{request.id}"
    usage = reply.get("usage") or {}
    for name in _PREDICTION_COUNTS:
        _take(usage.get("completion_tokens_details"), name)
    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
    if cached := _take(usage, "cache_read_input_tokens"):
        usage["input_tokens"] += cached  # Anthropic's count leaves the cached ones out
    return Tokens(
        usage.get("prompt_tokens") or usage.get("input_tokens") or 0,
        cached or _take(details, "cached_tokens"),
        usage.get("completion_tokens") or usage.get("output_tokens") or 0,
    )


def _take(fields: Any, name: str) -> int:
    """The number under `name`, which becomes 0."""
    if not (isinstance(fields, dict) and fields.get(name)):
        return 0
    value, fields[name] = fields[name], 0
    return value
