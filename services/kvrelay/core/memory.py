"""How much memory this process can really use."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from kvrelay.core.cgroups import MEMBERSHIP, ROOT, cgroup_folders

# By controller. Past memory.high a process is not killed, but it is slowed to a crawl.
_LIMIT_FILES = {"": ("memory.max", "memory.high"), "memory": ("memory.limit_in_bytes",)}


def usable_memory(cgroup: Path = ROOT, membership: Path = MEMBERSHIP) -> int:
    """The host's bytes, lowered to the tightest limit. A total, so that like machines agree."""
    return min([psutil.virtual_memory().total, *_limits(cgroup, membership)])


def _limits(cgroup: Path, membership: Path) -> Iterator[int]:
    for controller, names in _LIMIT_FILES.items():
        for folder in cgroup_folders(controller, cgroup, membership):
            for name in names:
                with suppress(OSError, ValueError):  # no such cgroup, or the limit "max"
                    yield int((folder / name).read_text())
