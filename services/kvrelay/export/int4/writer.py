"""Stores a decoder's pieces in four bits, each calibrated on the quantized ones before it."""

import hashlib
import shutil
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
from llvmlite.binding import get_host_cpu_name
from numpy.typing import NDArray
from torch import Tensor

from kvrelay.backends.executorch_runtime import start_threads
from kvrelay.backends.packed import native_program
from kvrelay.core.bundle import PROMPT_FOLDER
from kvrelay.core.config import TextConfig, head_names
from kvrelay.core.errors import ModelError
from kvrelay.core.files import write_file, writing_to
from kvrelay.core.fingerprint import Fingerprint
from kvrelay.core.layers import AttentionLayer, DeltaNetLayer
from kvrelay.core.resources import usable_cores
from kvrelay.export.gptq import ErrorFeedback, gptq
from kvrelay.export.int4.activations import CalibrationActivations, hessians_of
from kvrelay.export.int4.windows import Window, windows_of
from kvrelay.export.tensor_files import Table
from kvrelay.export.threads import Map, repeatable_threads
from kvrelay.export.writers import PieceWriter, check_piece, packed_tensors, write_packed
from kvrelay.hub.bundle_cache import INT4_VERSION
from kvrelay.hub.options import Corpus, ExportOptions, ExportWarning
from kvrelay.kernels.packed import NR, Bytes, PackedMatrix
from kvrelay.kernels.program import Workspace
from kvrelay.models.decoder_parts import text_piece_names
from kvrelay.models.pieces import Affine, Piece
from kvrelay.prompt.prompter import Prompter


class SavedWork:
    """The pieces that a long export has finished, kept so that an interrupted one can resume.

    `inputs` is a digest of all that decides them. What other inputs left is deleted. A file is
    named after its checksum, so one that a crash cut short is never taken.
    """

    def __init__(self, folder: Path, inputs: str) -> None:
        self._folder = folder / inputs
        if not self._folder.is_dir():
            shutil.rmtree(folder, ignore_errors=True)

    def __len__(self) -> int:
        return sum(1 for _ in self._folder.glob("*"))

    def save(self, name: str, tensors: Mapping[str, Tensor]) -> None:
        data = safetensors.torch.save({key: each.contiguous() for key, each in tensors.items()})
        with writing_to(self._folder):
            self._folder.mkdir(parents=True, exist_ok=True)
        write_file(self._path(name, data), data)

    def restore(self, name: str) -> dict[str, Tensor] | None:
        for path in self._folder.glob(f"{name}-*"):
            if path == self._path(name, data := path.read_bytes()):
                return safetensors.torch.load(data)
            path.unlink()
        return None

    def _path(self, name: str, data: bytes) -> Path:
        return self._folder / f"{name}-{hashlib.sha256(data).hexdigest()}"


_LIKELIEST = 0.05  # of the vocabulary
_NEIGHBOURS = 15  # panels over which tokens are counted


class BitWidths:
    """Says which outputs of a decoder's matrices get eight bits, where the rest get four."""

    def __init__(self, config: TextConfig, windows: Sequence[Window]) -> None:
        self._config = config
        self._is_likely = _likeliest(config.vocab_size, windows)

    def of(self, piece: str, linear: str, outputs: int) -> Bytes:
        """The bits of each panel."""
        wide = np.zeros(-(-outputs // NR) * NR, np.bool_)
        if piece in (heads := head_names(self._config)):
            own = self._is_likely[heads.index(piece) * outputs :][:outputs]
            wide[: len(own)] = own
        elif linear in ("project", "next"):
            for part in self._wide_parts(int(piece.split(".")[1]) + (linear == "next")):
                wide[part] = True
        return np.where(wide.reshape(-1, NR).mean(1) >= 0.5, 8, 4).astype(np.uint8)

    def _wide_parts(self, index: int) -> list[slice]:
        """The sensitive parts of a token mixer's input, which are mostly in the early layers.

        In attention they are the values. In a DeltaNet they are the queries and keys, and the
        decays in every layer, since an error in a decay is repeated at every later token.
        """
        layer, is_early = self._config.layers[index], 2 * index < len(self._config.layers)
        end = layer.row_width
        if isinstance(layer, DeltaNetLayer):
            rates = slice(layer.channels + layer.result_width, end)
            return [slice(layer.channels - layer.result_width), rates] if is_early else [rates]
        if isinstance(layer, AttentionLayer) and is_early and layer.kv_from is None:
            return [slice(end - layer.heads.kv * layer.heads.size, end)]
        return []


def _likeliest(vocab_size: int, windows: Sequence[Window]) -> NDArray[np.bool_]:
    """Mark the tokens whose rows of the output head get eight bits.

    An error in a logit matters as much as its token is likely, and likely tokens have nearby ids.
    So a panel is ranked by how many distinct tokens of the text lie in it and its neighbours.
    """
    panels = -(-vocab_size // NR)
    seen = np.bincount(np.unique(np.concatenate(windows)) // NR, minlength=panels)
    around = np.convolve(seen, np.ones(_NEIGHBOURS, np.int64))[_NEIGHBOURS // 2 :][:panels]
    chosen = np.zeros(panels, np.bool_)
    chosen[np.argsort(-around, kind="stable")[: round(panels * _LIKELIEST)]] = True
    return chosen.repeat(NR)[:vocab_size]


_TOLERANCE = 0.1  # for quantizing the activations: the reference has the stored weights


class Int4Writer:
    """Takes the pieces in order. Those that only images reach go to the writer of `others`.

    `tables` may grow, and holds a piece's own by the time that it is written.
    """

    def __init__(
        self,
        config: TextConfig,
        windows: Sequence[Window],
        tables: Mapping[str, Table],
        saved: SavedWork,
        others: PieceWriter,
        map_: Map,
    ) -> None:
        self._config, self._windows, self._tables = config, windows, tables
        self._saved, self._others, self._map = saved, others, map_
        self._workspace = Workspace(start_threads(usable_cores()), usable_cores())
        self._widths = BitWidths(config, windows)

    @cached_property
    def _activations(self) -> CalibrationActivations:
        return CalibrationActivations(
            self._config, self._windows, self._tables, self._workspace.parallel_for
        )

    def write(self, name: str, piece: Piece, folder: Path) -> dict[str, Any]:
        if name not in text_piece_names(self._config):
            return self._others.write(name, piece, folder)
        program = partial(native_program, piece.kind, piece.options, workspace=self._workspace)
        if (tensors := self._saved.restore(name)) is None:
            matrices = self._calibrated(name, piece)
            tensors = packed_tensors(piece, matrices)
            linears = {key: Affine(each.weight(), each.bias) for key, each in matrices.items()}
            check_piece(name, replace(piece, linears=linears), program(tensors), _TOLERANCE)
            self._saved.save(name, tensors)
        else:  # a safetensors file keeps no order
            matrices = {key: PackedMatrix.from_tensors(key, tensors) for key in piece.linears}
            tensors = packed_tensors(piece, matrices)
        if name not in head_names(self._config):
            self._activations.advance(program(tensors))
        return write_packed(piece, tensors, folder)

    def _calibrated(self, name: str, piece: Piece) -> dict[str, PackedMatrix]:
        _require_finite(name, piece.tensors())
        is_head = name in head_names(self._config)
        hessians, sources = hessians_of(piece, self._activations, self._workspace, is_head)
        _require_finite(name, hessians)
        factored = partial(ErrorFeedback.of, tokens=sum(map(len, self._windows)))
        feedbacks = dict(zip(hessians, self._map(factored, hessians.values()), strict=True))
        matrices = {}
        for linear, weights in piece.linears.items():
            feedback = feedbacks[sources[linear]]
            bits = self._widths.of(name, linear, len(weights.weight))
            matrices[linear] = gptq(weights, feedback, bits, self._map)
        return matrices


def _require_finite(name: str, tensors: Mapping[str, Tensor]) -> None:
    if not all(each.sum().isfinite() for each in tensors.values()):
        raise ModelError(
            f"the piece {name} cannot be calibrated: the checkpoint holds or gives values that "
            "are not finite"
        )


_COMPUTED_BY = ("kvrelay", "torch", "numba", "numpy")


@contextmanager
def int4_writer(
    config: TextConfig,
    options: ExportOptions,
    source: Fingerprint,
    folder: Path,
    saved: Path,
    tables: Mapping[str, Table],
    others: PieceWriter,
) -> Iterator[PieceWriter]:
    """`folder` has its prompt folder already. Finished pieces are also kept under `saved`."""
    prompter = Prompter(
        folder / PROMPT_FOLDER, context=config.context, vocab_size=config.vocab_size
    )
    windows = windows_of(Corpus.read(options.calibration), prompter)
    machine = get_host_cpu_name(), *map(version, _COMPUTED_BY)
    inputs = repr((INT4_VERSION, source, config, windows, machine))
    work = SavedWork(saved, hashlib.sha256(inputs.encode()).hexdigest()[:32])
    if count := len(work):
        message = f"Resuming an interrupted export, of which {count} parts were saved"
        warnings.warn(message, ExportWarning, stacklevel=1)
    with repeatable_threads() as map_:
        yield Int4Writer(config, windows, tables, work, others, map_)
