"""Exporting and logging are set up once for a process, so each case has one of its own."""

import json
import os
import signal
import socket
import subprocess
import sys
from datetime import datetime

import pytest

from tests.observability.collector import otlp_env
from tests.support.cluster import KVRELAY, hold_port

pytestmark = pytest.mark.slow

PROTOCOLS = ("grpc", "http/protobuf")
TRACING = """
import sys, time
from kvrelay.rpc.logs import configure_logging
from kvrelay.rpc.tracing import server_span
from kvrelay.rpc.tracing_export import exporting_traces
configure_logging("test")
with exporting_traces("decode", "decode-7"):
    for _ in range({spans}):
        with server_span("call", None):
            pass
    last = time.time()
print(last, "opentelemetry.sdk" in sys.modules)
"""
NOISY = """
import logging, sys, threading, warnings
from kvrelay.rpc.logs import configure_logging, request_scope
from kvrelay.rpc.tracing import server_span
configure_logging("test", "info", "json")
with request_scope("abc"), server_span("call", f"00-{'1' * 32}-{'2' * 16}-01"):
    logging.getLogger("kvrelay.any").info("two\\nlines, a %s and \\ud800", '"quote"')
logging.getLogger("uvicorn.error").warning("from uvicorn")
warnings.warn("a warning")
print("stray", "text", file=sys.stderr)
thread = threading.Thread(target=lambda: [][0])
thread.start()
thread.join()
1 / 0
"""
CRASHING = """
import ctypes, resource
from kvrelay.rpc.logs import configure_logging
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
configure_logging("test", "info", "{format}")
def bad_kernel():
    ctypes.string_at(0)
bad_kernel()
"""


def python(code, env=None):
    command = [sys.executable, "-c", code]
    return subprocess.run(command, env=os.environ | (env or {}), capture_output=True, text=True)


def test_without_variables_the_sdk_is_not_loaded():
    done = python(TRACING.format(spans=1))
    assert (done.stdout.split()[1], done.stderr) == ("False", "")


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_spans_are_flushed_at_exit_under_the_name_given(collector, protocol):
    env = {"OTEL_BSP_SCHEDULE_DELAY": "600000", "OTEL_RESOURCE_ATTRIBUTES": "service.name=mine"}
    python(TRACING.format(spans=3), collector.env(protocol) | env)
    names = [(span.service, span.resource["service.instance.id"]) for span in collector.spans()]
    assert names == [("mine", "decode-7")] * 3


def test_the_sampler_is_the_variables(collector):
    done = python(
        TRACING.format(spans=3), collector.env("grpc") | {"OTEL_TRACES_SAMPLER": "always_off"}
    )
    assert (done.stdout.split()[1], collector.spans()) == ("True", [])


@pytest.mark.parametrize("missing", ["opentelemetry.sdk", "opentelemetry.exporter"])
def test_a_missing_extra_is_one_line_and_no_failure(collector, missing):
    hide = f"import sys; sys.modules['{missing}'] = None"
    done = python(hide + TRACING.format(spans=1), collector.env("grpc"))
    (line,) = done.stderr.splitlines()
    assert (done.returncode, "kvrelay[otel]" in line) == (0, True)


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("silent", [False, True], ids=["refusing", "silent"])
def test_a_collector_that_is_down_costs_one_line_and_does_not_hold_the_exit(protocol, silent):
    # More spans than the queue holds, and an export that would outlast the test's own limit.
    with socket.create_server(("127.0.0.1", 0)) if silent else hold_port() as port:
        env = otlp_env(port.getsockname()[1], protocol) | {"OTEL_EXPORTER_OTLP_TIMEOUT": "3600"}
        done = python(TRACING.format(spans=5000), env)
    waited = datetime.now().timestamp() - float(done.stdout.split()[0])
    (line,) = done.stderr.splitlines()
    assert (done.returncode, "tracing: " in line) == (0, True)
    assert waited < 20  # the SDK's own limit is 30


def test_everything_that_python_writes_is_a_json_object_on_one_line():
    done = python(NOISY)
    own, uvicorn, warning, stray, thread, fatal = map(json.loads, done.stderr.splitlines())
    assert datetime.fromisoformat(own.pop("time")).tzinfo
    assert own == {
        "level": "info",
        "service": "test",
        "logger": "kvrelay.any",
        "request_id": "abc",
        "message": 'two\nlines, a "quote" and \ud800',
        "trace_id": "1" * 32,
        "span_id": "2" * 16,
    }
    assert (uvicorn["message"], uvicorn["request_id"]) == ("from uvicorn", None)
    assert "trace_id" not in uvicorn
    assert "a warning" in warning["message"]
    assert stray["message"] == "stray text"
    assert "IndexError" in thread["traceback"]
    assert "ZeroDivisionError" in fatal["traceback"]
    assert done.returncode == 1


@pytest.mark.parametrize("format", ["text", "json"])
def test_a_crash_in_native_code_says_where_it_was(format):
    done = python(CRASHING.format(format=format), {"PYTHONFAULTHANDLER": ""})
    assert (done.returncode, "in bad_kernel" in done.stderr) == (-signal.SIGSEGV, True)


@pytest.mark.parametrize(
    "command", [["gateway", "--decode=127.0.0.1:1"], ["prefill"], ["decode"], ["serve"]]
)
def test_a_failure_to_start_is_json(command, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        line = [*KVRELAY, *command, "--port", port, tmp_path]
        done = subprocess.run(
            line, env=os.environ | {"KVRELAY_LOG_FORMAT": "json"}, capture_output=True
        )
    entry = json.loads(done.stderr)
    assert (done.returncode, entry["level"], port in entry["message"]) == (1, "error", True)


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "http/json"),
        ("OTEL_TRACES_EXPORTER", "nowhere"),
        ("OTEL_BSP_MAX_QUEUE_SIZE", "-1"),
    ],
)
def test_a_bad_variable_stops_the_start(collector, variable, value):
    done = python(TRACING.format(spans=1), collector.env("grpc") | {variable: value})
    assert "StartupError: " in done.stderr.splitlines()[-1]
    assert "OTEL_" in done.stderr.splitlines()[-1]
