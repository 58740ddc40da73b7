"""Stores each piece in the form that its backend runs, and checks it against its source."""

import hashlib
import io
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.export import Dim, ExportedProgram

from kvrelay.backends.packed import int8_matrices, native_program, packed_entry, written_tensors
from kvrelay.backends.pytorch import Graphs, load_piece
from kvrelay.core.bundle import PACKED_WEIGHTS, BackendName, Kernels
from kvrelay.core.errors import ModelError
from kvrelay.core.files import write_file
from kvrelay.export.quantization import FloatScheme, Int8Scheme, Scheme, packed_int8
from kvrelay.export.tensor_files import write_tensors
from kvrelay.export.threads import Map, repeatable_threads
from kvrelay.hub.options import DType, ExportOptions
from kvrelay.kernels.packed import PackedMatrix
from kvrelay.kernels.packed_experts import expert_tensors
from kvrelay.kernels.program import Workspace
from kvrelay.kernels.threads import run_in_turn
from kvrelay.models.backend import PieceFunction
from kvrelay.models.blocks import is_tower_layer
from kvrelay.models.pieces import LazyExperts, Piece
from kvrelay.models.torch_block import TorchBlock

_ROWS = 5  # of random input, on which each stored piece is checked
_EXPERT_WEIGHTS_AT_ONCE = 1 << 26  # each takes about 12 bytes meanwhile


class PieceWriter(Protocol):
    def write(self, name: str, piece: Piece, folder: Path) -> dict[str, Any]:
        """Store the piece under `folder`, and return its entry for the manifest."""


def check_piece(name: str, piece: Piece, stored: PieceFunction, tolerance: float) -> None:
    """Run a stored piece beside its float32 source, since misplaced weights raise no error."""
    source = piece.module()
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(_ROWS, width, generator=generator) for width in source.input_widths]
    for index, (expected, actual) in enumerate(zip(source(*inputs), stored(*inputs), strict=True)):
        # A layer passes its residual through, which would hide an error in what it adds.
        signal = expected - inputs[0] if index == 0 and piece.kind == "layer" else expected
        # Rounding can make a row choose another expert, but misplaced weights show in every row.
        over = 1 if piece.experts else None
        error = float(((actual - expected).norm(dim=over) / (signal.norm(dim=over) + 1e-4)).min())
        if not error <= tolerance:
            raise ModelError(
                f"the exported piece {name} differs from its source by {error:.1%}; "
                "the checkpoint may hold values that are not finite"
            )


def packed_tensors(piece: Piece, matrices: Mapping[str, PackedMatrix]) -> dict[str, Tensor]:
    """What is stored of a packed piece. The matrices keep the order in which they are read."""
    tensors = piece.gain_tensors()
    for name, matrix in matrices.items():
        tensors |= matrix.tensors(name)
    return tensors


def write_packed(
    piece: Piece,
    tensors: Mapping[str, Tensor],
    folder: Path,
    experts: Iterable[Sequence[PackedMatrix]] = (),
) -> dict[str, Any]:
    """`experts` gives the gate, up and down of each of the piece's, which is written at once."""
    streamed = expert_tensors(experts, piece.experts.is_mxfp4) if piece.experts else ()
    return packed_entry(piece, folder, chain(tensors.items(), streamed))


def rounded_experts(
    name: str, experts: LazyExperts | None, map_: Map = map
) -> Iterator[list[PackedMatrix]]:
    """Each in int8, unless it is MXFP4 and keeps its own values. Small ones go side by side."""
    if experts is None:
        return
    from kvrelay.export.mxfp4 import pack_mxfp4  # which loads kernels

    def rounded(number: int) -> list[PackedMatrix]:
        expert = experts.read(number)
        if not all(it.sum().isfinite() for each in expert for it in each if it is not None):
            raise ModelError(f"expert {number} of the piece {name} has values that are not finite")
        return list(map(pack_mxfp4 if experts.is_mxfp4 else packed_int8, expert))

    yield (packed := rounded(0))
    together = max(1, _EXPERT_WEIGHTS_AT_ONCE // sum(it.outputs * it.inputs for it in packed))
    for first in range(1, experts.count, together):
        yield from map_(rounded, range(first, min(first + together, experts.count)))


class Int8Writer:
    """Packs pieces for the native kernels, but lowers a vision tower's matmuls for XNNPACK."""

    def __init__(self, scheme: Int8Scheme, lowers_all: bool) -> None:
        self._scheme, self._lowers_all = scheme, lowers_all
        self._workspace = Workspace(run_in_turn, 1)

    def write(self, name: str, piece: Piece, folder: Path) -> dict[str, Any]:
        if self._lowers_all or is_tower_layer(piece.options):
            from kvrelay.export import xnnpack  # which takes seconds to import

            write = xnnpack.write_program if self._lowers_all else xnnpack.write_tower_layer
            entry, lowered = write(name, piece, self._scheme, folder)
            check_piece(name, piece, lowered, self._scheme.tolerance)
            return entry
        tensors = packed_tensors(piece, int8_matrices(self._scheme.tensors(piece)))
        # On many small tensors torch's own threads mostly spin, above all beside a busy server.
        with repeatable_threads() as map_:
            entry = write_packed(piece, tensors, folder, rounded_experts(name, piece.experts, map_))
            tensors = written_tensors(folder / PACKED_WEIGHTS, entry["tensors"])
            program = native_program(piece.kind, piece.options, tensors, self._workspace)
            check_piece(name, piece, program, self._scheme.tolerance)
        return entry


class FloatWriter:
    """Writes a safetensors file for each piece. If `exports`, also a program for each shape."""

    def __init__(self, scheme: FloatScheme, exports: bool) -> None:
        self._scheme, self._exports = scheme, exports
        self._graphs: Graphs = {}

    def write(self, name: str, piece: Piece, folder: Path) -> dict[str, Any]:
        tensors, weights = self._scheme.tensors(piece), f"{name}.safetensors"
        entry = {"kind": piece.kind, "options": piece.options, "weights": weights}
        if self._exports:
            module = Piece.from_tensors(piece.kind, tensors, piece.options).module()
            tensors, program = dict(sorted(module.state_dict().items())), _program_name(piece)
            if not (folder / program).exists():
                write_file(folder / program, _serialized(_export(module, tensors)))
            entry = {"program": program, "weights": weights, "arguments": list(tensors)}
        write_tensors(tensors, folder / weights)
        check_piece(name, piece, load_piece(folder, entry, self._graphs), self._scheme.tolerance)
        return entry


def _program_name(piece: Piece) -> str:
    shapes = {name: tuple(tensor.shape) for name, tensor in piece.tensors().items()}
    identity = json.dumps([piece.options, shapes], sort_keys=True)
    return f"{piece.kind}-{hashlib.sha256(identity.encode()).hexdigest()[:16]}.pt2"


def _export(module: TorchBlock, tensors: dict[str, Tensor]) -> ExportedProgram:
    def run(weights: list[Tensor], rows: list[Tensor]) -> tuple[Tensor, ...]:
        named = dict(zip(tensors, weights, strict=True))
        return torch.func.functional_call(module, named, tuple(rows))

    rows = [torch.ones(3, width) for width in module.input_widths]
    shapes = [None] * len(tensors), [{0: Dim("rows", min=1)}] * len(rows)
    program = torch.export.export(
        _Function(run), ([*tensors.values()], rows), dynamic_shapes=shapes
    )
    program.example_inputs = None  # or the first piece's weights would be saved with it
    return program


def _serialized(program: ExportedProgram) -> bytes:
    """In memory, because torch's own writer aborts the process when the disk is full."""
    buffer = io.BytesIO()
    torch.export.save(program, buffer)
    return buffer.getvalue()


class _Function(torch.nn.Module):
    """Hides the piece's module from export, which would store the parameters that it found."""

    def __init__(self, function: Callable[..., tuple[Tensor, ...]]) -> None:
        super().__init__()
        self._function = function

    def forward(self, weights: list[Tensor], rows: list[Tensor]) -> tuple[Tensor, ...]:
        return self._function(weights, rows)


def scheme_for(options: ExportOptions) -> Scheme:
    if options.backend == BackendName.EXECUTORCH:
        return Int8Scheme()
    return FloatScheme(DType(options.dtype or DType.FLOAT32))


def writer_for(options: ExportOptions, scheme: Scheme) -> PieceWriter:
    backend = options.backend
    if (backend == BackendName.EXECUTORCH) != isinstance(scheme, Int8Scheme):
        raise ModelError(f"the {backend} backend cannot run {scheme.name} weights")
    if isinstance(scheme, Int8Scheme):
        return Int8Writer(scheme, lowers_all=options.kernels == Kernels.XNNPACK)
    return FloatWriter(scheme, exports=backend == BackendName.EXPORTED)
