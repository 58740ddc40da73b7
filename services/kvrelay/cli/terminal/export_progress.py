"""An export's progress on standard error: a bar on a terminal, and a few lines in a log."""

import time

from rich.console import Console
from rich.filesize import decimal
from rich.progress import MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from kvrelay.export.estimate import Estimate, about

_LINES = 5
_MOST_SILENT_SECONDS = 300


class ExportDisplay:
    """Prints nothing before `announce`, so that a refusal is the only line."""

    def __init__(self, heading: str) -> None:
        self._heading = heading
        self._console = Console(
            stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True
        )
        left = TextColumn("{task.fields[left]}")
        columns = *Progress.get_default_columns()[:2], MofNCompleteColumn(), TimeElapsedColumn()
        self._bar = Progress(*columns, left, console=self._console, redirect_stderr=False)
        self._began = self._printed_at = time.monotonic()
        self._lines_printed = 0

    def announce(self, estimate: Estimate) -> None:
        needs = f"{about(estimate.seconds)} and {decimal(estimate.bundle_bytes)} of disk"
        if estimate.download_bytes:
            needs += f", after a download of {decimal(estimate.download_bytes)}"
        self._console.print(f"{self._heading}\nIt will take {needs}")

    def show(self, piece: str, done: int, total: int, seconds_left: float) -> None:
        left = f"{about(seconds_left)} left" if done < total else ""
        if self._console.is_interactive:
            if not self._bar.live.is_started:
                self._bar.start()
                self._bar.add_task("", left="")
            task, name = self._bar.task_ids[0], f"{piece:16}"
            self._bar.update(task, description=name, completed=done, total=total, left=left)
            return
        now, lines_due = time.monotonic(), _LINES * done // total
        if lines_due > self._lines_printed or now - self._printed_at > _MOST_SILENT_SECONDS:
            self._lines_printed, self._printed_at = lines_due, now
            line = f"Exported {done} of {total} parts in {now - self._began:.0f} s"
            self._console.print(f"{line}; {left}" if left else line)

    def close(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()
