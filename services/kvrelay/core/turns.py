"""Lets one process make a cache's file while the others wait for it, in place of making it too."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

# A lock ends with its process. This is for a holder that is stopped, as by Ctrl-Z.
_PATIENCE_SECONDS = 60.0


@contextmanager
def turn(file: Path | None, *, wait: bool = True) -> Iterator[bool]:
    """Hold the file's lock. Yields False only if another process has it and `wait` is off.

    The lock only saves work, so the block runs without it where it cannot be had.
    """
    from filelock import FileLock, Timeout  # imported late: it loads asyncio, and slows --help

    with ExitStack() as held:
        is_ours = True
        try:
            if file:
                lock = FileLock(file.with_name(f"{file.name}.lock"))
                held.enter_context(lock.acquire(_PATIENCE_SECONDS if wait else 0))
        except Timeout:
            is_ours = wait
        except (OSError, NotImplementedError):  # a read-only folder, or one without locks
            pass
        yield is_ours
