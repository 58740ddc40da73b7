"""A native program whose matmuls another runtime does: for vision towers, ExecuTorch on XNNPACK.

XNNPACK chooses its code by the CPU, and its norms, activations and quantization then round
differently. So those run here, and it is left nothing to round but one product. It is given rows of
whole numbers that span exactly 255, which it quantizes with a scale of 1, and no bias. Its result
is an exact sum times the weights' scale, whichever of its kernels computes that.
"""

from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvrelay.kernels.builder import ProgramBuilder, Value
from kvrelay.kernels.packed import padded
from kvrelay.kernels.program import SLOTS, Program, Workspace, require
from kvrelay.kernels.stages import Stages


class LentMatmul(NamedTuple):
    """`run` takes up to `max_rows` rows of `padded(inputs)`, and gives rows of `padded(outputs)`.

    Its result need last only until it is run again.
    """

    run: Callable[[Tensor], Sequence[Tensor]]
    inputs: int
    bias: Tensor  # float32 [outputs]
    max_rows: int


class _Pause(NamedTuple):
    """After so many steps, a matmul reads the slot `source`, and its result is `target`."""

    steps: int
    matmul: LentMatmul
    source: int
    target: int


class LendingBuilder(ProgramBuilder):
    def __init__(
        self, matmuls: Mapping[str, LentMatmul], gains: Mapping[str, Tensor], into: Workspace
    ) -> None:
        super().__init__({}, gains, into)
        self._matmuls = matmuls
        self._pauses: list[_Pause] = []

    def has_linear(self, name: str) -> bool:
        return name in self._matmuls

    def matmul(self, x: Value, name: str) -> Value:
        matmul = self._matmuls[name]
        require(matmul.inputs == x.width)
        step, outputs = self._row_step(x), len(matmul.bias)
        whole, scales, product = map(self._new_slot, (x.width, 1, outputs))
        self._steps.append(step | {"target": whole, "whole_scales": scales})
        self._pauses.append(_Pause(len(self._steps), matmul, whole, product))
        restored = {"scaled_by": scales, "biases": self._vector(matmul.bias, outputs)}
        return Value(outputs, Value(outputs, slot=product), restored)

    def _program(self, *parts: Any) -> Program:
        return _LendingProgram(self._pauses, self._workspace, *parts)


class _LendingProgram(Program):
    def __init__(self, pauses: Sequence[_Pause], workspace: Workspace, *program: Any) -> None:
        super().__init__(*program)
        self.can_be_chained = False
        self._max_rows = min(self._max_rows, *(each.matmul.max_rows for each in pauses))
        stages = self._bound(self._frame, self._count)
        bounds = pairwise([0, *(each.steps for each in pauses), len(stages)])
        *parts, self._last = (
            Stages(stages[start:stop], workspace.parallel_for, self.threads)
            for start, stop in bounds
        )
        rows = [workspace.floats(SLOTS + it.source, padded(it.matmul.inputs)) for it in pauses]
        self._parts = [*zip(parts, rows, pauses, strict=True)]

    def _run(self, count: int) -> None:
        products = []  # which the frame points to
        for stages, rows, (_, matmul, _, target) in self._parts:
            stages.run()
            products.append(product := matmul.run(rows[:count])[0])
            fits = product.shape == (count, padded(len(matmul.bias))) and product.is_contiguous()
            require(fits and product.dtype is torch.float32)
            self._frame[SLOTS + target] = product.data_ptr()
        self._last.run()


def trial_rows(width: int) -> NDArray[np.float32]:
    """Rows such as a lent matmul is given, with which to see that it is exact."""
    rows = np.arange(17)[:, None]  # more than the tallest tile of any of XNNPACK's kernels
    levels = (np.arange(width) ** 2 * (2 * rows + 1) // 7 + rows) % 256
    levels[:, :2] = 0, 255
    return (levels - rows * 255 // 16).astype(np.float32)
