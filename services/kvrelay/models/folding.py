"""Rewrites of weights that leave a model's function unchanged and make int8 accurate.

The residual stream has a few huge channels, which would take the whole range of an 8-bit row.
So pieces work on a rotated stream: layers that write to it are followed by the rotation, and
layers that read from it are preceded by its inverse. Both are folded in and cost nothing at run
time. Sums are taken in float64, so that exports on different machines give the same weights.
"""

import numpy as np
import torch
from torch import Tensor

from kvrelay.models.modules.base import mixer_for
from kvrelay.models.modules.rotated import MIX_WIDTH
from kvrelay.models.pieces import Affine

_ROWS_AT_ONCE = 2048  # bounds the float64 copies of a large matrix


def rotate(x: Tensor) -> Tensor:
    """Rotate the last dimension by a fixed orthogonal matrix.

    It is an all-pass filter whose impulse response is a chirp, so one channel is spread about
    evenly over all. It also keeps each row's mean, so it commutes with LayerNorm as with RMSNorm.
    """
    return _filter(x, 1)


def unrotate(x: Tensor) -> Tensor:
    return _filter(x, -1)


def _filter(x: Tensor, direction: int) -> Tensor:
    width = x.shape[-1]
    frequencies = np.arange(width // 2 + 1)
    phases = np.exp(direction * 2j * np.pi * (frequencies**2 % width) / width)
    if width % 2 == 0:
        phases[-1] = 1  # the highest frequency of a real signal has no phase
    rows = x.reshape(-1, width)
    out = torch.empty(rows.shape)
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        part = slice(start, start + _ROWS_AT_ONCE)
        spectrum = np.fft.rfft(rows[part].contiguous().double().numpy())
        out[part] = torch.from_numpy(np.fft.irfft(spectrum * phases, width))
    return out.view(x.shape)


def reading(linear: Affine, norm: Affine | None = None) -> Affine:
    """`linear` after `norm`'s weights, taking the rotated stream."""
    weight, bias = linear
    if norm is None:
        return Affine(rotate(weight), bias)
    if norm.bias is not None:
        shift = (weight.double() @ norm.bias.double()).float()
        bias = shift if bias is None else bias + shift
    return Affine(rotate(weight * norm.weight), bias)


def writing(linear: Affine, gain: float = 1.0) -> Affine:
    """`linear` times `gain`, giving the rotated stream."""
    weight, bias = linear.times(gain)
    return Affine(rotate(weight.T).T.contiguous(), None if bias is None else rotate(bias))


def stacked(*linears: Affine) -> Affine:
    """Linear layers with one input as one layer, their outputs side by side."""
    weight = torch.cat([linear.weight for linear in linears])
    if all(linear.bias is None for linear in linears):
        return Affine(weight)
    biases = [torch.zeros(len(w)) if b is None else b for w, b in linears]
    return Affine(weight, torch.cat(biases))


def widened(linear: Affine, outputs: int) -> Affine:
    """With further outputs that are zero."""
    missing, inputs = outputs - len(linear.weight), linear.weight.shape[1]
    return stacked(linear, Affine(torch.zeros(missing, inputs))) if missing else linear


def balanced_mlp(gate: Tensor, up: Tensor, down: Tensor) -> tuple[Tensor, Tensor]:
    """New `up` and `down` weights for a GatedBlock, which mixes channels between the two.

    An inner channel tends to be as large as its gate and up rows. Moving half of that size, on
    a log scale, into `down` evens out both the activations and the weights, with no calibration.
    """
    sizes = gate.double().norm(dim=1) * up.double().norm(dim=1)
    scale = (down.double().norm(dim=0) / sizes).sqrt().nan_to_num(1.0, 1.0)
    scale = (scale / scale.median().clamp(min=1e-30)).clamp(1 / 64, 64).float()
    mixer = mixer_for(down.shape[1], MIX_WIDTH).double()
    mixed = (down / scale).double().view(-1, len(mixer)) @ mixer
    return up * scale[:, None], mixed.view(down.shape).float()
