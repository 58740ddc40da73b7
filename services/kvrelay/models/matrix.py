"""A matrix with a row for each token, which is too large to hold and so is read in slices."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from torch import Tensor

_VALUES_AT_ONCE = 1 << 23


@dataclass(frozen=True)
class Matrix:
    """`read` gives the rows of a slice, in float32."""

    rows: int
    columns: int
    read: Callable[[slice], Tensor]

    def map(self, change: Callable[[Tensor], Tensor]) -> "Matrix":
        """`change` must treat each row alone, and keep its width."""
        return Matrix(self.rows, self.columns, lambda rows: change(self.read(rows)))

    def slices(self) -> Iterator[Tensor]:
        step = max(1, _VALUES_AT_ONCE // self.columns)
        for start in range(0, self.rows, step):
            yield self.read(slice(start, min(start + step, self.rows)))
