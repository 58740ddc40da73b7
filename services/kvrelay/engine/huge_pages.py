"""Moves loaded weights onto huge pages.

Decoding reads every weight once a token, so with 4 kB pages much of its time goes on page-table
walks, above all in a virtual machine. XNNPACK allocates its packed weights itself, so they are
found afterwards, as the large anonymous mappings that are already resident.
"""

import ctypes
import re
from pathlib import Path

_MADV_COLLAPSE = 25  # Linux 6.1 and later; older kernels refuse it, which costs only speed
_LEAST_BYTES = 4 << 20
_MAPPING = re.compile(
    r"^([0-9a-f]+)-([0-9a-f]+) rw-p \S+ 00:00 0 *(?:\[heap\])?$.*?^Rss: +(\d+) kB",
    re.MULTILINE | re.DOTALL,
)


def collapse_resident_memory() -> None:
    try:
        mappings = _MAPPING.findall(Path("/proc/self/smaps").read_text(errors="replace"))
    except OSError:
        return
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    for first, last, resident_kb in mappings:
        start, size = int(first, 16), int(last, 16) - int(first, 16)
        # A sparse mapping, such as a stack, would grow.
        if size >= _LEAST_BYTES and int(resident_kb) * 1024 >= 0.7 * size:
            madvise(start, size, _MADV_COLLAPSE)
