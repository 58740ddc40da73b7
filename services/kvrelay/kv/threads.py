"""How the kernels' tasks are spread over threads."""

import ctypes
from collections.abc import Callable
from typing import NamedTuple

# Calls the C function at the first address with (the second address, index) for each index
# below the count, without holding the GIL.
ParallelFor = Callable[[int, int, int], None]

_Task = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_ssize_t)


class Stage(NamedTuple):
    """Three addresses: a task, its arguments, and an int64 that says how many items it has."""

    task: int
    arguments: int
    items: int


def run_in_turn(task: int, arguments: int, count: int) -> None:
    """A ParallelFor on the calling thread alone."""
    call = _Task(task)
    for index in range(count):
        call(arguments, index)
