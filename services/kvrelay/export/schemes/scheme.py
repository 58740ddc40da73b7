"""What the exporter needs from a quantization scheme."""

from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from kvrelay.models.modules.base import PieceModule
from kvrelay.models.pieces import Piece


class Scheme(Protocol):
    @property
    def name(self) -> str:
        """Says all that decides the stored numbers. Fingerprints and cached programs go by it."""

    @property
    def table_dtype(self) -> torch.dtype:
        """The type of what is looked up and not multiplied by."""

    @property
    def tolerance(self) -> float:
        """The relative error that a stored piece may have against its eager twin."""

    def tensors(self, piece: Piece) -> dict[str, Tensor]:
        """What is stored of the piece's linear layers, and its gains as they are."""


@runtime_checkable
class LoweredScheme(Scheme, Protocol):
    """A scheme whose products run inside an ExecuTorch program."""

    def quantize(self, module: PieceModule) -> dict[str, Tensor]:
        """Make the module ready to lower. Returns its new tensors, named as `tensors` does."""
