"""Interprets the operators of `models/blocks.py` as the steps of a native `Program`.

An operator computes nothing at once. It returns a `Value` that remembers it, so that a norm, a gain
and a Hadamard transform take one pass over the row together with the quantization for the matmul.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from kvrelay.core.config_limits import MAX_WIDTH
from kvrelay.core.layers import Experts
from kvrelay.kernels import matmul, rows
from kvrelay.kernels.llvm import CACHE_LINE
from kvrelay.kernels.low_rank import Terms, pack_terms
from kvrelay.kernels.packed import GROUP, K_BLOCK, NR, PackedMatrix, padded
from kvrelay.kernels.packed_experts import PackedExperts
from kvrelay.kernels.program import (
    GROUP_SUMS,
    QUANTIZED,
    RANKS,
    ROW_SCALES,
    ROW_SUMS,
    SLOTS,
    STEP,
    Program,
    Workspace,
    require,
)

_SCALED = {"scaled_by", "biases"}
# The operators that each one can follow within one step, under their names in STEP: "eps" is a
# norm. The kernel in `rows.py` takes the norm of the step's source, so a norm always comes first.
_FUSES_AFTER: Mapping[str, set[str]] = {
    "activation": _SCALED,
    "times": {"eps", "activation"},
    "gain": {"eps", "centres", "activation", "times"},
    "shift": {"eps", "centres", "activation", "times", "gain"},
    "hadamard": {"eps", "centres", "activation", "times", "gain", "shift"},
    "plus": {
        "eps",
        "activation",
        "times",
        "gain",
        "gate",
        "gated_by",
        "matrix",
        "routed",
        *_SCALED,
    },
}


@dataclass(eq=False)
class Value:
    """float32 [rows, width]: the `pending` operators applied to `source`."""

    width: int
    source: "Value | None" = None
    pending: dict[str, Any] = field(default_factory=dict)
    slot: int = 0  # where it is stored, once a step has computed it


class ProgramBuilder:
    """Make the inputs with `input`, apply operators to them, and give the results to `finish`."""

    def __init__(
        self,
        matrices: Mapping[str, PackedMatrix],
        gains: Mapping[str, Tensor],
        into: Workspace,
        terms: Terms = (),
        experts: PackedExperts | None = None,
    ) -> None:
        self._experts = experts
        self._matrices, self._gains, self._workspace, self._terms = matrices, gains, into, terms
        self._widths = [0]  # of each slot
        self._inputs: dict[int, int] = {}
        self._steps: list[dict[str, Any]] = []
        self._kept_alive: list[object] = []
        self._quantized: Value | None = None
        # The index of each step that quantizes, and by name those of the matmuls that read it.
        self._readers: list[tuple[int, dict[str, int]]] = []

    def input(self, width: int) -> Value:
        self._inputs[slot := self._new_slot(width)] = width
        return Value(width, slot=slot)

    def has_linear(self, name: str) -> bool:
        return name in self._matrices

    def has_gain(self, name: str) -> bool:
        return name in self._gains

    def matmul(self, x: Value, name: str) -> Value:
        matrix = self._matrices[name]
        require(0 < matrix.inputs <= MAX_WIDTH and matrix.outputs > 0)
        require(matrix.inputs == x.width and len(matrix.bits) * NR == padded(matrix.outputs))
        for down, up in (each[name] for each in self._terms if name in each):
            require((*down.shape, *up.shape) == (len(down), x.width, matrix.outputs, len(down)))
        return Value(matrix.outputs, x, {"matrix": name})

    def norm(self, x: Value, eps: float, layer_norm: bool = False) -> Value:
        normed = self._then(x, "eps", eps)
        return replace(normed, pending=normed.pending | {"centres": 1}) if layer_norm else normed

    def gain(self, x: Value, name: str) -> Value:
        return self._then(x, "gain", self._vector(self._gains[name], x.width))

    def shift(self, x: Value, name: str) -> Value:
        return self._then(x, "shift", self._gains[name])

    def hadamard(self, x: Value, size: int) -> Value:
        if size and K_BLOCK % math.gcd(x.width, size):
            raise NotImplementedError(f"the native Hadamard transform's size must divide {K_BLOCK}")
        return self._then(x, "hadamard", math.gcd(x.width, size)) if size else x

    def activation(self, x: Value, name: str) -> Value:
        return self._then(x, "activation", self._floats(rows.ACTIVATIONS[name]))

    def soft_cap(self, x: Value, cap: float) -> Value:
        return self._then(x, "activation", self._floats(rows.soft_cap(cap)))

    def multiply(self, x: Value, other: Value) -> Value:
        if other.width == 1 < x.width:
            zeros = self._vector(torch.zeros(x.width), x.width)
            scaled = {"scaled_by": self._stored(other).slot, "biases": zeros}
            return Value(x.width, self._stored(x), scaled)
        require(x.width == other.width)
        return self._then(x, "times", self._stored(other).slot)

    def add(self, x: Value, other: Value) -> Value:
        require(x.width == other.width)
        return self._then(x, "plus", self._stored(other).slot)

    def sigmoid_gate(self, x: Value, by: Value, name: str) -> Value:
        require(x.width == by.width)
        gate = {"gate": self._vector(self._gains[name], x.width), "gated_by": self._stored(by).slot}
        return Value(x.width, self._stored(x), gate)

    def experts(
        self, x: Value, by: Value, experts: Experts, activation: str, hadamard: int
    ) -> Value:
        from kvrelay.kernels.experts import RoutedSteps  # importing it compiles its kernels

        require(self._experts is not None and x.width == by.width and not x.slot)
        assert self._experts is not None
        numbers = self._floats(rows.ACTIVATIONS[activation])
        weights = self._experts, self._gains
        routed = RoutedSteps(experts, x.width, *weights, numbers, hadamard, self._workspace)
        self._kept_alive.append(routed)
        steps = routed.steps(self._stored(x).slot, self._stored(by).slot)
        return Value(x.width, x, {"routed": steps})

    def finish(self, *results: Value) -> Program:
        outputs: dict[int, int] = {}
        for x in map(self._stored, results):
            needs_copy = x.slot in self._inputs or x.slot in outputs  # each has its own memory
            outputs[self._stored(Value(x.width, x) if needs_copy else x).slot] = x.width
        steps = np.zeros(len(self._steps), STEP)
        for index, fields in enumerate(self._steps):
            for name, value in fields.items():
                steps[index][name] = value
            if panels := fields.get("panels"):
                step = steps[index:].ctypes.data
                self._workspace.parallel_for(matmul.sum_panel.address, step, panels)
        widest = int(steps["width"][steps["quantizes"] == 1].max(initial=K_BLOCK))
        row_bytes = {QUANTIZED: widest, GROUP_SUMS: 4 * widest // GROUP, ROW_SUMS: 8, ROW_SCALES: 4}
        if ranks := max((self._add_terms(steps, *each) for each in self._readers), default=0):
            size = 4 + 2 * ranks  # threads write neighbouring rows, so each gets whole cache lines
            row_bytes[RANKS] = steps["rank_bytes"] = size + -size % CACHE_LINE
        for slot, width in enumerate(self._widths):
            if slot not in (0, *self._inputs, *outputs):
                row_bytes[SLOTS + slot] = 4 * padded(width)
        slots = row_bytes, self._inputs, outputs
        return self._program(steps, *slots, self._workspace, self._kept_alive)

    def _program(self, *parts: Any) -> Program:
        return Program(*parts)

    def _add_terms(self, steps: NDArray[Any], quantizing: int, matmuls: dict[str, int]) -> int:
        """Give these steps their adapters' terms. Returns the most ranks that a row then has."""
        terms = [[each.get(name) for name in matmuls] for each in self._terms]
        if not any(map(any, terms)):
            return 0
        panels = [len(self._matrices[name].bits) for name in matmuls]
        downs, ups = pack_terms(terms, panels, self._workspace.take)
        for index, table in zip((quantizing, *matmuls.values()), (downs, *ups), strict=True):
            steps[index]["low_rank"] = self._keep(torch.from_numpy(table))
            steps[index]["adapters"] = len(downs)
        return int(downs[:, 1].max())

    def _then(self, x: Value, operator: str, argument: object) -> Value:
        if not x.slot and x.pending.keys() <= _FUSES_AFTER.get(operator, set()):
            return Value(x.width, x.source, x.pending | {operator: argument})
        return Value(x.width, self._stored(x), {operator: argument})

    def _stored(self, x: Value) -> Value:
        """Add the step that computes x, unless one has."""
        if not x.slot:
            if "routed" in x.pending:
                *first, step = x.pending["routed"]
                self._steps += first
                step = step | {"plus": x.pending.get("plus", 0)}
            else:
                step = self._matmul_step(x) if "matrix" in x.pending else self._row_step(x)
            x.slot = self._new_slot(x.width)
            self._steps.append(step | {"target": x.slot})
        return x

    def _row_step(self, x: Value) -> dict[str, Any]:
        step = {"task": rows.transform_row.address, "width": padded(x.width)}
        if x.slot or x.pending.keys() & {"matrix", "routed"}:
            return step | {"source": self._stored(x).slot}
        assert x.source is not None
        if "centres" in x.pending and "gain" not in x.pending:  # makes the padding zero again
            step["gain"] = self._vector(torch.ones(x.width), x.width)
        step |= x.pending | {"source": x.source.slot, "norm": x.width * ("eps" in x.pending)}
        if (shift := x.pending.get("shift")) is not None:
            step["shift"] = self._vector(shift / math.sqrt(x.pending.get("hadamard", 1)), x.width)
        return step

    def _matmul_step(self, x: Value) -> dict[str, Any]:
        assert x.source is not None
        if self._quantized is not x.source:  # gate and up share their quantized input
            self._steps.append(self._row_step(x.source) | {"quantizes": 1})
            self._quantized = x.source
            self._readers.append((len(self._steps) - 1, {}))
        name = x.pending["matrix"]
        matrix, self._readers[-1][1][name] = self._matrices[name], len(self._steps)
        starts, bias = matrix.starts, torch.zeros(x.width) if matrix.bias is None else matrix.bias
        require(matrix.data.dtype is torch.uint8 and matrix.data.shape == (starts[-1],))
        return {
            "task": matmul.multiply_panel.address,
            "width": padded(x.width),
            "plus": x.pending.get("plus", 0),
            "panels": len(matrix.bits),
            "k_blocks": matrix.k_blocks,
            "data": self._keep(matrix.data),
            "starts": self._keep(torch.from_numpy(starts)),
            "byte_sums": self._keep(torch.empty(padded(x.width), dtype=torch.int32)),
            "scales": self._vector(matrix.scale, x.width),
            "biases": self._vector(bias, x.width),
        }

    def _new_slot(self, width: int) -> int:
        self._widths.append(width)
        return len(self._widths) - 1

    def _vector(self, values: Tensor, width: int) -> int:
        require(values.shape == (width,))
        return self._keep(functional.pad(values.float(), (0, -width % K_BLOCK)))

    def _floats(self, values: tuple[float, ...]) -> int:
        return self._keep(torch.tensor(values, dtype=torch.float32))

    def _keep(self, tensor: Tensor) -> int:
        require(tensor.is_cpu and tensor.is_contiguous())
        self._kept_alive.append(tensor)
        return tensor.data_ptr()


def linear_program(matrix: PackedMatrix, workspace: Workspace) -> Program:
    """One matmul alone."""
    builder = ProgramBuilder({"": matrix}, {}, workspace)
    return builder.finish(builder.matmul(builder.input(matrix.inputs), ""))
