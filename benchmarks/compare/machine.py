"""What the figures were measured on."""

import re
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import numpy as np
import psutil

from benchmarks.compare.setup import Setup

_BANDWIDTH_BYTES = 1 << 29
_VECTOR_FLAGS = ("avx2", "avx_vnni", "avx512f", "avx512_vnni", "avx512_bf16", "amx_int8")


def describe(setup: Setup) -> dict[str, str]:
    facts = {
        "CPU": f"{this_cpu()}, {len(setup.cores)} cores",
        "memory": f"{psutil.virtual_memory().total / 2**30:.0f} GiB",
        "date": time.strftime("%Y-%m-%d"),
        **{name: version(name) for name in ("kvrelay", "executorch")},
    }
    if "--llama-cpp" in setup.folders:
        program = setup.program("--llama-cpp", "llama-batched-bench")
        said = subprocess.run([program, "--version"], capture_output=True, text=True)
        found = re.search(r"version: (.*)", said.stdout + said.stderr)
        facts["llama.cpp"] = found[1] if found else "unknown"
    if "--openvino" in setup.folders:
        facts["OpenVINO GenAI"] = _peer_version(setup, "openvino-genai")
        facts["ONNX Runtime"] = _peer_version(setup, "onnxruntime")
    return facts


def _peer_version(setup: Setup, package: str) -> str:
    # Reading the package's record imports none of it.
    code = f"from importlib.metadata import version; print(version({package!r}))"
    command = [str(setup.program("--openvino", "python")), "-c", code]
    return subprocess.run(command, capture_output=True, text=True).stdout.strip() or "unknown"


def this_cpu() -> str:
    return cpu_name(Path("/proc/cpuinfo").read_text())


def cpu_name(cpuinfo: str) -> str:
    """With its generation and its vector units, which a virtual CPU's name leaves out."""
    facts = dict(re.findall(r"^(.+?)\s*: (.*)", cpuinfo, re.MULTILINE))
    details = [f"{name} {facts[name]}" for name in ("cpu family", "model") if name in facts]
    details += [flag for flag in _VECTOR_FLAGS if flag in facts.get("flags", "").split()]
    return f"{facts.get('model name', 'unknown')} ({', '.join(details)})"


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


def proportional_bytes(pid: int) -> int:
    """Of a process and all below it, with each shared page divided among those that map it."""
    root, total = psutil.Process(pid), 0
    for process in root, *root.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            total += process.memory_full_info().pss
    return total


def reset_peak(pid: int) -> None:
    Path(f"/proc/{pid}/clear_refs").write_text("5")
