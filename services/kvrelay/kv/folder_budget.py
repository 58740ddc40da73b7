"""Keeps a folder that several processes write to under one size limit."""

import fcntl
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

_LEDGER = "size"
_TOTAL = struct.Struct("<qq")  # the total and its complement, which shows up damage
_KEPT_SHARE = 0.9  # eviction lists the whole folder, so it makes room for many files at once


class FolderBudget:
    """A ledger file holds the total, and is the lock. The total can be too high, never too low.

    `size` is the total as this process last saw it, and `evictions` counts its own.
    """

    def __init__(self, folder: Path, max_bytes: int) -> None:
        self.size = 0
        self.evictions = 0
        self._folder = folder
        self._max_bytes = max_bytes
        self._has_counted = False

    def create(self, path: Path, size: int) -> BinaryIO:
        """Open a new file of `size` zeros. The least recently modified ones make room for it."""
        with self._locked() as ledger:
            total = self._recorded(ledger)
            if total is None or total + size > self._max_bytes:
                total = self._make_room(size)
            self.size = total
            self._record(ledger, total + size)
            try:
                path.touch(0o600)
                os.truncate(path, size)  # so that another process's count includes all of it
                return path.open("r+b")
            except OSError:
                path.unlink(missing_ok=True)
                self._record(ledger, total)
                raise

    def count(self) -> None:
        """Find the size of what earlier processes have left."""
        with self._locked() as ledger:
            self.size = sum(length for _, length, _ in self._files())
            self._record(ledger, self.size)

    def remove(self, path: Path, size: int) -> None:
        """Delete a file that was created with that size, if it is still there."""
        with self._locked() as ledger:
            self._remove(ledger, path, size)

    def rename(self, source: Path, target: Path) -> None:
        """Under the lock, or a count that is under way could miss the file by both names."""
        with self._locked() as ledger:
            if target.is_file():  # another process has written the same meanwhile
                self._remove(ledger, target, source.stat().st_size)
            source.replace(target)

    @contextmanager
    def _locked(self) -> Iterator[BinaryIO]:
        make_private_folder(self._folder)  # someone may have cleared the cache
        descriptor = os.open(self._folder / _LEDGER, os.O_RDWR | os.O_CREAT, 0o600)
        with os.fdopen(descriptor, "r+b") as ledger:
            fcntl.flock(ledger, fcntl.LOCK_EX)
            yield ledger

    def _remove(self, ledger: BinaryIO, path: Path, size: int) -> None:
        with suppress(FileNotFoundError):
            size = min(size, path.lstat().st_size)  # damage may have cut it or added to it
            path.unlink()
            if (total := self._recorded(ledger)) is not None:
                self._record(ledger, max(total - size, 0))

    def _record(self, ledger: BinaryIO, total: int) -> None:
        os.pwrite(ledger.fileno(), _TOTAL.pack(total, ~total), 0)
        self.size, self._has_counted = total, True

    def _recorded(self, ledger: BinaryIO) -> int | None:
        total, complement = _TOTAL.unpack(ledger.read(_TOTAL.size).ljust(_TOTAL.size))
        return total if self._has_counted and total == ~complement else None

    def _make_room(self, size: int) -> int:
        """Returns the size of what is left."""
        files = sorted(self._files(), reverse=True)
        total = sum(length for _, length, _ in files)
        if total + size > self._max_bytes:
            while files and total + size > self._max_bytes * _KEPT_SHARE:
                _, length, path = files.pop()
                path.unlink(missing_ok=True)
                total -= length
                self.evictions += 1
        return total

    def _files(self) -> Iterator[tuple[int, int, Path]]:
        with os.scandir(self._folder) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):
                    if entry.name != _LEDGER and entry.is_file(follow_symlinks=False):
                        status = entry.stat()
                        yield status.st_mtime_ns, status.st_size, Path(entry.path)


def make_private_folder(folder: Path) -> None:
    """For its owner alone, like its files: KV gives away the prompt that it came from."""
    folder.mkdir(0o700, parents=True, exist_ok=True)
