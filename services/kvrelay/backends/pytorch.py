"""The floating-point backends: eager runs PyTorch modules, and exported runs ExportedPrograms."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from kvrelay.backends.base import BundleBackend
from kvrelay.core.bundle import Bundle
from kvrelay.kernels import cpu
from kvrelay.kernels.low_rank import Terms
from kvrelay.models.backend import PieceFunction
from kvrelay.models.pieces import Piece
from kvrelay.models.torch_block import AdaptedBlock

Graphs = dict[Path, torch.fx.GraphModule]


class PyTorchBackend(BundleBackend):
    def __init__(self, bundle: Bundle, threads: int) -> None:
        super().__init__(bundle, threads)
        self._graphs: Graphs = {}

    @property
    def numerics(self) -> str:
        """torch and its BLAS choose their code by the CPU."""
        code = torch.__version__.partition("+")[0], torch.backends.cpu.get_cpu_capability().lower()
        return f"{super().numerics} torch-{'-'.join(code)} {cpu.host_type()}"

    def piece(self, name: str) -> PieceFunction:
        return self._checked(name, lambda entry: load_piece(self.bundle.path, entry, self._graphs))

    def adapted_piece(self, name: str, terms: Terms) -> PieceFunction:
        def load(entry: dict[str, Any]) -> PieceFunction:
            tensors = load_file(self.bundle.path / entry["weights"])
            piece = Piece.from_tensors(entry["kind"], tensors, entry["options"])
            return AdaptedBlock(terms, *piece.block_arguments())

        return self._checked(name, load)


def load_piece(folder: Path, entry: dict[str, Any], graphs: Graphs) -> PieceFunction:
    """An ExportedProgram takes a piece's weights and then its rows.

    So pieces of one shape share a program, which is loaded once and kept in `graphs`.
    """
    tensors = load_file(folder / entry["weights"])
    if "program" not in entry:
        return Piece.from_tensors(entry["kind"], tensors, entry["options"]).module()
    if (path := folder / entry["program"]) not in graphs:
        # The bare graph: `module()` would check every weight's shape again on each call.
        graphs[path] = torch.export.load(path).graph_module
    graph, weights = graphs[path], [tensors[name] for name in entry["arguments"]]
    return lambda *rows: graph(*weights, *rows)
