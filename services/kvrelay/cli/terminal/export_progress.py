"""An export's progress on standard error: a bar on a terminal, and a few lines in a log."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn

_LINES = 5


@contextmanager
def export_progress(heading: str) -> Iterator[Callable[[str, int, int], None]]:
    """Prints nothing before the first call, so that a refusal is the only line."""
    console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
    display = _Bar(console) if console.is_interactive else _Lines(console)
    has_begun = False

    def show(piece: str, done: int, total: int) -> None:
        nonlocal has_begun
        if not has_begun:
            has_begun = True
            console.print(heading)
            display.start()
        display.show(piece, done, total)

    try:
        yield show
    finally:
        if has_begun and isinstance(display, _Bar):
            display.stop()


class _Bar(Progress):
    def __init__(self, console: Console) -> None:
        columns = *Progress.get_default_columns()[:2], MofNCompleteColumn(), TimeElapsedColumn()
        super().__init__(*columns, console=console, redirect_stderr=False)

    def show(self, piece: str, done: int, total: int) -> None:
        task = self.task_ids[0] if self.task_ids else self.add_task("")
        self.update(task, description=f"{piece:16}", completed=done, total=total)


class _Lines:
    def __init__(self, console: Console) -> None:
        self._console = console
        self._began = 0.0
        self._printed = 0

    def start(self) -> None:
        self._began = time.monotonic()

    def show(self, piece: str, done: int, total: int) -> None:
        due = _LINES * done // total
        if due > self._printed:
            self._printed = due
            seconds = time.monotonic() - self._began
            self._console.print(f"Exported {done} of {total} parts in {seconds:.0f} s")
