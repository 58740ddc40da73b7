"""What both kernels do for a task, which is one unit of the state in one run of tokens.

Nothing here checks an index: `recurrence.py` builds every argument.
"""

from typing import Any

from numba import carray, njit

from kvrelay.kv.llvm import floats_at, integers_at, pointer_to
from kvrelay.kv.recurrent.call import RUN


@njit(inline="always")
def run_of(call: Any, index: int) -> Any:
    return carray(pointer_to(call.runs), index + 1, RUN)[index]


@njit(inline="always")
def state_of(call: Any, run: Any, unit: int) -> int:
    block, place = divmod(call.layer * call.units + unit, call.units_in_a_block)
    return integers_at(call.blocks)[run.table_start + block] + 4 * place * call.unit_size


@njit
def copy(count: int, source: int, target: int) -> None:
    for i in range(count):
        floats_at(target)[i] = floats_at(source)[i]


@njit(inline="always")
def record(call: Any, run: Any, unit: int) -> None:
    """Copy this unit's share of the rows that the state does not keep."""
    size = (run.count - run.kept) * call.row_size
    first, stop = size * unit // call.units, size * (unit + 1) // call.units
    rows = call.rows + 4 * (run.first + run.kept) * call.row_size
    copy(stop - first, rows + 4 * first, run.tape + 4 * (call.layer * size + first))
