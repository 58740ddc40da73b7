"""Checks a file's SHA-256, and remembers a match for as long as the file stays unchanged.

What is remembered is a stamp: a digest of the SHA-256 and of the file's state. The state has the
inode's change time, which every write moves and no program can set back.
"""

import hashlib
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from kvrelay.core.cache_folder import cache_folder
from kvrelay.core.turns import turn

# Tells hosts that share a cache apart. And after a power cut, the disk may not have what was read.
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
_LEAST_BYTES = 1 << 20  # a smaller file is hashed in about a millisecond
# A second write within one tick of the file system's clock would leave the same times.
_SETTLED_NS = 10**9
# FAT, exFAT and many FUSE mounts have times this coarse, and no true change time.
_COARSE_NS = 10**7
_STAMPS_PER_LIST = 16  # there are 256 lists
_TRIES = 3


class _State(NamedTuple):
    device: int
    inode: int
    size: int
    modified_ns: int
    changed_ns: int

    @classmethod
    def of(cls, it: os.stat_result) -> "_State":
        return cls(it.st_dev, it.st_ino, it.st_size, it.st_mtime_ns, it.st_ctime_ns)


def has_digest(path: Path, sha256: str) -> bool:
    """False too if the file changes each time that it is read."""
    for _ in range(_TRIES):  # a chmod or a new hard link changes the state, and does no harm
        with path.open("rb") as file:  # opening makes NFS ask its server for the state
            state = _State.of(os.fstat(file.fileno()))
            stamp = _Stamp.of(state, sha256)
            with turn(stamp.list if stamp and not stamp.is_saved() else None):
                is_known = stamp is not None and stamp.is_saved()
                if stamp and not is_known:
                    _flush(file.fileno())
                matches = is_known or hashlib.file_digest(file, "sha256").hexdigest() == sha256
                if _State.of(path.stat()) != state:
                    continue
                if stamp and matches and not is_known:
                    stamp.save()
                return matches
    return False


def _flush(descriptor: int) -> None:
    """A later write through a mapping moves the file's times only if its page is clean."""
    with suppress(OSError):  # some read-only file systems refuse
        os.fdatasync(descriptor)


class _Stamp(NamedTuple):
    """One line in a list. A damaged list needs no care, since a damaged line matches nothing."""

    list: Path
    line: bytes

    @classmethod
    def of(cls, state: _State, sha256: str) -> "_Stamp | None":
        """None if the file is not worth remembering, or its state might not show a change."""
        is_settled = time.time_ns() - state.changed_ns >= _SETTLED_NS
        if state.size < _LEAST_BYTES or not is_settled or state.changed_ns % _COARSE_NS == 0:
            return None
        try:
            boot, folder = _BOOT_ID.read_text(), cache_folder() / "verified"
        except (OSError, RuntimeError):  # this is not Linux, or the user has no home
            return None
        line = hashlib.sha256(repr((boot, *state, sha256)).encode()).hexdigest()
        return cls(folder / line[:2], line.encode())

    def is_saved(self) -> bool:
        return self.line in self._lines()

    def save(self) -> None:
        with suppress(OSError):  # the file is then hashed at the next start too
            self.list.write_bytes(b"\n".join([*self._lines(), self.line][-_STAMPS_PER_LIST:]))

    def _lines(self) -> tuple[bytes, ...]:
        try:
            return tuple(self.list.read_bytes().split())
        except OSError:
            return ()
