"""The steps of a CLIP-style tower that lie outside its layers.

Such a tower puts a class token before each tile's patches, and applies LayerNorm to the stream
itself. That norm's weights have no linear layer to be folded into, so they are kept as a table.
"""

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.core.config import VisionConfig
from kvrelay.models.checkpoints.checkpoint import Checkpoint
from kvrelay.models.folding import rotate
from kvrelay.models.pieces import Affine, Piece


def patch_piece(checkpoint: Checkpoint, name: str, config: VisionConfig) -> Piece:
    """The patch convolution as a linear layer. Its output is not rotated: a norm comes first."""
    size = config.patch_size
    weight, bias = checkpoint.affine(name, config.hidden_size, 3, size, size)
    linear = Affine(weight.flatten(1), torch.zeros(len(weight)) if bias is None else bias)
    return Piece("projection", {"project": linear})


def with_class_row(patch_rows: Tensor) -> Tensor:
    """Make room for the class token, whose embedding is part of the first position's."""
    return functional.pad(patch_rows, (0, 0, 1, 0))


def norm_table(checkpoint: Checkpoint, name: str, config: VisionConfig) -> Tensor:
    parts = ("weight", "bias")
    return torch.stack([checkpoint.tensor(f"{name}.{part}", config.hidden_size) for part in parts])


def normalised(x: Tensor, table: Tensor, eps: float, shift: Tensor | float = 0.0) -> Tensor:
    """The rotated stream, from LayerNorm of an unrotated one plus `shift`."""
    weight, bias = table.float()
    return rotate(functional.layer_norm(x, weight.shape, weight, bias, eps) + shift)
