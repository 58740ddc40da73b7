"""kvrelay's errors in Anthropic's shape, with the statuses that its SDKs act on."""

from typing import Any

from fastapi import Response

from kvrelay.gateway.http.errors import HEADERS, TOO_LONG, Failure, json_response
from kvrelay.rpc.logs import request_id

_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    405: "invalid_request_error",
    413: "request_too_large",
    504: "timeout_error",
    529: "overloaded_error",
}


def error_response(failure: Failure) -> Response:
    return json_response(error_body(failure), _status(failure), HEADERS.get(failure.status))


def error_body(failure: Failure) -> dict[str, Any]:
    error = {"type": _TYPES.get(_status(failure), "api_error"), "message": _message(failure)}
    return {"type": "error", "error": error, "request_id": request_id()}


def _status(failure: Failure) -> int:
    if failure.too_large:
        return 413
    # Here 429 would say that the caller has used up a quota of its own.
    return 529 if failure.status == 429 else failure.status


def _message(failure: Failure) -> str:
    if failure.code == TOO_LONG:
        # Agents look for these words, and then shorten their history.
        return f"prompt is too long: {failure.message}"
    if failure.param and "[" in failure.param and failure.param not in failure.message:
        return f"{failure.param}: {failure.message}"
    return failure.message
