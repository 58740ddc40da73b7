"""Pieces as plain PyTorch modules: the reference."""

from pathlib import Path
from typing import Any

from safetensors.torch import load_file

from kvrelay.backends.base import BundleBackend
from kvrelay.models.backend import PieceFunction
from kvrelay.models.pieces import Piece


class EagerBackend(BundleBackend):
    def piece(self, name: str) -> PieceFunction:
        return load_piece(self.bundle.path, self.bundle.pieces[name])


def load_piece(folder: Path, entry: dict[str, Any]) -> PieceFunction:
    tensors = load_file(folder / entry["weights"])
    return Piece.from_tensors(entry["kind"], tensors, entry["options"]).module()
