"""What the embedding rows ask of every side, and kvrelay's side of it, over HTTP."""

import asyncio
import base64
import http.client
import json
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from benchmarks.compare.servers import PATIENCE, Embedding
from benchmarks.compare.setup import BenchmarkError
from benchmarks.embedding_texts import Lengths, passages

QUERY: Lengths = (6, 12)
_REQUEST_TEXTS = 2048


@dataclass(frozen=True)
class Embedded:
    """Each job's `seconds`, and the `tokens` and `vectors` of them all."""

    seconds: list[float]
    tokens: int
    vectors: np.ndarray


# Does the jobs one after another. Each is a list of texts.
Embed = Callable[[Sequence[list[str]]], Awaitable[Embedded]]


class NewTexts:
    """Never gives a text twice, so that no cache can help."""

    def __init__(self) -> None:
        self._given: set[str] = set()

    def take(self, count: int, lengths: Lengths, seed: str) -> list[str]:
        texts = passages(count, lengths, seed, unlike=self._given)
        self._given.update(texts)
        return texts


class Connection(http.client.HTTPConnection):
    """Kept alive. It is this light so that the client adds little to a query of a millisecond."""

    def __init__(self, server: Embedding) -> None:
        super().__init__(server.host, server.port, timeout=PATIENCE)
        self._model = json.loads(self._exchange("GET", "/v1/models"))["data"][0]["id"]

    def bodies(self, texts: list[str]) -> list[bytes]:
        """The requests of one job."""
        fields = {"model": self._model, "encoding_format": "base64", "truncate": True}
        parts = (texts[at : at + _REQUEST_TEXTS] for at in range(0, len(texts), _REQUEST_TEXTS))
        return [json.dumps(fields | {"input": part}).encode() for part in parts]

    def timed(self, bodies: list[bytes]) -> tuple[float, list[bytes]]:
        """The seconds to the last byte, and the answers."""
        began = time.perf_counter()
        answers = [self._exchange("POST", "/v1/embeddings", body) for body in bodies]
        return time.perf_counter() - began, answers

    def _exchange(self, method: str, path: str, body: bytes | None = None) -> bytes:
        try:
            self.request(method, path, body, {"Content-Type": "application/json"})
            response = self.getresponse()
            answer = response.read()
        except http.client.HTTPException as error:
            raise BenchmarkError(f"a request to kvrelay failed: {error!r}") from error
        if response.status != http.HTTPStatus.OK:
            raise BenchmarkError(f"kvrelay answered {response.status}: {answer[:300]!r}")
        return answer


async def through_http(server: Embedding, jobs: Sequence[list[str]]) -> Embedded:
    def embed() -> Embedded:
        # A new connection each time, since the server closes one that idles during others' turns.
        with closing(Connection(server)) as connection:
            done = [connection.timed(bodies) for bodies in list(map(connection.bodies, jobs))]
        answers = [answer for _, each in done for answer in each]
        return Embedded([seconds for seconds, _ in done], *read(answers, sum(map(len, jobs))))

    return await asyncio.to_thread(embed)


def read(answers: list[bytes], texts: int) -> tuple[int, np.ndarray]:
    """The tokens that kvrelay counted, and the vectors."""
    parsed = list(map(json.loads, answers))
    vectors = [unpack(item["embedding"]) for answer in parsed for item in answer["data"]]
    if len(vectors) != texts:
        raise BenchmarkError(f"kvrelay sent {len(vectors)} vectors for {texts} texts")
    return sum(answer["usage"]["prompt_tokens"] for answer in parsed), np.stack(vectors)


def unpack(packed: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(packed), "<f4")
