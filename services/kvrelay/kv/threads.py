"""How the attention kernel's tasks are spread over threads."""

import ctypes
from collections.abc import Callable

# Calls the C function at the first address with (the second address, index) for each index
# below the count, without holding the GIL.
ParallelFor = Callable[[int, int, int], None]

_Task = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_ssize_t)


def run_in_turn(task: int, arguments: int, count: int) -> None:
    """A ParallelFor on the calling thread alone."""
    call = _Task(task)
    for index in range(count):
        call(arguments, index)
