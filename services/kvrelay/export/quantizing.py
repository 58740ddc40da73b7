"""Rounds a piece's weights to int8, with one scale for each output channel."""

import torch

from kvrelay.models.pieces import Piece


def quantized_bytes(piece: Piece) -> dict[str, bytes]:
    """Each linear's `.weight` as int8, and its `.scale` and any `.bias` as float32."""
    tensors = piece.tensors()
    for name, linear in piece.linears.items():
        low, high = linear.weight.aminmax(dim=1)
        # XNNPACK refuses a scale of zero, which a row of zeros would give.
        scale = (torch.maximum(-low, high) / 127).clamp(min=1e-20)
        tensors[f"{name}.weight"] = (linear.weight / scale[:, None]).round_().to(torch.int8)
        tensors[f"{name}.scale"] = scale
    return {name: tensor.numpy().tobytes() for name, tensor in tensors.items()}
