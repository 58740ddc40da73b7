"""Reads one line of the file: a request and its reply, in the forms in which people save them."""

import json
from dataclasses import dataclass
from typing import Any

from kvrelay.cli.batch.lines import Json, fields_of
from kvrelay.cli.verify.answers import Answer, answer_in, url_of
from kvrelay.core.errors import InvalidRequestError, shorten
from kvrelay.core.receipt import Receipt
from kvrelay.core.validation import is_deeper
from kvrelay.gateway.http.responses.body import referent

_MAX_DEPTH = 200  # well below Python's recursion limit
# Arguments of the official clients that are no part of a body, and what asks for a stream.
_NOT_SENT = ("extra_body", "extra_headers", "extra_query", "timeout", "stream", "stream_options")
# The keys around a body in the lines of a batch's input and output.
_OF_AN_ENVELOPE = {
    *("custom_id", "method", "url", "body"),
    *("id", "response", "error", "status_code", "request_id"),
}


@dataclass(frozen=True)
class SavedExchange:
    """`body` is the request that asks `url` for the answer again, whole and not streamed."""

    url: str
    body: Json
    receipt: Receipt
    answer: Answer


def read_exchange(raw: bytes) -> SavedExchange:
    """Raises a KvrelayError that says why the line cannot be verified."""
    fields = fields_of(raw, _unambiguous)
    request, reply = _body(fields, "request"), _body(fields, "response")
    if reply.get("error"):
        raise InvalidRequestError("the response is an error, and has no answer")
    url = url_of(reply)
    extra = request.get("extra_body")
    body = {name: value for name, value in request.items() if name not in _NOT_SENT}
    body |= extra if isinstance(extra, dict) else {}
    if not (receipt := reply.get("receipt") or body.get("receipt")):
        raise InvalidRequestError(
            "the response has no receipt; save the whole reply, with the fields that kvrelay adds"
        )
    body["receipt"] = receipt
    if url == "/v1/responses":
        _require_whole_input(body)
        body["store"] = False
    return SavedExchange(url, body, Receipt.parse(receipt), answer_in(reply))


def _unambiguous(pairs: list[tuple[str, Any]]) -> Json:
    """A reader could take the first of two values for a key, where the last was verified."""
    fields = dict(pairs)
    for key, value in pairs if len(fields) < len(pairs) else ():
        if value != fields[key]:
            raise InvalidRequestError(f"the line has two values for the key {shorten(key)}")
    return fields


def _body(fields: Json, name: str) -> Json:
    """The body under `name`. It may be JSON text, or be inside a line of a batch's files."""
    value: Any = fields.get(name)
    if isinstance(value, str):
        try:
            value = json.loads(value, object_pairs_hook=_unambiguous)
        except InvalidRequestError:
            raise
        except (ValueError, RecursionError):
            raise InvalidRequestError(f"{name} is text, but not a JSON body") from None
    if name == "response" and isinstance(value, list):
        raise InvalidRequestError("response is a list; save the reply that a stream adds up to")
    for envelope in "response", "body":
        if isinstance(value, dict) and isinstance(value.get(envelope), dict):
            if others := value.keys() - _OF_AN_ENVELOPE:
                raise InvalidRequestError(
                    f"the {name} has both `{envelope}` and {shorten(min(others))}, so it is not "
                    "clear which body is meant"
                )
            value = value[envelope]
    if not isinstance(value, dict):
        raise InvalidRequestError(
            f'the line has no {name}; it must be {{"request": BODY, "response": BODY}}'
        )
    if is_deeper(value, _MAX_DEPTH):
        raise InvalidRequestError(f"the {name} is nested more than {_MAX_DEPTH} deep")
    return value


def _require_whole_input(body: Json) -> None:
    items = body["input"] if isinstance(body.get("input"), list) else []
    if body.get("previous_response_id"):
        what = "previous_response_id"
    elif any(referent(item) is not None for item in items):
        what = "an item_reference"
    else:
        return
    raise InvalidRequestError(
        f"the request has {what}, which only the server that stored it can read; "
        "save the whole conversation as its input"
    )
