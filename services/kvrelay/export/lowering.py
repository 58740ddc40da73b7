"""Lowers one shape of piece to an XNNPACK program whose weights are all kept outside it."""

import hashlib
import json
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import ExecutorchBackendConfig, to_edge_transform_and_lower
from executorch.exir.passes import MemoryPlanningPass
from executorch.exir.passes.external_constants_pass import (
    delegate_external_constants_pass_unlifted,
)
from torch.export import Dim, ExportedProgram

from kvrelay.core.errors import ModelError
from kvrelay.core.files import write_file, writing_to
from kvrelay.export.quantization import Int8Scheme
from kvrelay.models.pieces import Affine, Piece

_TAG = "weights"


def lower(piece: Piece, scheme: Int8Scheme, folder: Path) -> None:
    """Write program.pte, and keys.json with the source of each key that the program looks up.

    A source is the name of one of the piece's own tensors, or of a constant's file in `folder`.
    Gains are not listed: each one's key is its name.
    """
    module = _with_random_weights(piece).module()
    placeholders = {_digest(t.detach().numpy()): n for n, t in scheme.quantize(module).items()}
    gains = {f"b_{name}" for name in piece.gain_tensors()}  # as export names a buffer
    graph = _trace(module, module.input_widths, piece.max_rows).run_decompositions({}).module()
    delegate_external_constants_pass_unlifted(graph, lambda _: _TAG)
    traced = _trace(graph, module.input_widths, piece.max_rows)
    # XNNPACK may read past the end of a row, unless that is whole vectors, as a matmul's are.
    copies_inputs = piece.kind != "matmul"
    with writing_to(Path(tempfile.gettempdir())):  # where ExecuTorch serializes
        edge = to_edge_transform_and_lower(traced, partitioner=[XnnpackPartitioner()])
        program = edge.to_executorch(
            # XNNPACK is handed the gains by the program, which must then look them up itself.
            ExecutorchBackendConfig(
                external_constants=lambda n: _TAG if n.name in gains else None,
                memory_planning_pass=MemoryPlanningPass(alloc_graph_input=copies_inputs),
            )
        )
    write_file(folder / "program.pte", program.buffer)
    sources = _find_sources(program._named_data, placeholders, folder)
    write_file(folder / "keys.json", json.dumps(sources).encode())


def _trace(module: torch.nn.Module, widths: list[int], max_rows: int) -> ExportedProgram:
    """Capture a graph that takes any number of rows."""
    rows = Dim("rows", min=1, max=max_rows)
    example = tuple(torch.ones(3, width) for width in widths)
    shapes: Any = torch.export.ShapesCollection()
    for each in example:
        shapes[each] = {0: rows}
    return torch.export.export(module, example, dynamic_shapes=shapes)


def _digest(data: Any) -> bytes:
    return hashlib.sha256(data).digest()


def _with_random_weights(piece: Piece) -> Piece:
    """Keys are digests of contents, so no two placeholders may be alike."""
    generator = torch.Generator().manual_seed(0)

    def like(tensor: torch.Tensor) -> torch.Tensor:
        return torch.rand(tensor.shape, generator=generator).sub_(0.5)

    linears = {
        name: Affine(like(weight), None if bias is None else like(bias))
        for name, (weight, bias) in sorted(piece.linears.items())
    }
    gains = {name: like(gain) for name, gain in sorted(piece.gains.items())}
    return replace(piece, linears=linears, gains=gains)


def _find_sources(data: Any, placeholders: dict[bytes, str], folder: Path) -> dict[str, str]:
    """`placeholders` gives the name of each of the piece's tensors by its digest."""
    sources = {}
    for key, entry in sorted(data.external_data[_TAG].items()):
        content = data.buffers[entry.buffer_index]
        own = placeholders.get(_digest(content))
        sources[key] = own or f"{key}.bin"
        if not own:
            write_file(folder / sources[key], bytes(content))
    if missing := set(placeholders.values()) - set(sources.values()):
        raise ModelError(f"lowering left {', '.join(sorted(missing))} inside the program")
    return sources
