"""Keeps a fault in one request's own work from stopping the engine."""

import logging

from kvrelay.core.errors import ComputeError, KvrelayError

logger = logging.getLogger(__name__)


def request_fault(error: Exception, work: str) -> KvrelayError:
    """The error that ends the request. An unexpected one may hold anything, so is only logged."""
    if isinstance(error, KvrelayError):
        return error
    logger.error("unexpected fault while %s", work, exc_info=error)
    return ComputeError(f"internal error while {work}; the log has the cause")
