"""Captures a piece as a graph that takes any number of rows."""

import torch
from torch.export import Dim, ExportedProgram


def trace(
    module: torch.nn.Module, widths: tuple[int, ...], max_rows: int | None
) -> ExportedProgram:
    rows = Dim("rows", min=1, max=max_rows)
    example = tuple(torch.ones(3, width) for width in widths)
    return torch.export.export(module, example, dynamic_shapes=[{0: rows}] * len(widths))
