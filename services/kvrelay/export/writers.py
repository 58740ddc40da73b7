"""How a piece is stored for each backend."""

from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors.torch import save_file

from kvrelay.core.bundle import BackendName
from kvrelay.core.cache import ExportOptions
from kvrelay.models.pieces import Piece


class PieceWriter(Protocol):
    quantization: str
    table_dtype: torch.dtype

    def write(self, name: str, piece: Piece, folder: Path) -> dict[str, Any]:
        """Store the piece under `folder`, and return its entry for the manifest."""


class EagerWriter:
    quantization = "float32"
    table_dtype = torch.float32

    def write(self, name: str, piece: Piece, folder: Path) -> dict[str, Any]:
        weights = f"{name}.safetensors"
        save_file(piece.tensors(), folder / weights)
        return {"kind": piece.kind, "options": piece.options, "weights": weights}


def writer_for(options: ExportOptions) -> PieceWriter:
    if options.backend is BackendName.EXECUTORCH:
        from kvrelay.export.executorch_writer import ExecuTorchWriter

        return ExecuTorchWriter()
    return EagerWriter()
