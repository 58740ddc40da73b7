"""Rotates the residual stream as QuaRot does (Ashkboos et al. 2024), so that int8 is accurate.

The residual has a few outlier channels, which would take the whole range of an 8-bit row. A fixed
rotation spreads them over all channels. It is folded into the linear layers that write to the
residual, and its inverse into those that read it, so it costs nothing at run time. Vision towers
and Llama decoders are exported this way. Sums are taken in float64, so that exports on different
machines seldom differ in any bit.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvrelay.core.resources import usable_cores
from kvrelay.kernels.elementary import Doubles
from kvrelay.models.pieces import Affine

_VALUES_AT_ONCE = 1 << 16  # their float64 copies stay in the L2 cache
_ROW_BITS, _IMPULSE_SCALE = 21, 2.0**23  # the FFT's error is then under 0.05


def rotate(x: Tensor) -> Tensor:
    """Rotate the last dimension by a fixed orthogonal matrix.

    It is an all-pass filter whose impulse response is a chirp, so one channel is spread about
    evenly over all. It also keeps each row's mean, so it commutes with LayerNorm as with RMSNorm.
    """
    return _filter(x, partial(_convolved, response=_phases(x.shape[-1])))


def rotate_exactly(x: Tensor, *, back: bool = False) -> Tensor:
    """`rotate` or its inverse, with the same bits on every CPU, for use after export.

    An FFT's last bits depend on the CPU. So the rows and the impulse response are rounded to whole
    numbers, good to about 1e-6. Their convolution is whole too, and the FFT is well within a half
    of it.
    """
    width = x.shape[-1]
    impulse = np.rint(np.fft.irfft(_phases(width), width) * _IMPULSE_SCALE)
    response = np.fft.rfft(impulse).conj() if back else np.fft.rfft(impulse)

    def convolved(rows: Doubles) -> Doubles:
        units = np.ldexp(1.0, np.frexp(np.abs(rows).max(1, keepdims=True))[1] - _ROW_BITS)
        whole = np.rint(_convolved(np.rint(rows / units), response)) + 0.0  # and -0 becomes 0
        return whole * (units / _IMPULSE_SCALE)

    return _filter(x, convolved)


def _phases(width: int) -> NDArray[np.complex128]:
    frequencies = np.arange(width // 2 + 1)
    phases = np.exp(2j * np.pi * (frequencies**2 % width) / width)
    if width % 2 == 0:
        phases[-1] = 1  # the highest frequency of a real signal has no phase
    return phases


def _convolved(rows: Doubles, response: NDArray[np.complex128]) -> Doubles:
    spectrum = np.fft.rfft(rows)
    return np.fft.irfft(np.multiply(spectrum, response, spectrum), rows.shape[1])


def _filter(x: Tensor, change: Callable[[Doubles], Doubles]) -> Tensor:
    width = x.shape[-1]
    rows = x.reshape(-1, width).numpy()
    out = np.empty_like(rows, np.float32)  # transposed too, if x is
    step = max(_VALUES_AT_ONCE // width, 1)

    def filter_rows(start: int) -> None:
        out[start : start + step] = change(rows[start : start + step].astype(np.float64, order="C"))

    with ThreadPoolExecutor(usable_cores()) as pool:
        list(pool.map(filter_rows, range(0, len(rows), step)))
    return torch.from_numpy(out).reshape(x.shape)


def reading(linear: Affine, norm: Affine | None = None) -> Affine:
    """Fold `norm`'s weights into a linear layer, and make it read the rotated residual."""
    weight, bias = linear
    if norm is None:
        return Affine(rotate(weight), bias)
    if norm.bias is not None:
        shift = (weight.double() @ norm.bias.double()).float()
        bias = shift if bias is None else bias + shift
    return Affine(rotate(weight * norm.weight), bias)


def writing(linear: Affine, gain: float = 1.0) -> Affine:
    """Multiply a linear layer by `gain`, and make it write to the rotated residual."""
    weight, bias = linear.times(gain)
    return Affine(rotate(weight.T).T.contiguous(), None if bias is None else rotate(bias))
