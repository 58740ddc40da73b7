"""Stores a decoder's pieces in four bits, each calibrated on the quantized ones before it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from kvrelay.backends.executorch_runtime import start_threads
from kvrelay.backends.packed import append_tensors, native_program, written_tensors
from kvrelay.core.bundle import PACKED_WEIGHTS, PROMPT_FOLDER
from kvrelay.core.config import TextConfig, head_names
from kvrelay.core.layers import AttentionLayer, DeltaNetLayer
from kvrelay.core.resources import usable_cores
from kvrelay.export.gptq import ErrorFeedback, gptq
from kvrelay.export.int4.activations import CalibrationActivations
from kvrelay.export.int4.experts import ExpertCalibration
from kvrelay.export.int4.hessians import hessians_of, require_finite
from kvrelay.export.int4.windows import Window, windows_of
from kvrelay.export.tensor_files import Table
from kvrelay.export.threads import Map, repeatable_threads
from kvrelay.export.writers import PieceWriter, check_piece, packed_tensors, write_packed
from kvrelay.hub.options import Corpus, ExportOptions
from kvrelay.kernels.packed import NR, Bytes, PackedMatrix
from kvrelay.kernels.program import Program, Workspace
from kvrelay.models.decoder_parts import text_piece_names
from kvrelay.models.pieces import Affine, Piece
from kvrelay.prompt.prompter import Prompter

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
_EXPERT_TOLERANCE = 0.4  # but not those of the experts, whose four bits give them about 0.2


class Int4Writer:
    """Takes the pieces in order. Those that only images reach go to the writer of `others`.

    `tables` may grow, and holds a piece's own by the time that it is written. `finished` has the
    entries of the pieces that an interrupted export stored, through which the text is run again.
    """

    def __init__(
        self,
        config: TextConfig,
        windows: Sequence[Window],
        tables: Mapping[str, Table],
        finished: Mapping[str, dict[str, Any]],
        others: PieceWriter,
        map_: Map,
    ) -> None:
        self._config, self._windows, self._tables = config, windows, tables
        self._others, self._map = others, map_
        layers = set(text_piece_names(config)) - set(head_names(config))
        self._to_replay = [entry for name, entry in finished.items() if name in layers]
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
        while self._to_replay:
            self._activations.advance(self._program(self._to_replay.pop(0), folder))
        require_finite(name, piece.tensors().values())
        # The experts go first, since what follows them is calibrated on their results.
        entry, expert_results = self._write_experts(name, piece, folder)
        matrices = self._calibrated(name, piece, expert_results)
        tensors = packed_tensors(piece, matrices)
        entry["tensors"] |= append_tensors(folder / PACKED_WEIGHTS, tensors.items())
        del expert_results
        linears = {key: Affine(each.weight(), each.bias) for key, each in matrices.items()}
        program = self._program(entry, folder)
        tolerance = _EXPERT_TOLERANCE if piece.experts else _TOLERANCE
        check_piece(name, replace(piece, linears=linears), program, tolerance)
        if name not in head_names(self._config):
            self._activations.advance(program)
        return entry

    def _program(self, entry: dict[str, Any], folder: Path) -> Program:
        tensors = written_tensors(folder / PACKED_WEIGHTS, entry["tensors"])
        return native_program(entry["kind"], entry["options"], tensors, self._workspace)

    def _write_experts(
        self, name: str, piece: Piece, folder: Path
    ) -> tuple[dict[str, Any], Sequence[Tensor]]:
        """The piece's entry so far, and what any experts give for each batch of the text."""
        if piece.experts is None:
            return write_packed(piece, {}, folder), ()
        experts = ExpertCalibration(name, piece, self._activations, self._workspace, self._map)
        return write_packed(piece, {}, folder, experts.rounded()), experts.results

    def _calibrated(
        self, name: str, piece: Piece, expert_results: Sequence[Tensor]
    ) -> dict[str, PackedMatrix]:
        is_head = name in head_names(self._config)
        hessians, sources = hessians_of(
            piece, self._activations, self._workspace, is_head, expert_results
        )
        require_finite(name, hessians.values())
        factored = partial(ErrorFeedback.of, tokens=sum(map(len, self._windows)))
        feedbacks = dict(zip(hessians, self._map(factored, hessians.values()), strict=True))
        matrices = {}
        for linear, weights in piece.linears.items():
            feedback = feedbacks[sources[linear]]
            bits = self._widths.of(name, linear, len(weights.weight))
            matrices[linear] = gptq(weights, feedback, bits, self._map)
        return matrices


@contextmanager
def int4_writer(
    config: TextConfig,
    options: ExportOptions,
    folder: Path,
    tables: Mapping[str, Table],
    finished: Mapping[str, dict[str, Any]],
    others: PieceWriter,
) -> Iterator[PieceWriter]:
    """`folder` has its prompt folder already."""
    prompter = Prompter(
        folder / PROMPT_FOLDER, context=config.context, vocab_size=config.vocab_size
    )
    windows = windows_of(Corpus.read(options.calibration), prompter)
    with repeatable_threads() as map_:
        yield Int4Writer(config, windows, tables, finished, others, map_)
