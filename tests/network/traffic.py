"""Constant gRPC and HTTP requests, each compared with the answer that it first got."""

import itertools
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx

from kvrelay.client import Client
from tests.chaos.workload import make_requests, outcome
from tests.support.cluster import PATIENCE, wait_until

_STREAMS = 6

KEY = "a-key"


class Traffic:
    """`answers` are the gRPC ones so far. All of them share one connection."""

    def __init__(self, ip, port=50051, http_port=8000):
        self.answers = []
        self.http_answers = 0
        self._client = Client(f"{ip}:{port}", timeout=PATIENCE, api_key=KEY)
        self._http = httpx.Client(
            base_url=f"http://{ip}:{http_port}",
            timeout=PATIENCE,
            trust_env=False,
            headers={"x-api-key": KEY},
        )
        self._requests = make_requests([160] * 2 * _STREAMS, seed=1, images=True)
        self._salts = map(str, itertools.count())
        self._stop = threading.Event()

    def __enter__(self):
        expected = [outcome(self._ask(request)) for request in self._requests]
        cases = list(zip(self._requests, expected, strict=True))
        self._threads = ThreadPoolExecutor(_STREAMS + 1)
        self._loops = [
            self._threads.submit(self._repeat_grpc, cases[index::_STREAMS])
            for index in range(_STREAMS)
        ]
        self._loops.append(self._threads.submit(self._repeat_http, self._ask_http()))
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._threads.shutdown()
        self._client.close()
        self._http.close()
        for loop in self._loops:
            loop.result()

    def wait_until(self, condition, what):
        """Wait for `condition(answers from now on)`, and fail as soon as a request does."""
        start = len(self.answers)

        def met():
            for loop in self._loops:
                if loop.done():
                    loop.result()
            return condition(self.answers[start:])

        wait_until(met, what)

    def _repeat_grpc(self, cases):
        for request, expected in itertools.cycle(cases):
            if self._stop.is_set():
                return
            answer = self._ask(request)
            assert outcome(answer) == expected, f"request {answer.request_id} changed"
            self.answers.append(answer)

    def _repeat_http(self, expected):
        while not self._stop.is_set():
            assert self._ask_http() == expected
            self.http_answers += 1

    def _ask(self, request):
        # A fresh salt, so that every prompt is cold and needs a prefill worker.
        return request.send(self._client, next(self._salts), on_delta=lambda: None)

    def _ask_http(self):
        body = {"model": "any", "prompt": "The river", "seed": 1, "max_tokens": 200}
        body |= {"ignore_eos": True, "stream": True}
        with self._http.stream("POST", "/v1/completions", json=body) as response:
            assert response.status_code == 200, response.read()
            lines = [line for line in response.iter_lines() if line.startswith("data: ")]
        *events, last = (line.removeprefix("data: ") for line in lines)
        assert last == "[DONE]", last
        return "".join(json.loads(event)["choices"][0]["text"] for event in events)
