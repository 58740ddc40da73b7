"""A bundle's packed weights: how they are stored, and how a piece of them becomes a program.

`weights.bin` holds every packed piece's tensors, int8 and int4 alike, just as the matmul reads them
(see `kernels/packed.py`). The manifest gives each tensor's offset, type and shape. Workers map the
file, so all on one host share one copy, and loading converts nothing.
"""

import math
import mmap
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from kvrelay.core.bundle import PACKED_WEIGHTS
from kvrelay.core.config_limits import MAX_WIDTH
from kvrelay.core.errors import BundleError
from kvrelay.core.files import writing_to
from kvrelay.kernels.low_rank import Terms
from kvrelay.kernels.memory import mapped_file
from kvrelay.kernels.packed import PackedMatrix
from kvrelay.kernels.packed_experts import PackedExperts
from kvrelay.kernels.program import Program, Workspace, require
from kvrelay.models.backend import PieceFunction
from kvrelay.models.blocks import BLOCKS, input_widths
from kvrelay.models.pieces import Piece, with_suffix
from kvrelay.models.torch_block import GAIN

Places = dict[str, dict[str, Any]]

_ALIGNMENT = 64  # a cache line


def append_tensors(path: Path, tensors: Iterable[tuple[str, Tensor]]) -> Places:
    """Add tensors to the end of the file, and return where each lies.

    Vectors that follow one another under one name are the parts of one.
    """
    places: Places = {}
    with writing_to(path), path.open("ab") as file:
        for name, tensor in tensors:
            values = tensor.contiguous().numpy()
            if name in places:
                places[name]["shape"] = (places[name]["shape"][0] + len(values),)
            else:
                file.write(bytes(-file.tell() % _ALIGNMENT))
                place = {"offset": file.tell(), "dtype": str(values.dtype), "shape": values.shape}
                places[name] = place
            file.write(values.data)
    return places


def packed_entry(
    piece: Piece, folder: Path, tensors: Iterable[tuple[str, Tensor]]
) -> dict[str, Any]:
    """Store a piece's tensors, and return its entry for the manifest."""
    places = append_tensors(folder / PACKED_WEIGHTS, tensors)
    block = {"kind": piece.kind, "options": piece.options}
    return block | {"weights": PACKED_WEIGHTS, "tensors": places}


def written_tensors(path: Path, places: Places) -> dict[str, Tensor]:
    """Map tensors that were just appended. Unlike a worker, it touches nothing else in the file."""
    with path.open("rb") as file:
        return _views(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), places)


class PackedWeights:
    """Gives the tensors of a bundle's packed pieces."""

    def __init__(self, folder: Path, workspace: Workspace) -> None:
        self._folder, self._workspace = folder, workspace
        self._mapped: dict[Path, mmap.mmap] = {}

    def tensors(self, entry: dict[str, Any]) -> dict[str, Tensor]:
        path = self._folder / entry["weights"]
        if "program" in entry or "tensors" not in entry:
            return self._converted(path, entry)
        if path not in self._mapped:
            self._mapped[path] = mapped_file(path)
        return _views(self._mapped[path], entry["tensors"])

    def _converted(self, path: Path, entry: dict[str, Any]) -> dict[str, Tensor]:
        """Formats 1 to 5 have a file for each piece, of which each process makes its own copy.

        For int4 it is packed, as safetensors. For int8 it holds an ExecuTorch program's weights.
        """
        if "program" in entry:
            stored = _views(path.read_bytes(), entry["tensors"])
            matrices = int8_matrices(stored)
        else:
            stored = load_file(path)
            matrices = {name: each.with_padding() for name, each in _matrices(stored).items()}
        tensors = {key: each for key, each in stored.items() if key.endswith(GAIN)}
        for name, matrix in matrices.items():
            data = self._workspace.take(len(matrix.data)).copy_(matrix.data)
            tensors |= matrix.tensors(name) | {f"{name}.data": data}
        return tensors


def int8_matrices(tensors: Mapping[str, Tensor]) -> dict[str, PackedMatrix]:
    """Pack each linear layer's int8 `.weight`, with its `.scale` and any `.bias`."""
    return {
        name: PackedMatrix.of_int8(w.numpy(), tensors[f"{name}.scale"], tensors.get(f"{name}.bias"))
        for name, w in with_suffix(tensors, ".weight").items()
    }


def native_program(
    kind: str,
    options: Mapping[str, Any],
    tensors: Mapping[str, Tensor],
    workspace: Workspace,
    terms: Terms = (),
) -> Program:
    from kvrelay.kernels.builder import ProgramBuilder  # importing it compiles the matmul

    matrices = _matrices(tensors)
    experts = PackedExperts.from_tensors(tensors)
    builder = ProgramBuilder(matrices, with_suffix(tensors, GAIN), workspace, terms, experts)
    shapes = {name: (each.outputs, each.inputs) for name, each in matrices.items()}
    inputs = map(builder.input, input_widths(shapes, options))
    return builder.finish(*BLOCKS[kind](builder, *inputs, **options))


def lending_program(
    entry: Mapping[str, Any],
    tensors: Mapping[str, Tensor],
    programs: Mapping[str, tuple[PieceFunction, int]],
    workspace: Workspace,
) -> Program:
    """A vision tower's layer. `programs` has each matmul, with the most rows that it takes."""
    from kvrelay.kernels.lent import LendingBuilder, LentMatmul

    matmuls = {
        name: LentMatmul(run, int(tensors[f"{name}.inputs"]), tensors[f"{name}.bias"], max_rows)
        for name, (run, max_rows) in programs.items()
    }
    builder = LendingBuilder(matmuls, with_suffix(tensors, GAIN), workspace)
    shapes = {name: (len(each.bias), each.inputs) for name, each in matmuls.items()}
    require(all(0 < inputs <= MAX_WIDTH and outputs > 0 for outputs, inputs in shapes.values()))
    inputs = map(builder.input, widths := input_widths(shapes, entry["options"]))
    program = builder.finish(*BLOCKS[entry["kind"]](builder, *inputs, **entry["options"]))
    # Only a call shows that each program has the widths of its place.
    program(*(torch.zeros(1, width, dtype=torch.float32) for width in widths))
    return program


def _matrices(tensors: Mapping[str, Tensor]) -> dict[str, PackedMatrix]:
    return {
        name: PackedMatrix.from_tensors(name, tensors) for name in with_suffix(tensors, ".data")
    }


def _views(file: mmap.mmap | bytes, places: Places) -> dict[str, Tensor]:
    tensors = {}
    for name, place in places.items():
        try:
            flat = np.frombuffer(file, place["dtype"], math.prod(place["shape"]), place["offset"])
        except ValueError as error:
            raise BundleError(f"a packed piece has {name} outside its file") from error
        with warnings.catch_warnings(action="ignore"):  # torch warns that it is read-only
            tensors[name] = torch.from_numpy(flat.reshape(place["shape"]))
    return tensors
