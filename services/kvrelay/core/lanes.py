"""Runs work on threads of its own, in an order that no kind of job can clog."""

import itertools
import threading
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from kvrelay.core.children import OverrunError, allowance

T = TypeVar("T")


class _Task(NamedTuple):
    size: float
    work: Callable[[], Any]
    future: Future[Any]


class Lanes:
    """`count` threads take the smallest, the newest and the oldest job in turn.

    Size can mislead, since a few bytes can cost seconds. So with `quick_seconds`, a job whose child
    process takes longer is stopped and begun again in one more lane, behind only jobs like itself.
    A job that finds that lane free goes straight there, so nothing is done twice when it is alone.
    """

    def __init__(self, name: str, count: int = 2, quick_seconds: float | None = None) -> None:
        self._name = name
        self._free = count
        self._quick_seconds = quick_seconds
        self._slow = Lanes(name, 1) if quick_seconds else None
        self._waiting: list[_Task] = []
        self._orders = itertools.cycle((_smallest, lambda _: -1, lambda _: 0))
        self._lock = threading.Lock()

    def submit(self, size: float, work: Callable[[], T]) -> Future[T]:
        """`size` is a guess at the cost. A job that is cancelled while it waits is never run."""
        task = _Task(size, work, Future())
        if not (self._slow and self._slow._start(task, or_wait=False)):
            self._start(task, or_wait=True)
        return task.future

    def _start(self, task: _Task, *, or_wait: bool) -> bool:
        with self._lock:
            is_free = self._free > 0
            self._free -= is_free
            if or_wait and not is_free:
                self._waiting.append(task)
        if is_free:
            threading.Thread(target=self._drive, args=(task,), name=self._name, daemon=True).start()
        elif or_wait:
            task.future.add_done_callback(self._forget)
        return is_free

    def _forget(self, future: Future[Any]) -> None:
        """A cancelled job's input may be large, and no longer counts against any budget."""
        if future.cancelled():
            with self._lock:
                self._waiting = [task for task in self._waiting if task.future is not future]

    def _drive(self, first: _Task) -> None:
        for task in itertools.chain([first], iter(self._take, None)):
            # A future is never marked as running, so that it can be cancelled between its tries.
            with suppress(InvalidStateError):
                if not task.future.cancelled():
                    self._try(task)

    def _try(self, task: _Task) -> None:
        try:
            with allowance(self._quick_seconds):
                result = task.work()
        except OverrunError:
            assert self._slow
            self._slow._start(task, or_wait=True)
        except Exception as error:
            task.future.set_exception(error)
        except BaseException as error:  # a panic in a Rust library
            task.future.set_exception(RuntimeError(type(error).__name__))
        else:
            task.future.set_result(result)

    def _take(self) -> _Task | None:
        with self._lock:
            if self._waiting:
                return self._waiting.pop(next(self._orders)(self._waiting))
            self._free += 1
            return None


def _smallest(tasks: list[_Task]) -> int:
    return min(range(len(tasks)), key=lambda index: tasks[index].size)
