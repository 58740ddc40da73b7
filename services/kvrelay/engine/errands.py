"""Work whose cost a request chooses, kept off the thread that every request shares."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Literal, TypeVar

from kvrelay.core.lanes import Lanes

T = TypeVar("T")
Kind = Literal["headers", "pixels", "grammars", "masks", "slow masks"]

# A slow grammar holds the GIL for part of each token, so all of them together get one lane.
_LANES: dict[Kind, int] = {"headers": 2, "pixels": 2, "grammars": 2, "masks": 2, "slow masks": 1}


class Errands:
    """Until `wake` is set, the engine has one caller, and an errand is simply done at once."""

    def __init__(self) -> None:
        self.wake: Callable[[], None] | None = None  # called from any thread as each one ends
        self._lanes = {kind: Lanes(kind, count) for kind, count in _LANES.items()}

    def start(self, kind: Kind, size: float, work: Callable[[], T]) -> Future[T]:
        if wake := self.wake:
            future = self._lanes[kind].submit(size, work)
            future.add_done_callback(lambda _: wake())
            return future
        future = Future()
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)
        return future
