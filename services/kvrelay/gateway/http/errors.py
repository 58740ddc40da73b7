"""kvrelay's errors in OpenAI's shape, with the statuses that its SDKs act on."""

import logging
from typing import Any, NamedTuple

from fastapi import Response

from kvrelay.core.errors import InvalidRequestError, PromptTooLongError
from kvrelay.core.receipt import ReceiptMismatchError
from kvrelay.gateway.http.encoding import json_response
from kvrelay.rpc.errors import RETRY_AFTER_KEY, QuotaError, UnknownModelError, loggable, status_of
from kvrelay.rpc.logs import without_quotes
from kvrelay.rpc.tracing import current_span

log = logging.getLogger(__name__)


class BadFieldError(InvalidRequestError):
    """An invalid request, with the field to blame."""

    def __init__(self, param: str, message: str) -> None:
        super().__init__(message)
        self.param = param

    def __reduce__(self) -> tuple[Any, ...]:
        """Support pickling: a child process that parses a large body sends its error back."""
        return type(self), (self.param, str(self))


class TooLargeError(InvalidRequestError):
    """A body over the size limit. Anthropic's API answers it with 413."""


# Agents shorten their history when they see this error code.
TOO_LONG = "context_length_exceeded"
OVERLOADED = "overloaded"


class Failure(NamedTuple):
    """An error as an HTTP status, with the fields of OpenAI's error object."""

    status: int
    type: str
    code: str
    message: str
    param: str | None = None
    too_large: bool = False
    retry_after: int = 1

    def body(self) -> dict[str, Any]:
        # Some agents see only the message, and look for these words in it.
        preface = "the input exceeds the context window: " if self.code == TOO_LONG else ""
        fields = {name: getattr(self, name) for name in ("type", "param", "code")}
        return {"error": {"message": preface + self.message, **fields}}

    def headers(self) -> dict[str, str]:
        if self.status in (429, 503):
            return {RETRY_AFTER_KEY: str(self.retry_after)}
        return {"www-authenticate": "Bearer"} if self.status == 401 else {}

    def response(self) -> Response:
        return json_response(self.body(), self.status, self.headers())


_KINDS = {
    "INVALID_ARGUMENT": (400, "invalid_request_error", "invalid_request"),
    "UNAUTHENTICATED": (401, "authentication_error", "invalid_api_key"),
    "PERMISSION_DENIED": (403, "permission_error", "forbidden"),
    "NOT_FOUND": (404, "invalid_request_error", "not_found"),
    "RESOURCE_EXHAUSTED": (429, "rate_limit_error", OVERLOADED),
    "UNAVAILABLE": (503, "server_error", "unavailable"),
    "ABORTED": (503, "server_error", "unavailable"),
    "FAILED_PRECONDITION": (503, "server_error", "model_mismatch"),
    "DEADLINE_EXCEEDED": (504, "server_error", "timeout"),
}


def report(error: Exception) -> Failure:
    """Log and trace `error`, and describe it in the words that the gRPC API uses."""
    current_span().fail(error)
    code, message, _ = status_of(error)
    kind = _KINDS.get(code.name, (500, "server_error", "internal"))
    if code.name == "UNKNOWN":
        log.error("unexpected fault", exc_info=error)
    else:
        cause = without_quotes(str(error)) if kind[0] in (400, 403, 404) else loggable(error)
        log.info("HTTP %d: %s", kind[0], cause)
    param = error.param if isinstance(error, BadFieldError) else None
    failure = Failure(*kind, message, param, isinstance(error, TooLargeError))
    if isinstance(error, QuotaError):
        return failure._replace(code="rate_limit_exceeded", retry_after=error.retry_after)
    if isinstance(error, ReceiptMismatchError):
        return failure._replace(code="receipt_mismatch", param="receipt")
    if isinstance(error, UnknownModelError):
        return failure._replace(code="model_not_found", param="model")
    return failure._replace(code=TOO_LONG) if isinstance(error, PromptTooLongError) else failure
