"""Pieces as plain PyTorch modules: the reference."""

from safetensors.torch import load_file

from kvrelay.backends.base import BundleBackend
from kvrelay.models.backend import PieceFunction
from kvrelay.models.pieces import Piece


class EagerBackend(BundleBackend):
    def piece(self, name: str) -> PieceFunction:
        entry = self.bundle.pieces[name]
        tensors = load_file(self.bundle.path / entry["weights"])
        return Piece.from_tensors(entry["kind"], tensors, entry["options"]).module()
