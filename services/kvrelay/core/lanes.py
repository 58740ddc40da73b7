"""Runs work on threads of its own, in an order that neither large nor small jobs can clog."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")


class _Task(NamedTuple):
    size: float
    work: Callable[[], Any]
    future: Future[Any]


class Lanes:
    """One lane always takes the oldest job, and any other the smallest.

    So the smallest job waits for one job at most, and none waits longer than in a single queue.
    """

    def __init__(self, name: str, count: int = 2) -> None:
        self._name = name
        self._free = list(range(count))
        self._waiting: list[_Task] = []
        self._lock = threading.Lock()

    def submit(self, size: float, work: Callable[[], T]) -> Future[T]:
        """`size` is a guess at the cost. A job that is cancelled while it waits is never run."""
        future: Future[T] = Future()
        future.add_done_callback(self._forget)
        with self._lock:
            self._waiting.append(_Task(size, work, future))
            lane = self._free.pop() if self._free else None
        if lane is not None:
            threading.Thread(target=self._drive, args=(lane,), name=self._name, daemon=True).start()
        return future

    def _forget(self, future: Future[Any]) -> None:
        """A cancelled job's input may be large, and no longer counts against any budget."""
        if future.cancelled():
            with self._lock:
                self._waiting = [task for task in self._waiting if task.future is not future]

    def _drive(self, lane: int) -> None:
        while task := self._take(lane):
            if task.future.set_running_or_notify_cancel():
                try:
                    task.future.set_result(task.work())
                except Exception as error:
                    task.future.set_exception(error)
                except BaseException as error:  # a panic in a Rust library
                    task.future.set_exception(RuntimeError(type(error).__name__))

    def _take(self, lane: int) -> _Task | None:
        with self._lock:
            if not self._waiting:
                self._free.append(lane)
                return None
            sizes = [task.size for task in self._waiting]
            return self._waiting.pop(sizes.index(min(sizes)) if lane else 0)
