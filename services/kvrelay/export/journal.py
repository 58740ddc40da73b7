"""Records what an export has finished, so that an interrupted one can go on from there.

Each line is one finished step, as a checksum and JSON. It has the step's result, and the size and
SHA-256 of each file that the step made or lengthened. The checksum also covers the export's inputs
and the lines before. Resuming checks lines and files alike, so nothing needs an fsync: a write
that a crash or a full disk tore only makes its step, and those after it, run again.
"""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from llvmlite.binding import get_host_cpu_name

from kvrelay.core.bundle import FileRecord
from kvrelay.core.files import writing_to
from kvrelay.core.fingerprint import Fingerprint
from kvrelay.hub.options import Corpus, ExportOptions

_BYTES_AT_ONCE = 1 << 20
_COMPUTED_BY = ("torch", "numba", "numpy", "executorch")


def inputs_of(source: Fingerprint, options: ExportOptions) -> str:
    """All that decides an export's bytes. Another CPU or library can round a sum differently."""
    text = Corpus.read(options.calibration).digest if options.is_int4 else None
    return repr((source, options.flags(), text, get_host_cpu_name(), _code()))


@cache
def _code() -> tuple[str, ...]:
    """kvrelay's own files are read, since its version does not change with each commit."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    own = hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()
    return own, *map(version, _COMPUTED_BY)


class _Prefix:
    """A file's first `size` bytes, as a SHA-256 that can be carried on."""

    def __init__(self) -> None:
        self.size, self._hash = 0, hashlib.sha256()

    def extended(self, path: Path, size: int) -> "_Prefix":
        """It ends sooner if the file does."""
        longer = _Prefix()
        longer.size, longer._hash = self.size, self._hash.copy()
        with path.open("rb") as file:
            file.seek(self.size)
            while data := file.read(min(_BYTES_AT_ONCE, size - longer.size)):
                longer._hash.update(data)
                longer.size += len(data)
        return longer

    @property
    def record(self) -> FileRecord:
        return FileRecord(self.size, self._hash.hexdigest())


class Journal:
    """Follows the files directly in `folder`. A step may add files, and append to earlier ones.

    `inputs` stands for all that decides those files. Opening the journal cuts them back to the last
    step that was finished with the same inputs. `finished` has each step's result, in order.
    """

    def __init__(self, path: Path, folder: Path, inputs: str) -> None:
        self._path, self._folder, self._checksum = path, folder, inputs.encode()
        self._prefixes: dict[str, _Prefix] = {}
        self.finished: dict[str, Any] = {}
        lines, kept = path.read_bytes().splitlines(keepends=True) if path.exists() else [], 0
        for line in lines:
            if not self._restore(line):
                break
            kept += len(line)
        with writing_to(path), path.open("ab") as journal:
            journal.truncate(kept)
        for file in self._files():
            if prefix := self._prefixes.get(file.name):
                os.truncate(file, prefix.size)
            else:
                file.unlink()

    @property
    def records(self) -> dict[str, FileRecord]:
        """Of the files as the last step left them, which spares the manifest reading them again."""
        return {name: prefix.record for name, prefix in self._prefixes.items()}

    def finish(self, step: str, result: Any = None) -> None:
        """`result` must be fit for JSON."""
        sizes = {file.name: file.stat().st_size for file in self._files()}
        known = {name: prefix.size for name, prefix in self._prefixes.items()}
        grown = self._extended({name: n for name, n in sizes.items() if n != known.get(name)})
        files = {name: vars(prefix.record) for name, prefix in grown.items()}
        text = json.dumps({"step": step, "result": result, "files": files}).encode() + b"\n"
        checksum = self._checksum_of(text)
        with writing_to(self._path), self._path.open("ab") as journal:
            journal.write(checksum + b" " + text)
        self._accept(checksum, json.loads(text), grown)

    def _restore(self, line: bytes) -> bool:
        checksum, _, text = line.partition(b" ")
        if checksum != self._checksum_of(text):
            return False
        fields = json.loads(text)
        files = {name: FileRecord(**record) for name, record in fields["files"].items()}
        try:
            grown = self._extended({name: record.size for name, record in files.items()})
        except FileNotFoundError:
            return False
        if {name: prefix.record for name, prefix in grown.items()} != files:
            return False
        self._accept(checksum, fields, grown)
        return True

    def _accept(self, checksum: bytes, fields: dict[str, Any], grown: dict[str, _Prefix]) -> None:
        self._checksum = checksum
        self._prefixes |= grown
        self.finished[fields["step"]] = fields["result"]

    def _checksum_of(self, text: bytes) -> bytes:
        return hashlib.sha256(self._checksum + text).hexdigest().encode()

    def _extended(self, sizes: Mapping[str, int]) -> dict[str, _Prefix]:
        return {
            name: self._prefixes.get(name, _Prefix()).extended(self._folder / name, size)
            for name, size in sizes.items()
        }

    def _files(self) -> Iterator[Path]:
        return (path for path in sorted(self._folder.iterdir()) if path.is_file())
