"""Why a request was turned away, as a metric's label."""

from kvrelay.core.errors import InvalidRequestError, OverloadedError, UnavailableError
from kvrelay.rpc.errors import DeadlineError, ForbiddenError, UnauthenticatedError


class TooManyRequestsError(OverloadedError):
    """Every place in the gateway is taken."""


class NoMemoryError(OverloadedError):
    """The gateway's memory for uploads or prompts is taken."""


class ContextsFullError(OverloadedError):
    """No decode worker has room for another lease."""


class QuarantinedError(UnavailableError):
    """Workers have lately died on this very prompt."""


class SlowUploadError(DeadlineError):
    """The request did not arrive in time."""


_CAUSES: dict[type[Exception], str] = {
    TooManyRequestsError: "gateway_full",
    NoMemoryError: "memory_full",
    ContextsFullError: "contexts_full",
    QuarantinedError: "quarantined",
    OverloadedError: "workers_full",
    SlowUploadError: "slow_upload",
    InvalidRequestError: "invalid",
    UnauthenticatedError: "no_key",
    ForbiddenError: "forbidden",
}


def cause_of(error: Exception) -> str | None:
    """None if `error` is a fault and no refusal."""
    return next((cause for kind, cause in _CAUSES.items() if isinstance(error, kind)), None)
