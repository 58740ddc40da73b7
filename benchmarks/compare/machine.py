"""What the figures were measured on."""

import re
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path

import numpy as np
import psutil

from benchmarks.compare.setup import Setup

_BANDWIDTH_BYTES = 1 << 29


def describe(setup: Setup) -> dict[str, str]:
    cpu = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    facts = {
        "CPU": f"{cpu[1] if cpu else 'unknown'}, {len(setup.cores)} cores",
        "memory": f"{psutil.virtual_memory().total / 2**30:.0f} GiB",
        "date": time.strftime("%Y-%m-%d"),
        **{name: version(name) for name in ("kvrelay", "executorch")},
    }
    if setup.llama_server:
        said = subprocess.run([setup.llama_server, "--version"], capture_output=True, text=True)
        found = re.search(r"version: (.*)", said.stdout + said.stderr)
        facts["llama-server"] = found[1] if found else "unknown"
    return facts


def read_bandwidth(threads: int) -> float:
    """Bytes a second: the best of five passes of a vectorised maximum, far past any cache."""
    parts = np.array_split(np.ones(_BANDWIDTH_BYTES // 4, np.int32), threads)
    best = 0.0
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(5):
            began = time.perf_counter()
            list(pool.map(np.max, parts))
            best = max(best, _BANDWIDTH_BYTES / (time.perf_counter() - began))
    return best


def peak_resident_bytes(pid: int) -> int:
    """Since the process began, or since `reset_peak`."""
    return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) * 1024


def reset_peak(pid: int) -> None:
    Path(f"/proc/{pid}/clear_refs").write_text("5")
