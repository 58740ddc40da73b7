"""How many cores this process can really use."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from kvrelay.core.cgroups import MEMBERSHIP, ROOT, cgroup_folders

# By controller. Version 2 keeps the quota and its period in one file; version 1 keeps them in two.
_QUOTA_FILES = {"": ("cpu.max",), "cpu": ("cpu.cfs_quota_us", "cpu.cfs_period_us")}


def usable_cores(cgroup: Path = ROOT, membership: Path = MEMBERSHIP) -> int:
    """The CPU affinity, lowered to the tightest quota: more threads would only be throttled."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(min([cores or 1, *_quotas(cgroup, membership)]), 1)


def _quotas(cgroup: Path, membership: Path) -> Iterator[int]:
    """In whole cores, of this process's cgroup and each above it."""
    for controller, names in _QUOTA_FILES.items():
        for folder in cgroup_folders(controller, cgroup, membership):
            with suppress(OSError, ValueError):  # no such cgroup, or the quota "max"
                quota, period = (int(n) for f in names for n in (folder / f).read_text().split())
                if quota > 0:
                    yield quota // period
