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

import torch
from executorch.exir._serialize.data_serializer import DataEntry, DataPayload
from executorch.exir.scalar_type import ScalarType
from executorch.exir.tensor_layout import TensorLayout
from executorch.extension.flat_tensor.serialize.serialize import FlatTensorSerializer
from torch import Tensor
from torch.nn import functional

from kvrelay.backends.executorch import answer_digest, load_program
from kvrelay.backends.executorch_runtime import start_threads
from kvrelay.backends.packed import lending_program, packed_entry
from kvrelay.core.cache_folder import cache_folder
from kvrelay.core.files import write_file, writing_to
from kvrelay.core.resources import usable_cores
from kvrelay.export.quantization import Int8Scheme
from kvrelay.hub.bundle_cache import RECIPE_VERSION, lock_for, why_unwritable
from kvrelay.kernels.lent import trial_rows
from kvrelay.kernels.packed import padded
from kvrelay.kernels.program import Workspace
from kvrelay.kernels.threads import run_in_turn
from kvrelay.models.backend import PieceFunction
from kvrelay.models.pieces import Affine, Piece

_ALIGNMENT = 64
_MATMUL_ROWS = 256  # in one call, which pays for the Python between a tower's programs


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


def write_tower_layer(
    name: str, piece: Piece, scheme: Int8Scheme, folder: Path
) -> tuple[dict[str, Any], PieceFunction]:
    """The same, for a piece of which only the matmuls are programs: see `kernels/lent.py`."""
    tensors, entries, matmuls = piece.gain_tensors(), {}, {}
    for linear, alone in matmuls_of(piece).items():
        weight, bias = piece.linears[linear]
        tensors[f"{linear}.bias"] = torch.zeros(len(weight)) if bias is None else bias
        tensors[f"{linear}.inputs"] = torch.tensor(weight.shape[1])
        entries[linear], run = write_program(f"{name}.{linear}", alone, scheme, folder)
        entries[linear]["answer"] = _exact_answer(scheme.tensors(alone))
        matmuls[linear] = run, alone.max_rows
    entry = packed_entry(piece, folder, tensors.items()) | {"matmuls": entries}
    return entry, lending_program(entry, tensors, matmuls, Workspace(run_in_turn, 1))


def matmuls_of(piece: Piece) -> dict[str, Piece]:
    """Each linear layer as a piece of its own, with no bias, padded as native rows are."""

    def alone(weight: Tensor) -> Piece:
        outputs, inputs = (padded(size) - size for size in weight.shape)
        linear = Affine(functional.pad(weight, (0, inputs, 0, outputs)))
        return Piece("matmul", {"project": linear}, max_rows=_MATMUL_ROWS)

    return {name: alone(linear.weight) for name, linear in piece.linears.items()}


def _exact_answer(tensors: dict[str, Tensor]) -> str:
    """What a matmul must give for the trial rows. float64 holds all of these sums exactly."""
    weight = tensors["project.weight"].double()
    sums = torch.from_numpy(trial_rows(weight.shape[1])).double() @ weight.T
    return answer_digest(sums.float() * tensors["project.scale"])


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
