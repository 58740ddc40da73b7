"""The hidden folder in which an export works, and from which an interrupted one resumes.

`.NAME.draft` lies beside the bundle's destination. It holds the unfinished `bundle/`, the `journal`
of what is finished in that, and `export.json`, which says what is being exported. The cache keeps
the path of each draft, so that `kvrelay cache` can also show those of exports with --out.
"""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from kvrelay.core.bundle import is_bundle, is_exported
from kvrelay.core.cache_folder import cache_folder
from kvrelay.core.errors import ModelError
from kvrelay.core.files import sync_to_disk, write_file, writing_to
from kvrelay.hub.bundle_cache import beside
from kvrelay.hub.options import ExportOptions


@dataclass(frozen=True)
class Draft:
    out: Path

    @property
    def folder(self) -> Path:
        return beside(self.out, "draft")

    @property
    def bundle(self) -> Path:
        return self.folder / "bundle"

    @property
    def journal(self) -> Path:
        return self.folder / "journal"

    @property
    def description(self) -> Path:
        """It has the manifest's `model` and `export_flags`, and the `backend`."""
        return self.folder / "export.json"

    @property
    def has_progress(self) -> bool:
        return self.journal.is_file() and self.journal.stat().st_size > 0


def require_replaceable(out: Path) -> None:
    if out.exists() and not is_bundle(out) and (out.is_file() or any(out.iterdir())):
        raise ModelError(f"{out} exists and is not a bundle; remove it or choose another --out")


@contextmanager
def staged(draft: Draft, model: str, options: ExportOptions) -> Iterator[None]:
    """Make `draft.bundle`, which becomes `draft.out` if the block succeeds. Hold `lock_for(out)`.

    If it fails, the draft stays for the next export, unless nothing in it is finished.
    """
    out, old = draft.out, beside(draft.out, "old")
    name = os.path.realpath(model) if Path(model).exists() else model
    description = {"model": name, "backend": options.backend, "export_flags": options.flags()}
    try:
        with writing_to(draft.folder):
            draft.bundle.mkdir(parents=True, exist_ok=True)
        write_file(draft.description, json.dumps(description).encode())
        _remember(draft)
        yield
        _flush(draft.bundle)
        require_replaceable(out)  # again, since hours may have passed
        if is_bundle(out):
            _retire(old, out)  # left by a crash
            out.rename(old)
        draft.bundle.rename(out)
        draft.journal.unlink(missing_ok=True)
        _retire(old, out)
    finally:
        if not draft.has_progress:
            shutil.rmtree(draft.folder, ignore_errors=True)
            forget(draft)


def _retire(old: Path, new: Path) -> None:
    """Delete a replaced bundle, but move the user's files, such as a model card or a .git.

    They are told apart by name, since a damaged manifest is a reason to export again.
    """
    for path in list(old.glob("*")):
        if not is_exported(path.name) and not os.path.lexists(new / path.name):
            path.rename(new / path.name)
    shutil.rmtree(old, ignore_errors=True)


def _flush(folder: Path) -> None:
    """fsync every file, or a power cut could keep the rename and lose the contents."""
    for path in (*folder.rglob("*"), folder):
        with writing_to(path):  # a network disk reports only now that it is full
            sync_to_disk(path)


def known_drafts() -> list[Draft]:
    drafts = []
    for pointer in sorted((cache_folder() / "drafts").glob("*")):
        with suppress(OSError, ValueError):
            draft = Draft(Path(os.fsdecode(pointer.read_bytes())))
            if pointer == _pointer(draft) and draft.description.is_file():
                drafts.append(draft)
    return drafts


def _pointer(draft: Draft) -> Path:
    return cache_folder() / "drafts" / hashlib.sha256(os.fsencode(draft.out)).hexdigest()[:16]


def _remember(draft: Draft) -> None:
    with suppress(OSError, RuntimeError):  # --out needs neither a writable cache nor a home
        _pointer(draft).parent.mkdir(parents=True, exist_ok=True)
        _pointer(draft).write_bytes(os.fsencode(draft.out))


def forget(draft: Draft) -> None:
    with suppress(OSError, RuntimeError):
        _pointer(draft).unlink()
