"""Starts each kind of server on given cores, and checks every answer that it gives."""

import asyncio
import json
import socket
import sys
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import httpx

from benchmarks.compare import bundles
from benchmarks.compare.peers import gguf
from benchmarks.compare.processes import pinned
from benchmarks.compare.setup import BenchmarkError, Bits, Model, Setup
from kvrelay.bench.targets import RequestTiming, Target, open_openai, send
from kvrelay.bench.workloads import Query
from kvrelay.client import AsyncClient

PATIENCE = 600.0  # seconds
_LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class KvrelayConfig:
    """`threads` is for each worker. `cores` is how many the whole cluster is pinned to.

    Speculation is off unless asked for, since it would guess the made-up answers of `loads`.
    """

    model: Model
    threads: int
    cores: int
    split: bool = False
    flags: tuple[str, ...] = ()
    bits: Bits = 8
    speculate: bool = False

    @property
    def name(self) -> str:
        if self.speculate:
            return "kvrelay speculating"
        return "kvrelay split" if self.split else "kvrelay colocated"


@dataclass(frozen=True)
class PeerConfig:
    """`context` is for each slot. A `batch` of None leaves llama-server's defaults."""

    model: Model
    threads: int
    slots: int
    context: int
    flash_attention: bool = True
    batch: int | None = None
    unified_kv: bool = False

    def flags(self) -> list[str]:
        flags = [
            f"-t {self.threads} -np {self.slots} -c {self.slots * self.context}",
            f"-fa {'on' if self.flash_attention else 'off'} --no-cache-prompt",
            # Idle slots slow a unified KV, and it clears them only if it has a RAM cache.
            "--kv-unified --cache-ram 256" if self.unified_kv else "--no-kv-unified --cache-ram 0",
            f"-b {self.batch} -ub {self.batch}" if self.batch else "",
            # Greedy decoding needs none of the samplers that sort the vocabulary.
            "--samplers temperature",
            # This is how it cuts the benchmark's picture into the same three tiles as kvrelay.
            "--image-max-tokens 128" if self.model.sees else "",
        ]
        return " ".join(flags).split()


@dataclass(eq=False)
class Server:
    """A `Target` that raises BenchmarkError if an answer is not exactly what was asked for."""

    name: str
    flags: list[str]
    target: Target
    image_prompt_tokens: set[int | None] = field(default_factory=set)

    async def stream(self, query: Query, timing: RequestTiming) -> None:
        await self.target.stream(query, timing)
        if timing.cached_tokens:
            raise BenchmarkError(f"{self.name} found {timing.cached_tokens} tokens in its cache")
        length = len(query.prompt.split() if isinstance(query.prompt, str) else query.prompt)
        if query.image:
            self.image_prompt_tokens.add(timing.prompt_tokens)
        elif timing.prompt_tokens != length:
            raise BenchmarkError(
                f"{self.name} counted {timing.prompt_tokens} of {length} prompt tokens"
            )
        if not timing.generated_tokens == len(timing.tokens) == query.max_tokens:
            raise BenchmarkError(
                f"{self.name} sent {timing.generated_tokens} tokens in {len(timing.tokens)} "
                f"chunks; the row needs {query.max_tokens} of each"
            )

    async def ask(
        self, query: Query, timing: RequestTiming | None = None, patience: float = PATIENCE
    ) -> RequestTiming:
        timing = await send(self, query, timing, timeout=patience)
        if timing.error:
            raise BenchmarkError(f"a request to {self.name} failed: {timing.error}")
        return timing


@dataclass(eq=False, kw_only=True)
class Kvrelay(Server):
    client: AsyncClient
    address: str
    launched: float = 0.0  # by `time.perf_counter`


@dataclass(frozen=True)
class Embedding:
    """kvrelay, serving an embedding model."""

    flags: list[str]
    host: str
    port: int
    pid: int


@asynccontextmanager
async def start_kvrelay(config: KvrelayConfig, setup: Setup) -> AsyncIterator[Kvrelay]:
    await bundles.bundle_of(setup, config.model, config.bits)
    flags = [f"--prefill={int(config.split)}", f"--threads={config.threads}"]
    flags += [f"--speculate={'auto' if config.speculate else 'off'}"]
    flags += bundles.export_flags(config.bits)
    flags += [*setup.kvrelay_flags, *config.flags]
    launched = time.perf_counter()
    async with _serve(config.model, flags, setup.cores[: config.cores], setup) as (_, facts):
        address, url = facts["address"], f"http://{_LOOPBACK}:{facts['http_port']}"
        async with open_openai(url) as target, AsyncClient(address, timeout=PATIENCE) as client:
            yield Kvrelay(
                config.name, flags, target, client=client, address=address, launched=launched
            )


@asynccontextmanager
async def start_embedding(model: Model, setup: Setup) -> AsyncIterator[Embedding]:
    flags = [f"--threads={len(setup.cores)}", *setup.kvrelay_flags]
    async with _serve(model, flags, setup.cores, setup) as (pid, facts):
        yield Embedding(flags, _LOOPBACK, facts["http_port"], pid)


@asynccontextmanager
async def _serve(
    model: Model, flags: list[str], cores: Sequence[int], setup: Setup
) -> AsyncIterator[tuple[int, dict[str, Any]]]:
    """The id of kvrelay's first process, and what it prints once it is ready."""
    command = [sys.executable, "-m", "kvrelay.cli", "serve", model.name, *flags]
    command += ["--port=0", "--http-port=0", "--supervised"]
    log = setup.logs / "kvrelay.log"
    async with pinned(command, cores, log) as process:
        assert process.stdout
        if not (line := await asyncio.to_thread(process.stdout.readline)):
            raise BenchmarkError(f"kvrelay did not start; see {log}")
        yield process.pid, json.loads(line)


@asynccontextmanager
async def start_peer(config: PeerConfig, setup: Setup) -> AsyncIterator[Server]:
    program = setup.llama_server or setup.program("--llama-cpp", "llama-server")
    file = config.model.gguf or await gguf.quantized(setup, config.model, 8)
    command: list[str | Path] = [program, "-m", file, *config.flags()]
    if config.model.sees:
        command += ["--mmproj", config.model.mmproj or await gguf.vision_tower(setup, config.model)]
    with socket.create_server((_LOOPBACK, 0)) as holder:
        port = holder.getsockname()[1]
    command += ["--host", _LOOPBACK, "--port", str(port)]
    log, url = setup.logs / "llama-server.log", f"http://{_LOOPBACK}:{port}"
    async with pinned(command, setup.cores[: config.threads], log, piped=False) as process:
        async with httpx.AsyncClient(trust_env=False) as http, asyncio.timeout(PATIENCE):
            while not await _healthy(http, url):
                if process.poll() is not None:
                    raise BenchmarkError(f"llama-server did not start; see {log}")
                await asyncio.sleep(0.1)
        async with open_openai(url) as target:
            yield Server("llama-server", config.flags(), target)


async def _healthy(http: httpx.AsyncClient, url: str) -> bool:
    with suppress(httpx.TransportError):
        return (await http.get(f"{url}/health")).is_success
    return False
