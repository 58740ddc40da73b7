"""The one thread that touches an engine, so that the engine itself needs no locks."""

import logging
import queue
import threading
import time
from collections.abc import Callable

from kvrelay.engine.engine import Engine, Event

Command = Callable[[], None]

_LOOK_AGAIN_SECONDS = 0.2

logger = logging.getLogger(__name__)


class EngineThread:
    """Runs submitted commands in order, between steps. Both callbacks run on the thread."""

    def __init__(
        self, engine: Engine, on_step: Callable[[list[Event]], None], on_death: Callable[[], None]
    ) -> None:
        self._engine = engine
        self._on_step = on_step
        self._on_death = on_death
        self._commands: queue.SimpleQueue[Command] = queue.SimpleQueue()
        self._stopping = False
        self._busy_since: float | None = None
        # A daemon, so that a hang in native code cannot keep the process from exiting.
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def submit(self, command: Command) -> None:
        self._commands.put(command)

    def stop(self, timeout: float) -> None:
        self._stopping = True
        self.submit(lambda: None)
        self._thread.join(timeout)

    def healthy(self, hang_seconds: float) -> bool:
        since = self._busy_since
        return self._thread.is_alive() and (
            since is None or time.monotonic() - since < hang_seconds
        )

    def _run(self) -> None:
        try:
            while not self._stopping:
                self._busy_since = time.monotonic()
                while not self._commands.empty():
                    self._commands.get()()
                events = self._engine.step(isolate=True)
                self._on_step(events or [])
                if events is None and self._commands.empty() and not self._stopping:
                    self._rest()
        except Exception:
            logger.exception("the engine has stopped")
            self._on_death()

    def _rest(self) -> None:
        """Until the next command, or until time alone may have changed the scheduler's mind."""
        scheduler, self._busy_since = self._engine.scheduler, None
        holds_any = scheduler.waiting or scheduler.running
        try:
            command = self._commands.get(timeout=_LOOK_AGAIN_SECONDS if holds_any else None)
        except queue.Empty:
            return
        self._busy_since = time.monotonic()
        command()
