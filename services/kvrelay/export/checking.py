"""Holds a stored piece to its eager twin."""

import torch

from kvrelay.core.errors import ModelError
from kvrelay.models.backend import PieceFunction
from kvrelay.models.modules.base import Block
from kvrelay.models.pieces import Piece

_ROWS = 5


def check_piece(name: str, piece: Piece, stored: PieceFunction, tolerance: float) -> None:
    """A weight that stayed behind in a shared program raises nothing, so every piece is run."""
    twin = piece.module()
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(_ROWS, width, generator=generator) for width in twin.input_widths]
    for index, (expected, actual) in enumerate(zip(twin(*inputs), stored(*inputs), strict=True)):
        # A block passes its stream through, which would hide an error in what it adds.
        signal = expected - inputs[0] if index == 0 and isinstance(twin, Block) else expected
        error = float((actual - expected).norm() / (signal.norm() + 1e-4))
        if not error <= tolerance:
            raise ModelError(
                f"the exported piece {name} differs from its source by {error:.1%}; "
                "the checkpoint may hold values that are not finite"
            )
