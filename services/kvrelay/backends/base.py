"""What the built-in backends share."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from kvrelay.core.bundle import TABLES, Bundle
from kvrelay.core.errors import ModelError
from kvrelay.core.stored_values import require
from kvrelay.kernels import cpu
from kvrelay.kernels.program import Program
from kvrelay.kernels.threads import ParallelFor, run_in_turn
from kvrelay.models.backend import PieceFunction
from kvrelay.models.decoder_parts import EMBEDDINGS
from kvrelay.models.encoders.shapes import encoder_tables
from kvrelay.models.families import family_named
from kvrelay.models.shapes import Shapes, Widths, fits, text_shapes

# Raise it with any change to a bit of what a bundle computes, or of how a token is sampled.
ROUNDING = 2


class BundleBackend(ABC):
    """A backend whose tables are mapped from the bundle. Subclasses say how a piece is run."""

    parallel_for: ParallelFor

    def __init__(self, bundle: Bundle, threads: int) -> None:
        self.bundle = bundle
        self.parallel_for = run_in_turn
        torch.set_num_threads(threads)
        with bundle.blaming("its config", ModelError, SafetensorError):
            self._shapes = self._expected_shapes()

    @property
    def numerics(self) -> str:
        return f"kernels-{ROUNDING}{'' if cpu.has_fma() else '-unfused'}"

    @abstractmethod
    def piece(self, name: str) -> PieceFunction: ...

    def table(self, name: str) -> torch.Tensor:
        """Kernels read some tables by address, so each must have the shape that the config says."""
        with self.bundle.blaming(f"the table {name}", SafetensorError):
            table, expected = self._stored_table(name), self._shapes.tables[name]
            require(
                fits(table.shape, expected), f"its shape is {[*table.shape]}, not {[*expected]}"
            )
            # An encoder hands its tables to NumPy and to its kernel as they are.
            is_exact = self.bundle.config.encoder and name != EMBEDDINGS
            types = (torch.float32,) if is_exact else (torch.float32, torch.float16)
            require(table.dtype in types, f"its type is {table.dtype}")
        return table

    def _checked(self, name: str, load: Callable[[dict[str, Any]], PieceFunction]) -> PieceFunction:
        """Load a piece from its entry, and see that it fits the token mixers on either side."""
        with self.bundle.blaming(f"the piece {name}", SafetensorError):
            entry, expected = self.bundle.pieces[name], self._shapes.pieces[name]
            experts = self._shapes.experts.get(name)
            stored = entry.get("options", {}).get("experts")
            require(stored == (experts and asdict(experts)), "its experts are not its config's")
            with self.bundle.reading(entry["weights"]):
                piece = load(entry)
            actual = _widths(piece, expected.inputs)
            require(actual == expected, f"it has {actual}, and its config calls for {expected}")
        return piece

    def _stored_table(self, name: str) -> torch.Tensor:
        # Mapped, so that only the rows in use are resident and workers on one host share them.
        with self.bundle.reading(TABLES) as path, safe_open(path, "pt") as file:
            return file.get_tensor(name)

    def _expected_shapes(self) -> Shapes:
        config = self.bundle.config
        shapes = text_shapes(config.text)
        if config.encoder:
            rows_of = lambda name: len(self._stored_table(name))  # noqa: E731
            shapes.tables |= encoder_tables(config.text, config.encoder, rows_of)
        elif config.vision:
            vision = family_named(config.family).vision
            assert vision, "its family has no vision tower"
            tower = vision.shapes(config)
            shapes.pieces |= tower.pieces
            shapes.tables |= tower.tables
        return shapes


def _widths(piece: PieceFunction, inputs: list[int]) -> Widths:
    """A piece that is not native checks its own inputs, so it is tried on one row."""
    if isinstance(piece, Program):
        return Widths(piece.input_widths, piece.output_widths)
    outputs = piece(*(torch.zeros(1, width, dtype=torch.float32) for width in inputs))
    are_rows = all(it.dtype is torch.float32 and it.shape[:-1] == (1,) for it in outputs)
    require(are_rows, "it does not give a float32 row for each row")
    return Widths(inputs, [each.shape[1] for each in outputs])
