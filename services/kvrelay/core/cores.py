"""How many cores this process can really use."""

import os
from contextlib import suppress
from pathlib import Path

_CGROUP = Path("/sys/fs/cgroup")
# Version 2 keeps the quota and its period in one file, and version 1 in two.
_QUOTA_FILES = (("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"))


def usable_cores(cgroup: Path = _CGROUP) -> int:
    """The CPU affinity, lowered to a container's quota: more threads would only be throttled."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    for names in _QUOTA_FILES:
        with suppress(OSError, ValueError):  # no such cgroup, or the quota "max"
            quota, period = (int(n) for name in names for n in (cgroup / name).read_text().split())
            if quota > 0:
                return max(min(cores or 1, quota // period), 1)
    return cores or 1
