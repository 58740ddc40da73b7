"""Real gateways and workers are killed under real streams and contexts."""

import os
import signal

import psutil
import pytest

from kvrelay.client import Client
from tests.cluster.test_serve import serving
from tests.support.cluster import PATIENCE, TRIES, wait_until
from tests.workers.fleet import text

pytestmark = pytest.mark.slow

LONG = {"seed": 1, "max_tokens": 1500, "regex": "(東京 |Ørje ){900}", "logprobs": 1}
SHORT = {"seed": 1, "max_tokens": 8, "ignore_eos": True, "logprobs": 1}


def content(answer):
    return answer.text, answer.token_ids, answer.logprobs, answer.finish_reason


def child(serve, role):
    (found,) = [each for each in psutil.Process(serve.pid).children() if role in each.cmdline()]
    return found


def test_serve_s_gateway_and_worker_die_under_streams_and_a_context(bundle_of, tmp_path):
    flags = "--prefill", 0, "--kv-disk", tmp_path / "disk", "--kv-disk-size", "8MB"
    with serving(bundle_of("llama"), tmp_path, *flags) as (serve, client):
        expected = client.generate("Go on", **LONG)
        for number in signal.SIGKILL, signal.SIGSTOP:
            for _ in range(TRIES):
                with client.stream("Go on", **LONG) as stream:
                    next(stream)
                    os.kill(child(serve, "gateway").pid, number)
                    list(stream)
                assert content(stream.answer) == content(expected)
                if stream.answer.stats.resumes:
                    break
            assert stream.answer.stats.resumes == 1
        assert "gateway is broken: it has stopped answering" in serve.log

        with Client(serve.address, timeout=PATIENCE) as other, other.context(text(400)) as context:
            files = len(expected.token_ids) // 64 + 400 // 64
            wait_until(lambda: len(list(tmp_path.rglob("*.kv"))) >= files, "the context's files")
            child(serve, "decode").kill()
            for position in None, 200:
                answer = context.generate([150], position=position, **SHORT)
                cold = client.generate([*text(400)[:position], 150], cache_prompt=False, **SHORT)
                assert content(answer) == content(cold)
        # The restarted worker has the old answer from its disk.
        old = [*client.tokenize("Go on"), *expected.token_ids[:700]]
        assert client.generate(old, max_tokens=1).stats.cached_tokens >= 640
        assert not client.status()[0].contexts
