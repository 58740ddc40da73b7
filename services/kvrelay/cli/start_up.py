"""How a service's process is set up, and what makes it start sooner."""

import atexit
import gc
import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from kvrelay.core.bundle import BackendName, Kernels

_MATMUL = "kvrelay.kernels.matmul"  # which takes as long to compile as the other kernels together


def configure_numpy() -> None:
    """For a process that will hold an engine. Call it before NumPy is imported."""
    # Huge pages would make the whole KV pool resident, and BLAS threads would fight the engine's.
    os.environ.setdefault("NUMPY_MADVISE_HUGEPAGE", "0")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


@contextmanager
def lasting_imports() -> Iterator[None]:
    """Keep the garbage collector off modules, which it would walk many times and never free."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def compile_ahead(backend: BackendName, kernels: Kernels | None, busy_cores: int = 1) -> None:
    """Compile the matmul in a child meanwhile, if it is needed, not cached, and a core is idle."""
    if backend != BackendName.EXECUTORCH or kernels == Kernels.XNNPACK:
        return
    from kvrelay.core.resources import usable_cores
    from kvrelay.kernels.kernel_cache import awaits_compiling

    if usable_cores() > busy_cores and awaits_compiling(_MATMUL):
        # If the child fails, this process compiles the kernel itself and reports the cause.
        command, quiet = [sys.executable, "-P", "-c", f"import {_MATMUL}"], subprocess.DEVNULL
        child = subprocess.Popen(command, stdin=quiet, stdout=quiet, stderr=quiet)
        threading.Thread(target=child.wait, daemon=True).start()  # so that it leaves no zombie
        atexit.register(child.kill)
