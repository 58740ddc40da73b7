"""How a piece is stored for each backend."""

from pathlib import Path
from typing import Any, Protocol

import torch

from kvrelay.core.bundle import BackendName
from kvrelay.export.float_writers import EagerWriter, ExportedWriter
from kvrelay.export.options import DType, ExportOptions
from kvrelay.models.pieces import Piece


class PieceWriter(Protocol):
    quantization: str
    table_dtype: torch.dtype

    def write(self, name: str, piece: Piece, folder: Path) -> dict[str, Any]:
        """Store the piece under `folder`, and return its entry for the manifest."""


def writer_for(options: ExportOptions) -> PieceWriter:
    if options.backend == BackendName.EXECUTORCH:
        from kvrelay.export.executorch_writer import ExecuTorchWriter

        return ExecuTorchWriter()
    writer = ExportedWriter if options.backend == BackendName.EXPORTED else EagerWriter
    return writer(DType(options.dtype or DType.FLOAT32))
