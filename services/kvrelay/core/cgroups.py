"""Finds the control groups whose limits apply to this process."""

from contextlib import suppress
from pathlib import Path, PurePosixPath

ROOT = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")


def cgroup_folders(controller: str, root: Path, membership: Path) -> list[Path]:
    """This process's cgroup and each above it. Any of the folders may be missing.

    A controller is mounted on the folder of its name. Version 2 names none.
    """
    own = _own_cgroup(membership, controller)
    return [root / controller / level for level in (own, *own.parents)]


def _own_cgroup(membership: Path, controller: str) -> PurePosixPath:
    """Relative to the root, which is all that is known where the list cannot be read."""
    with suppress(OSError, ValueError):
        for line in membership.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controller in controllers.split(","):
                return PurePosixPath(path.lstrip("/"))
    return PurePosixPath()
