"""A service as a process: saying that it is ready, and stopping when it is told to."""

import asyncio
import json
import logging
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress

from kvrelay.rpc.server import Server
from kvrelay.rpc.settings import ServerSettings, StartupError

log = logging.getLogger(__name__)

PING = b"ping\n"


async def serve_until_stopped(server: Server, **facts: object) -> None:
    """Announce a started server, wait for SIGTERM or SIGINT, and drain it.

    A second SIGINT ends the open requests at once. `facts` are added to the announcement.
    """
    loop = asyncio.get_running_loop()
    stop = asyncio.Event()

    def interrupt() -> None:
        stop.set()
        loop.add_signal_handler(signal.SIGINT, server.calls.end_all)

    loop.add_signal_handler(signal.SIGTERM, stop.set)
    loop.add_signal_handler(signal.SIGINT, interrupt)
    if server.settings.supervised:
        on_end_of_input(stop.set)
    ports = {name: getattr(server, name) for name in ("port", "health_port", "metrics_port")}
    announce(server.settings, {"address": server.address, **ports, **facts})
    log.info("%s ready on %s", server.role, server.address)
    await stop.wait()
    log.info("draining for up to %g s", server.settings.drain_seconds)
    if server.settings.ready_file:
        server.settings.ready_file.unlink(missing_ok=True)
    await server.drain()
    for number in (signal.SIGTERM, signal.SIGINT):
        # The process is on its way out, and a late signal must not change its exit status.
        loop.remove_signal_handler(number)
        signal.signal(number, signal.SIG_IGN)


def announce(settings: ServerSettings, facts: dict[str, object]) -> None:
    """Tell the ready file and the supervisor, if there are any, this process's id and `facts`."""
    line = json.dumps({"pid": os.getpid(), **facts})
    if path := settings.ready_file:
        partial = path.with_name(f"{path.name}.partial")
        try:
            partial.write_text(line + "\n")
            partial.replace(path)
        except OSError as error:
            raise StartupError(f"cannot write the ready file {path}: {error.strerror}") from error
    if settings.supervised:
        print(line, flush=True)


def on_end_of_input(callback: Callable[[], None]) -> None:
    """The pipe closes however the supervisor dies, so that not even SIGKILL leaves an orphan.

    Meanwhile each PING is echoed, which shows the event loop to be alive without using a port.
    """
    loop = asyncio.get_running_loop()
    pipe = sys.stdin.fileno()

    def read() -> None:
        if not (data := os.read(pipe, 4096)):
            loop.remove_reader(pipe)
            callback()
        elif PING in data:
            with suppress(OSError):
                os.write(sys.stdout.fileno(), PING)

    try:
        loop.add_reader(pipe, read)
    except OSError as error:
        raise StartupError("--supervised needs a pipe as standard input") from error
