"""A folder of full KV blocks, one file each, that several workers can share.

A file is a header and the block as it lies in the pool. The header has a magic string, the format's
version, the digest that is also the file's name, and the block's XXH3-128. Nothing is synced: what
a crash leaves half written fails its checksum.
"""

import errno
import hashlib
import logging
import os
import secrets
import stat
import struct
import time
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

import xxhash

from kvrelay.kv.folder_budget import FolderBudget

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
SUBFOLDER = "kvrelay-blocks"  # so that nothing else in the given folder is ever evicted
READ_RESULTS = ("hit", "absent", "damaged", "foreign", "failed")
WRITE_RESULTS = ("written", "dropped", "full", "failed")
NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

_MAGIC = b"kvrelayB"
_HEADER = struct.Struct("<8sI32s16s")
_QUIET_SECONDS = 60


class BlockFiles:
    """It is a cache, so no method raises: each counts what came of it. Any thread may read.

    `identity` says what computed the blocks. Those of another identity have other names.
    """

    def __init__(self, folder: Path, max_bytes: int, identity: str, block_bytes: int) -> None:
        self.reads = Counter(dict.fromkeys(READ_RESULTS, 0))
        self.writes = Counter(dict.fromkeys(WRITE_RESULTS, 0))
        self._folder = folder / SUBFOLDER
        self.budget = FolderBudget(self._folder, max_bytes)
        self._seed = hashlib.sha256(f"{FORMAT_VERSION} {block_bytes} {identity}".encode()).digest()
        self._file_bytes = file_bytes(block_bytes)
        self._warned_at = -float(_QUIET_SECONDS)

    def count(self, keys: Iterable[bytes]) -> int:
        """How many leading keys have a file, which may yet prove damaged."""
        return sum(1 for _ in takewhile(lambda key: os.access(self._path(key), os.R_OK), keys))

    def read(self, key: bytes) -> memoryview | None:
        """A bad file is removed, so that the block is written again once it has been computed."""
        path, data = self._path(key), b""
        try:
            # Opening a pipe would block.
            with os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
                if stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                    data = file.read(self._file_bytes + 1)
            result = self._verdict(key, data)
        except FileNotFoundError:
            result = "absent"
        except OSError as error:
            result = "failed"
            self._warn("read", error)
        self.reads[result] += 1
        if result in ("damaged", "foreign"):
            self._remove(path)
        return memoryview(data)[_HEADER.size :] if result == "hit" else None

    def save(self, key: bytes, block: memoryview, used: float, intact: Callable[[], bool]) -> None:
        """Write a block that has no file yet, and mark it as last `used` at that time.

        Its memory may be reused at any moment, after which `intact` must say so.
        """
        path = self._path(key)
        with suppress(OSError):
            os.utime(path, (used, used))
            return
        partial = path.with_name(f"{path.name}.{secrets.token_hex(4)}")
        try:
            if intact():
                self._write(key, block, partial)
            if is_whole := intact():
                os.utime(partial, (used, used))
                self.budget.rename(partial, path)
            self.writes["written" if is_whole else "dropped"] += 1
        except OSError as error:
            self.writes["full" if error.errno in NO_SPACE else "failed"] += 1
            self._warn("write", error)
        finally:
            if os.path.lexists(partial):
                self._remove(partial)

    def _remove(self, path: Path) -> None:
        with suppress(OSError):
            self.budget.remove(path, self._file_bytes)

    def _write(self, key: bytes, block: memoryview, path: Path) -> None:
        with self.budget.create(path, self._file_bytes) as file:
            file.write(_HEADER.pack(*self._label(key), xxhash.xxh3_128_digest(block)))
            file.write(block)

    def _verdict(self, key: bytes, data: bytes) -> str:
        if len(data) < _HEADER.size:
            return "damaged"
        *label, checksum = _HEADER.unpack_from(data)
        if tuple(label) != self._label(key):
            return "foreign"
        block = memoryview(data)[_HEADER.size :]
        is_whole = len(data) == self._file_bytes and xxhash.xxh3_128_digest(block) == checksum
        return "hit" if is_whole else "damaged"

    def _label(self, key: bytes) -> tuple[bytes, int, bytes]:
        return _MAGIC, FORMAT_VERSION, hashlib.sha256(self._seed + key).digest()

    def _path(self, key: bytes) -> Path:
        return self._folder / f"{self._label(key)[2].hex()}.kv"

    def _warn(self, action: str, error: OSError) -> None:
        if (now := time.monotonic()) - self._warned_at >= _QUIET_SECONDS:
            self._warned_at = now
            logger.warning("cannot %s KV in %s: %s", action, self._folder, error.strerror)


def file_bytes(block_bytes: int) -> int:
    return _HEADER.size + block_bytes
