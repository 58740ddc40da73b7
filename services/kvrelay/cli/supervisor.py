"""Keeps a gateway and its workers running as child processes, and stops them in order."""

import asyncio
import json
import logging
import signal
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import grpc

from kvrelay.rpc.server import PING, announce, on_end_of_input
from kvrelay.rpc.settings import ClusterSecret, ServerSettings, StartupError, join_address
from kvrelay.rpc.transport import open_channel
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1 import worker_pb2, worker_pb2_grpc

logger = logging.getLogger(__name__)

_FIRST_BACKOFF_SECONDS = 0.1
_MAX_BACKOFF_SECONDS = 30.0
_STEADY_SECONDS = 10.0  # a child that serves this long is not in a crash loop
_CHECK_SECONDS = 2.0
_SILENT_CHECKS = 8  # counted and not timed, since the whole host can be suspended
_EXIT_SECONDS = 10.0  # from the end of a child's drain to its exit


class Child:
    """One `kvrelay` service. `announced` holds its pid and ports, as of its latest start."""

    def __init__(self, name: str, arguments: Sequence[str], env: Mapping[str, str]) -> None:
        self.name = name
        self.announced: dict[str, Any] = {}
        self.ready = False
        self.unanswered = 0  # pings since its last output
        self._arguments = arguments
        self._env = env
        self._process: asyncio.subprocess.Process | None = None

    async def start(self) -> None:
        """Return once it is ready, or raise StartupError if it exits first."""
        await self.spawn()
        await self.release()

    async def spawn(self) -> None:
        self._process = await asyncio.create_subprocess_exec(
            # -P: a folder named kvrelay in the working directory must not shadow the package.
            *(sys.executable, "-P", "-m", "kvrelay.cli", *self._arguments, "--supervised"),
            # It stops when this pipe closes, which happens however the supervisor dies.
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            env=self._env,
            # Ctrl-C then reaches only the supervisor, which stops the gateway before the workers.
            start_new_session=True,
        )

    async def release(self) -> None:
        """The rest of `start`. A child that was given --held opens its ports only now."""
        assert self._process and self._process.stdin and self._process.stdout
        if "--held" in self._arguments:
            self._process.stdin.write(b"\n")
        async for line in self._process.stdout:
            if line.startswith(b'{"pid"'):
                self.announced = json.loads(line)
                self.ready, self.unanswered = True, 0
                return
        raise StartupError(f"{self.name} {await self._exit()} before it was ready")

    async def keep_running(self) -> None:
        """Restart the child whenever it exits, with exponential backoff in a crash loop."""
        backoff = _FIRST_BACKOFF_SECONDS
        while True:
            since = time.monotonic()
            ending = await self._exit()
            if time.monotonic() - since > _STEADY_SECONDS:
                backoff = _FIRST_BACKOFF_SECONDS
            logger.warning("%s %s; restarting it in %g s", self.name, ending, backoff)
            await asyncio.sleep(backoff)
            backoff = min(backoff * 2, _MAX_BACKOFF_SECONDS)
            with suppress(StartupError):
                await self.start()

    async def stop(self, drain_seconds: float) -> None:
        if self._process is None:
            return
        self.send(signal.SIGTERM)
        self.send(signal.SIGCONT)  # a stopped process cannot act on SIGTERM
        try:
            await asyncio.wait_for(self._process.wait(), drain_seconds + _EXIT_SECONDS)
        except TimeoutError:
            logger.warning("%s did not stop, so it is killed", self.name)
            self.send(signal.SIGKILL)
            await self._process.wait()

    def ping(self) -> None:
        if self.ready and self._process is not None and self._process.stdin is not None:
            self.unanswered += 1
            self._process.stdin.write(PING)

    def send(self, number: signal.Signals) -> None:
        if self._process is not None:
            with suppress(ProcessLookupError):
                self._process.send_signal(number)

    async def _exit(self) -> str:
        assert self._process is not None and self._process.stdout is not None
        while await self._process.stdout.read(1 << 16):
            self.unanswered = 0
        code = await self._process.wait()
        self.ready = False
        return f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"


async def supervise(workers: Sequence[Child], gateway: Child, settings: ServerSettings) -> None:
    """Run until SIGTERM, SIGINT or SIGHUP. A second SIGINT kills the children at once."""
    loop = asyncio.get_running_loop()
    running = asyncio.create_task(_run(workers, gateway, settings))

    def kill() -> None:
        for child in (gateway, *workers):
            child.send(signal.SIGKILL)

    def stop() -> None:
        running.cancel()
        loop.add_signal_handler(signal.SIGINT, kill)

    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
            loop.add_signal_handler(number, stop)
    try:
        if settings.supervised:
            on_end_of_input(stop)
        with suppress(asyncio.CancelledError):
            await running
    finally:
        running.cancel()
        if settings.ready_file:
            settings.ready_file.unlink(missing_ok=True)
        # The workers outlive the gateway's drain, so that its open streams can finish.
        await gateway.stop(settings.drain_seconds)
        await asyncio.gather(*(worker.stop(0) for worker in workers))


async def _run(workers: Sequence[Child], gateway: Child, settings: ServerSettings) -> None:
    try:
        async with asyncio.TaskGroup() as tasks:
            await gateway.spawn()  # it loads while the workers do
            await asyncio.wait([tasks.create_task(worker.start()) for worker in workers])
            for worker in workers:
                tasks.create_task(worker.keep_running())
                tasks.create_task(kill_when_broken(worker, settings.secret))
            # Last, so that an open port means that requests will be answered.
            await gateway.release()
            tasks.create_task(gateway.keep_running())
            tasks.create_task(kill_when_frozen(gateway))
            _announce(gateway.announced, settings)
    except* StartupError as errors:
        raise errors.exceptions[0] from None


def _announce(announced: dict[str, Any], settings: ServerSettings) -> None:
    where = f"gRPC on {announced['address']}"
    if announced["http_port"]:
        scheme = "https" if settings.tls else "http"
        where += (
            f", OpenAI API on {scheme}://{join_address(settings.host, announced['http_port'])}/v1"
        )
    announce(settings, {name: value for name, value in announced.items() if name != "pid"})
    logger.info("kvrelay is ready: %s", where)


async def kill_when_broken(worker: Child, secret: ClusterSecret | None = None) -> None:
    """Kill a worker that is frozen or whose engine died or hung, so that it is restarted."""
    async with open_channel(worker.announced["address"], secret=secret) as channel:
        silent = 0
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            info = await _status(channel)
            # A worker that is still loading its model is silent too, and that does not count.
            silent = silent + 1 if info is None and worker.ready else 0
            if silent >= _SILENT_CHECKS or (info and info.state == pb.WORKER_STATE_DOWN):
                reason = info.reason if info else "it has stopped answering"
                logger.warning("%s is broken: %s", worker.name, reason)
                worker.send(signal.SIGKILL)


async def kill_when_frozen(gateway: Child) -> None:
    """Kill a gateway that stops answering pings. Clients resume their streams on the next one."""
    while True:
        gateway.ping()
        await asyncio.sleep(_CHECK_SECONDS)
        if gateway.ready and gateway.unanswered >= _SILENT_CHECKS:
            logger.warning("%s is broken: it has stopped answering", gateway.name)
            gateway.send(signal.SIGKILL)


async def _status(channel: grpc.aio.Channel) -> pb.WorkerInfo | None:
    stub = worker_pb2_grpc.WorkerServiceStub(channel)
    request = worker_pb2.GetWorkerStatusRequest()
    try:
        status = await stub.GetWorkerStatus(request, timeout=_CHECK_SECONDS, wait_for_ready=True)
    except grpc.aio.AioRpcError:
        return None
    return status.info
