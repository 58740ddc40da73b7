"""`kvrelay prefill` and `kvrelay decode` as processes."""

import asyncio
import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import asynccontextmanager, suppress

import httpx
import pytest

from kvrelay.rpc.logs import REQUEST_ID_KEY
from kvrelay.rpc.worker_messages import decode_request
from tests.rpc.stand_in import SERVING, ask, health_of
from tests.workers.fleet import job_of, text, tokens_of, until

KVRELAY = [sys.executable, "-m", "kvrelay.cli"]


def environment(**variables):
    ours = {name: value for name, value in os.environ.items() if not name.startswith("KVRELAY_")}
    return ours | {f"KVRELAY_{name.upper()}": str(value) for name, value in variables.items()}


@asynccontextmanager
async def running(*arguments, **variables):
    process = await asyncio.create_subprocess_exec(
        *KVRELAY, *map(str, arguments), env=environment(**variables), stderr=subprocess.PIPE
    )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()


@pytest.mark.slow
async def test_two_processes_answer_log_one_id_and_exit_cleanly(fleet, tmp_path):
    files = tmp_path / "prefill.json", tmp_path / "decode.json"
    common = {"port": 0, "threads": 1, "kv_cache_size": "4MB"}
    flags = ["--name", "left", "--no-prefix-cache", "--ready-file", files[0], "--health-port", 0]
    variables = {"name": "right", "ready_file": files[1], "metrics_port": 0}
    networks = "127.0.0.2/32,127.0.0.1/32"
    async with (
        running("prefill", fleet.bundle.path, *flags, **common) as prefill,
        running(
            "decode", model=fleet.bundle.path, allow_prefill=networks, **variables, **common
        ) as decode,
    ):
        job = job_of(text(100))
        expected = await fleet.alone(job)
        await until(lambda: all(file.exists() for file in files))
        left, right = (json.loads(file.read_text()) for file in files)
        request = decode_request(job, fleet.bundle.fingerprint, prefill_address=left["address"])
        first, *rest = await ask(
            right["address"], request=request, metadata=[(REQUEST_ID_KEY, "the-request")]
        )
        assert (first.started.prefill_worker, first.started.decode_worker) == ("left", "right")
        assert tokens_of(rest) == expected

        assert await health_of(f"127.0.0.1:{left['health_port']}") == SERVING
        async with httpx.AsyncClient(trust_env=False, timeout=60) as http:
            page = await http.get(f"http://127.0.0.1:{right['metrics_port']}/metrics")
        assert f"kvrelay_kv_pool_blocks {(4 << 20) // (64 * fleet.position_bytes)}.0" in page.text

        prefill.send_signal(signal.SIGTERM)
        decode.send_signal(signal.SIGINT)
        for process in (prefill, decode):
            _, log = await process.communicate()
            assert process.returncode == 0
            assert b"[the-request]" in log and b"Traceback" not in log
    assert not any(file.exists() for file in files)


def refusal(*arguments):
    done = subprocess.run(
        [*KVRELAY, *map(str, arguments)], env=environment(port=0), capture_output=True, text=True
    )
    assert done.returncode and "Traceback" not in done.stderr
    return done.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--allow-prefill", "example"], "--allow-prefill takes networks"),
        (["--mtls-cert", "only.pem"], "needs all of"),
        (["--drain-seconds", "nan"], "not a number of seconds"),
        pytest.param(["--kv-cache-size", "1KB"], "context", marks=pytest.mark.slow),
    ],
)
def test_bad_flags_are_refused(bundle_of, flags, cause):
    assert cause in refusal("decode", bundle_of("llama").path, *flags)


def test_a_used_port_is_refused_before_the_model_is_read(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"{port}: Address already in use" in refusal("prefill", tmp_path, "--port", port)
