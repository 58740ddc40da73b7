"""The log as one JSON object a line, with whatever else Python would write to standard error."""

import io
import json
import logging
import sys
import threading
from datetime import UTC, datetime
from typing import Any, TextIO

from kvrelay.rpc.tracing import current_span

log = logging.getLogger(__name__)


class JsonFormatter(logging.Formatter):
    """For records that have been given a `service` and a `request_id`."""

    def format(self, record: logging.LogRecord) -> str:
        labels = vars(record)
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "service": labels["service"],
            "logger": record.name,
            "request_id": None if labels["request_id"] == "-" else labels["request_id"],
            "message": record.getMessage().rstrip(),
            **current_span().ids,
        }
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        return json.dumps(entry)


def capture_standard_error(handler: "logging.StreamHandler[TextIO]") -> None:
    """Send warnings, uncaught exceptions and stray text through `handler` from now on."""
    logging.captureWarnings(True)
    sys.excepthook = _log_uncaught
    threading.excepthook = lambda fault: _log_uncaught(*fault[:3])
    sys.stderr = _StrayText(handler)


def logging_as_json() -> bool:
    return isinstance(sys.stderr, _StrayText)


def _log_uncaught(*fault: Any) -> None:
    log.error("uncaught exception", exc_info=fault)


class _StrayText(io.TextIOBase):
    """Stands in for standard error, to which torch and the hub's client attach their own logs."""

    def __init__(self, handler: "logging.StreamHandler[TextIO]") -> None:
        self._handler = handler
        self._unfinished = ""

    def write(self, text: str) -> int:
        self._unfinished += text
        if self._unfinished.endswith("\n"):
            lines, self._unfinished = self._unfinished, ""
            if lines.strip():
                self._emit(lines)
        return len(text)

    def fileno(self) -> int:
        return self._handler.stream.fileno()

    def _emit(self, text: str) -> None:
        # Not `handle`, which reports a broken stream on standard error, and so would never end.
        record = logging.LogRecord("stderr", logging.WARNING, "", 0, text, None, None)
        self._handler.filter(record)
        self._handler.stream.write(self._handler.format(record) + "\n")
        self._handler.flush()
