"""Lists and deletes what the cache holds, for `kvrelay cache`.

Only names that export writes are considered, and symbolic links are never followed.
"""

import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from enum import StrEnum
from pathlib import Path

from filelock import Timeout

from kvrelay.core.bundle import MANIFEST, BackendName, Bundle
from kvrelay.core.cache_folder import cache_folder
from kvrelay.core.errors import BundleError, ModelError, shorten
from kvrelay.core.files import read_json
from kvrelay.core.fingerprint import Fingerprint
from kvrelay.hub.bundle_cache import beside, lock_for, short_name, why_outdated
from kvrelay.hub.drafts import Draft, forget, known_drafts

BUNDLES, PROGRAMS = "bundles", "programs"

_BUNDLE_NAME = re.compile(rf"(.*)-({'|'.join(BackendName)})-[0-9a-f]{{12}}")
_PROGRAM_NAME = re.compile(r"\w+-[0-9a-f]{16}")
_BESIDE = re.compile(r"\.(.+)\.(draft|old|saved)")  # an earlier release wrote "saved"
_LOWERING_SCRATCH = re.compile(r"tmp\w{8}")


class State(StrEnum):
    READY = "ready"
    OUTDATED = "outdated"  # kept for its KV files; its model is exported again
    UNUSABLE = "unusable"  # damaged, or of a later release
    EXPORTING = "exporting"
    LEFTOVER = "leftover"  # left behind by a crash
    INTERRUPTED = "interrupted"  # a draft, from which the next export resumes
    LINK = "link"


@dataclass(frozen=True)
class Entry:
    """One folder in the cache. `place` is the path to lock: its own, or a draft's destination."""

    path: Path
    place: Path
    state: State
    size: int
    model: str | None = None
    backend: str | None = None
    options: list[str] = field(default_factory=list)

    @property
    def name(self) -> str:
        """A draft outside the cache goes by its whole path."""
        return self.path.name if self.path.is_relative_to(cache_folder()) else str(self.path)

    def is_of(self, model: str) -> bool:
        """A draft or a damaged bundle may tell its model only by how its name starts."""
        if self.model is None:
            named = _BUNDLE_NAME.fullmatch(self.place.name)
            return bool(named and named[1] == short_name(model))
        if Path(self.model).is_absolute():
            return os.path.realpath(self.model) == os.path.realpath(model)
        return os.path.normpath(self.model) == os.path.normpath(model)


def bundles() -> list[Entry]:
    entries = []
    for path in _children(BUNDLES):
        place = _place_of(path)
        if named := _BUNDLE_NAME.fullmatch(place.name):
            entry = replace(_entry(path, place, is_locked(place)), backend=named[2])
            entries.append(_described(entry))
    listed = {entry.path.parent.resolve() / entry.path.name for entry in entries}
    for draft in known_drafts():
        if draft.folder not in listed:
            entries.append(_described(_entry(draft.folder, draft.out, is_locked(draft.out))))
    return entries


def bundle_with(fingerprint: Fingerprint) -> Path | None:
    """The folder of a cached bundle with this fingerprint."""
    for path in _children(BUNDLES):
        with suppress(BundleError):
            if _BUNDLE_NAME.fullmatch(path.name) and Bundle.open(path).fingerprint == fingerprint:
                return path
    return None


def programs() -> list[Entry]:
    entries = []
    for path in _children(PROGRAMS):
        place = _place_of(path)
        if _PROGRAM_NAME.fullmatch(place.name):
            entries.append(_entry(path, place, is_locked(place)))
        elif _LOWERING_SCRATCH.fullmatch(path.name):
            entry = _entry(path, path, busy=False)
            state = State.EXPORTING if is_any_locked(PROGRAMS) else State.LEFTOVER
            entries.append(replace(entry, state=state))
    return entries


def links_out() -> list[Path]:
    """Which of bundles/ and programs/ are symbolic links that lead out of the cache."""
    root = cache_folder()
    folders = (root / BUNDLES, root / PROGRAMS)
    return [path for path in folders if not path.resolve().is_relative_to(root.resolve())]


def is_locked(place: Path) -> bool:
    if beside(place, "lock").is_file():
        try:
            with lock_for(place).acquire(blocking=False):
                pass
        except Timeout:
            return True
        except OSError:  # a cache that cannot be written to can still be listed
            pass
    return False


def is_any_locked(section: str) -> bool:
    locks = (cache_folder() / section).glob(".?*.lock")
    return any(is_locked(lock.with_name(lock.stem[1:])) for lock in locks)


def _children(section: str) -> list[Path]:
    folder = cache_folder() / section
    return sorted(folder.iterdir()) if folder.is_dir() and folder not in links_out() else []


def _place_of(path: Path) -> Path:
    hidden = _BESIDE.fullmatch(path.name)
    return path.parent / hidden[1] if hidden else path


def _entry(path: Path, place: Path, busy: bool) -> Entry:
    if path.is_symlink():
        return Entry(path, place, State.LINK, 0)
    draft = Draft(place)
    idle = State.INTERRUPTED if path == draft.folder and draft.has_progress else State.LEFTOVER
    unfinished = State.EXPORTING if busy else idle
    return Entry(path, place, State.READY if path == place else unfinished, sum(_sizes(path)))


def _described(entry: Entry) -> Entry:
    """A draft, or a bundle that does not open, may still say what it was made from."""
    if entry.state == State.LINK:
        return entry
    description = Draft(entry.place).description
    if entry.state == State.READY:
        entry, description = replace(entry, state=_state_of(entry.path)), entry.path / MANIFEST
    with suppress(ModelError, KeyError, TypeError):
        fields = read_json(description)
        options = list(map(str, fields.get("export_flags", [])))
        model = fields.get("local_path") or fields["model"]
        backend = entry.backend or str(fields["backend"])
        entry = replace(entry, model=str(model), backend=backend, options=options)
    return entry


def _state_of(bundle: Path) -> State:
    try:
        return State.OUTDATED if why_outdated(Bundle.open(bundle)) else State.READY
    except (ModelError, OSError):
        return State.UNUSABLE


def _sizes(path: Path) -> Iterator[int]:
    with suppress(OSError):  # an export may rename its draft meanwhile
        if path.is_symlink():
            return
        if path.is_dir():
            for child in path.iterdir():
                yield from _sizes(child)
        else:
            yield path.stat().st_size


def entries_named(names: Sequence[str]) -> list[Entry]:
    """Each name is a model, a bundle's name or path, or `programs`. An unknown name raises."""
    cached = bundles()
    chosen: dict[Path, Entry] = {}
    for name in names:
        if name == PROGRAMS:
            found = programs()
        else:
            found = [entry for entry in cached if name in (entry.name, str(entry.path))]
            found = found or [entry for entry in cached if name and entry.is_of(name)]
            if not found:
                raise ModelError(
                    f"the cache {cache_folder()} has no model or bundle named "
                    f"{shorten(name, 200)}; see: kvrelay cache list"
                )
        chosen |= {entry.path: entry for entry in found}
    return list(chosen.values())


def remove(entry: Entry) -> bool:
    """Delete an entry, or return False if an export uses it. Lock files stay, for waiters."""
    # An export reads cached programs while it holds only its bundle's lock.
    is_needed = entry.path.parent.name == PROGRAMS and is_any_locked(BUNDLES)
    if is_needed or entry.state == State.EXPORTING:
        return False
    try:
        with lock_for(entry.place).acquire(blocking=False):
            path = entry.path
            if entry.state in (State.READY, State.OUTDATED, State.UNUSABLE) and path.exists():
                # Were this interrupted, what is left must not pass for a whole bundle or program.
                _delete(old := beside(path, "old"))
                path = path.rename(old)
            _delete(path)
            forget(Draft(entry.place))
    except Timeout:
        return False
    return True


def _delete(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
