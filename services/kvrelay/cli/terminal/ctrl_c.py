"""Takes Ctrl-C without raising KeyboardInterrupt.

Raised inside gRPC, that can leave one of its locks held, and the next call then hangs for ever.
"""

import queue
import signal
import threading
from collections.abc import Callable
from typing import Self


class CtrlC:
    """In effect for the length of a `with` block, on the main thread."""

    def __init__(self) -> None:
        self.pressed = False
        # The one queue that a signal handler may write to.
        self._presses: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._outer = signal.getsignal(signal.SIGINT)

    def __enter__(self) -> Self:
        if self._outer != signal.SIG_IGN:  # as in a background job
            signal.signal(signal.SIGINT, self._note)
        return self

    def __exit__(self, *exception: object) -> None:
        signal.signal(signal.SIGINT, self._outer)
        self._presses.put(False)

    def calls(self, action: Callable[[], None]) -> None:
        """Run `action` on another thread at the first press, even one that came before now."""

        def watch() -> None:
            if self._presses.get():
                action()

        threading.Thread(target=watch, daemon=True).start()

    def _note(self, *_: object) -> None:
        self.pressed = True
        self._presses.put(True)
