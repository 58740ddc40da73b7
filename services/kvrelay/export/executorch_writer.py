"""Stores a piece as a shared ExecuTorch program and an int8 weights file of its own.

Lowering takes seconds for each program, so each shape of piece is lowered once, with
placeholder weights, and kept in the cache. A layer's real weights then take the placeholders' keys.
"""

import hashlib
import json
import shutil
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from executorch.exir._serialize.data_serializer import DataEntry, DataPayload
from executorch.extension.flat_tensor.serialize.serialize import FlatTensorSerializer

from kvrelay.backends.executorch import load_piece
from kvrelay.backends.executorch_runtime import start_threads
from kvrelay.core.cores import usable_cores
from kvrelay.export.bundle_cache import RECIPE_VERSION, cache_folder
from kvrelay.export.checking import check_piece
from kvrelay.export.quantizing import quantized_bytes
from kvrelay.models.pieces import Piece

_ALIGNMENT = 64


class ExecuTorchWriter:
    quantization = "int8-per-channel-dynamic"
    table_dtype = torch.float16

    def __init__(self) -> None:
        start_threads(usable_cores())

    def write(self, name: str, piece: Piece, folder: Path) -> dict[str, Any]:
        lowered = _lowered(piece)
        entry = {
            "program": f"{lowered.name}.pte",
            "weights": f"{name}.ptd",
            "max_rows": piece.max_rows,
            "input_widths": piece.module().input_widths,
        }
        shutil.copyfile(lowered / "program.pte", folder / f"{lowered.name}.pte")
        _write_weights(piece, lowered, folder / f"{name}.ptd")
        check_piece(name, piece, load_piece(folder, entry), tolerance=0.1)
        return entry


def _lowered(piece: Piece) -> Path:
    """The cache folder with the program for pieces of this shape."""
    shapes = sorted((name, tuple(tensor.shape)) for name, tensor in piece.tensors().items())
    identity = [RECIPE_VERSION, version("executorch"), piece.options, piece.max_rows, shapes]
    digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:16]
    folder = cache_folder() / "programs" / f"{piece.kind}-{digest}"
    if not folder.exists():
        from kvrelay.export.lowering import lower

        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            draft = Path(scratch) / "draft"
            draft.mkdir()
            lower(piece, draft)
            try:
                draft.rename(folder)
            except OSError:
                if not folder.exists():  # otherwise another export got there first
                    raise
    return folder


def _write_weights(piece: Piece, lowered: Path, path: Path) -> None:
    own = quantized_bytes(piece)
    sources: dict[str, str] = json.loads((lowered / "keys.json").read_text())
    buffers = [own.get(source) or (lowered / source).read_bytes() for source in sources.values()]
    entries = {key: DataEntry(index, _ALIGNMENT, None) for index, key in enumerate(sources)}
    with path.open("wb") as file:
        FlatTensorSerializer().serialize(DataPayload(buffers, entries)).write_to_file(file)
