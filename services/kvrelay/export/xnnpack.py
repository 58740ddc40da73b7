"""Stores a piece as an ExecuTorch program for XNNPACK, with a weights file of its own.

Lowering takes seconds, so each shape of piece is lowered once, with placeholder weights, and kept
in the cache. Every layer of that shape shares the program. Its weights take the placeholders' keys.
"""

import hashlib
import json
import os
import tempfile
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from executorch.exir._serialize.data_serializer import DataEntry, DataPayload
from executorch.exir.scalar_type import ScalarType
from executorch.exir.tensor_layout import TensorLayout
from executorch.extension.flat_tensor.serialize.serialize import FlatTensorSerializer

from kvrelay.backends.executorch import load_program
from kvrelay.backends.executorch_runtime import start_threads
from kvrelay.core.cache_folder import cache_folder
from kvrelay.core.files import write_file, writing_to
from kvrelay.core.resources import usable_cores
from kvrelay.export.quantization import Int8Scheme
from kvrelay.hub.bundle_cache import RECIPE_VERSION, lock_for, why_unwritable
from kvrelay.models.backend import PieceFunction
from kvrelay.models.pieces import Piece

_ALIGNMENT = 64


def program_folder(piece: Piece, scheme: Int8Scheme) -> Path:
    """Named after all that the program depends on, which its weights' values are not."""
    shapes = sorted((name, tuple(tensor.shape)) for name, tensor in piece.tensors().items())
    identity = [RECIPE_VERSION, version("executorch"), scheme.name]
    text = json.dumps([*identity, piece.options, piece.max_rows, shapes], sort_keys=True)
    digest = hashlib.sha256(text.encode()).hexdigest()[:16]
    return cache_folder() / "programs" / f"{piece.kind}-{digest}"


def lowered_program(piece: Piece, scheme: Int8Scheme) -> Path:
    """The folder that `lower` wrote for pieces like this one. Exports wait for each other's."""
    folder = program_folder(piece, scheme)
    if os.path.exists(folder):  # noqa: PTH110  (Path.exists raises if it may not look)
        return folder
    if why_unwritable(folder.parent):
        folder = Path(_own_programs().name) / folder.name
    from kvrelay.export.lowering import lower

    with lock_for(folder), tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        if not folder.exists():
            draft = Path(scratch) / "draft"
            draft.mkdir()
            lower(piece, scheme, draft)
            draft.rename(folder)
    return folder


@cache
def _own_programs() -> tempfile.TemporaryDirectory[str]:
    """In place of a cache that is read-only. It is deleted when this process exits."""
    return tempfile.TemporaryDirectory(prefix="kvrelay-programs-")


def write_program(
    name: str, piece: Piece, scheme: Int8Scheme, folder: Path
) -> tuple[dict[str, Any], PieceFunction]:
    """Returns the piece's entry for the manifest, and the piece as ExecuTorch loads it."""
    lowered = lowered_program(piece, scheme)
    program, weights = f"{lowered.name}.pte", f"{name}.ptd"
    if not (folder / program).exists():
        write_file(folder / program, (lowered / "program.pte").read_bytes())
    write_weights(piece, scheme, lowered, folder / weights)
    entry: dict[str, Any] = {"program": program, "weights": weights, "max_rows": piece.max_rows}
    entry["input_widths"] = piece.module().input_widths
    shapes = {key: [*tensor.shape] for key, tensor in piece.tensors().items()}
    entry["description"] = {"kind": piece.kind, "options": piece.options, "shapes": shapes}
    start_threads(usable_cores())
    return entry, load_program(folder / program, folder, entry)


def write_weights(piece: Piece, scheme: Int8Scheme, lowered: Path, path: Path) -> None:
    tensors, gains = scheme.tensors(piece), dict(sorted(piece.gain_tensors().items()))
    own = {name: tensor.numpy().tobytes() for name, tensor in tensors.items()}
    sources: dict[str, str] = json.loads((lowered / "keys.json").read_text())
    buffers = [own.get(source) or (lowered / source).read_bytes() for source in sources.values()]
    entries = {key: DataEntry(index, _ALIGNMENT, None) for index, key in enumerate(sources)}
    for name, gain in gains.items():
        layout = TensorLayout(ScalarType.FLOAT, list(gain.shape), [0])
        entries[name] = DataEntry(len(buffers), _ALIGNMENT, layout)
        buffers.append(own[name])
    with writing_to(path), path.open("wb") as file:
        FlatTensorSerializer().serialize(DataPayload(buffers, entries)).write_to_file(file)
