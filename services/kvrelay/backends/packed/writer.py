"""Lays out a piece's steps for the kernel: changes to each row, and products."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.backends.packed import kernel
from kvrelay.backends.packed.matrix import GROUP, STRIP, TILE, PackedMatrix
from kvrelay.backends.packed.program import Program, Rows, padded
from kvrelay.backends.packed.workspace import Workspace
from kvrelay.core.errors import BundleError

Curve = tuple[float, float, float, float, float]  # see `rows._curved`


class ProgramWriter:
    """Describe the steps in order, and call `finish`."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._widths = [0]
        self._inputs: list[Rows] = []
        self._fields: list[dict[str, Any]] = []
        self._kept_alive: list[Tensor] = []
        self._rounded_width = 0

    def input(self, width: int) -> Rows:
        self._inputs.append(self._new(width))
        return self._inputs[-1]

    def change(self, source: Rows, **changes: Any) -> Rows:
        """See `_row_fields` for the changes."""
        target = self._new(source.width)
        self._fields.append(self._row_fields(source, **changes) | {"target": target.slot})
        return target

    def round(self, source: Rows, **changes: Any) -> None:
        """Change the rows, and round them to int8 for the products that follow."""
        self._fields.append(self._row_fields(source, **changes) | {"rounds": 1})
        self._rounded_width = source.width

    def product(self, matrix: PackedMatrix, plus: Rows | None = None) -> Rows:
        starts, target = matrix.starts, self._new(matrix.outputs)
        tiles = -(-matrix.outputs // TILE)
        _require(matrix.inputs == self._rounded_width and len(starts) == tiles + 1)
        _require(starts[-1] == len(matrix.data))
        if tiles * TILE < padded(matrix.outputs):  # so that the padding is written too
            starts = np.append(starts, starts[-1] + starts[1])
        data = self._workspace.take(int(starts[-1]))
        data[: len(matrix.data)] = matrix.data
        bias = torch.zeros(matrix.outputs) if matrix.bias is None else matrix.bias
        self._fields.append(
            {"tiles": len(starts) - 1, "strips": matrix.strips, "width": padded(target.width)}
            | {"data": self._keep(data), "starts": self._keep(torch.from_numpy(starts))}
            | {"scales": self._row(matrix.scale, target), "biases": self._row(bias, target)}
            | {"byte_sums": self._keep(torch.empty(padded(target.width), dtype=torch.int32))}
            | {"target": target.slot, "plus": _slot(plus, target)}
        )
        return target

    def finish(self, *outputs: Rows) -> Program:
        steps = np.zeros(len(self._fields), kernel.STEP)
        for step, fields in zip(steps, self._fields, strict=True):
            for name, value in fields.items():
                step[name] = value
        for index, tiles in enumerate(steps["tiles"].tolist()):
            if tiles:
                self._workspace.parallel_for(
                    kernel.sum_tile.address, steps[index:].ctypes.data, tiles
                )
        widest = int(steps["width"][steps["rounds"] == 1].max())
        sizes = {kernel.BANDS: widest, kernel.GROUP_SUMS: 4 * widest // GROUP}
        sizes |= {kernel.ROW_SUMS: 8, kernel.ROW_SCALES: 4}
        given = {0, *(each.slot for each in (*self._inputs, *outputs))}
        for slot, width in enumerate(self._widths):
            if slot not in given:
                sizes[kernel.SLOTS + slot] = 4 * padded(width)
        frame = np.zeros(kernel.SLOTS + len(self._widths), np.int64)
        for index, row_bytes in sizes.items():
            frame[index] = self._workspace.address(index, row_bytes)
        return Program(steps, frame, self._inputs, outputs, self._workspace, self._kept_alive)

    def _row_fields(
        self,
        source: Rows,
        eps: float | None = None,
        curve: Curve | None = None,
        times: Rows | None = None,
        gain: Tensor | None = None,
        plus: Rows | None = None,
        mix: int = 0,
    ) -> dict[str, Any]:
        """In this order: an RMSNorm if `eps` or else a curve, two factors, a sum, and mixing."""
        fields: dict[str, Any] = {"source": source.slot, "width": padded(source.width), "mix": mix}
        fields |= {"times": _slot(times, source), "plus": _slot(plus, source)}
        if eps is not None:
            fields |= {"norm": source.width, "eps": eps}
        if curve is not None:
            fields["curve"] = self._keep(torch.tensor(curve, dtype=torch.float32))
        if gain is not None:
            fields["gain"] = self._row(gain, source)
        return fields

    def _new(self, width: int) -> Rows:
        self._widths.append(width)
        return Rows(len(self._widths) - 1, width)

    def _row(self, values: Tensor, beside: Rows) -> int:
        _require(values.shape == (beside.width,))
        return self._keep(functional.pad(values.float(), (0, -beside.width % STRIP)))

    def _keep(self, tensor: Tensor) -> int:
        self._kept_alive.append(tensor)
        return tensor.data_ptr()


def _slot(rows: Rows | None, beside: Rows) -> int:
    _require(rows is None or rows.width == beside.width)
    return rows.slot if rows else 0


def _require(fits: bool) -> None:
    if not fits:
        raise BundleError("a packed piece has weights whose sizes do not fit together")
