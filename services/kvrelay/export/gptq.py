"""GPTQ (Frantar et al. 2022) in its LDL form: rounds a matrix so that its outputs change least.

Inputs are rounded in turn, and each makes up for the errors of those before it, as far as it is
correlated with them in the calibration text. Each group of 32 inputs also searches for its best
scale and offset. Every innermost loop runs along the outputs, which lets it be vectorised.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numba import njit
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from kvrelay.export.threads import Map
from kvrelay.kernels.kernel_cache import kernel_cache
from kvrelay.kernels.packed import GROUP, NR, ZERO_POINT, Bytes, PackedMatrix, scales_and_offsets
from kvrelay.models.pieces import Affine

_OUTPUTS_AT_ONCE = 256
_INPUTS_AT_ONCE = 8 * GROUP
_LEAST_DAMPING = 0.01
_DEVIATIONS = 3.3  # a row's bytes span this many of its standard deviations,
_OF_LARGEST = 0.9  # or this much of its largest weight


@dataclass(frozen=True)
class ErrorFeedback:
    """Inputs are rounded in this `order`, which the other fields follow. Groups stay whole.

    Input j makes up for `shares[j, k]` of the error in each k of an earlier group, and for those
    in its own group by that group's matrix in `within`. What is left costs `costs[j]` times its
    square.
    """

    order: Tensor
    shares: Tensor
    within: Tensor
    costs: Tensor

    @classmethod
    def of(cls, hessian: Tensor, tokens: float) -> "ErrorFeedback":
        """`hessian` is X^T X for the inputs X, over this many tokens."""
        hessian = _damped(hessian, tokens)
        if padding := -len(hessian) % GROUP:
            hessian = torch.block_diag(hessian, torch.eye(padding) * hessian.diagonal().min() / 1e6)
        # The largest inputs go first, when the most others are left to make up for them.
        sizes = hessian.diagonal().view(-1, GROUP)
        groups = sizes.sum(1).argsort(descending=True, stable=True)
        places = sizes[groups].argsort(descending=True, stable=True)
        order = (groups[:, None] * GROUP + places).flatten()
        backwards = order.flip(0)
        hessian = hessian.index_select(0, backwards).index_select(1, backwards)
        shares = torch.linalg.cholesky(hessian).T.flip(0, 1).contiguous()
        roots = shares.diagonal().clone()
        bands = shares.div_(roots[:, None]).split(GROUP)
        within = torch.stack([band[:, i * GROUP :][:, :GROUP] for i, band in enumerate(bands)])
        for band, own in zip(bands, within, strict=True):
            band.copy_(own.inverse() @ band)  # as if the group itself need not be rounded
        return cls(order, shares, within, roots.square().view(-1, GROUP))


def _damped(hessian: Tensor, tokens: float) -> Tensor:
    """Add to the diagonal, for what other text may do. A shorter calibration text adds more."""
    damped = hessian / hessian.diagonal().mean().clamp(min=1e-30)
    damped.diagonal().add_(_LEAST_DAMPING + len(hessian) / tokens)
    return damped


def gptq(linear: Affine, feedback: ErrorFeedback, bits: Bytes, map_: Map = map) -> PackedMatrix:
    """`bits` says for each panel of outputs whether it gets four or eight. Takes float64 too."""
    outputs, inputs = linear.weight.shape
    codes = np.empty((outputs, len(feedback.order)), np.uint8)
    groups = np.zeros((outputs, len(feedback.order) // GROUP), np.uint8)
    scale = torch.empty(outputs)
    order, kinds = feedback.order.numpy(), bits.repeat(NR)[:outputs]
    back = order.argsort()

    def task(rows: Tensor) -> None:
        weight, at, kind = linear.weight[rows], rows.numpy(), int(kinds[rows[0]])
        scale[rows] = _scale(weight, kind).float()
        wanted = functional.pad(weight / scale[rows, None], (0, len(order) - inputs)) + ZERO_POINT
        own_codes, own_groups = _round_rows(wanted.T.contiguous()[order], feedback, kind)
        codes[at], groups[at] = own_codes[back].T, own_groups[back[::GROUP] // GROUP].T

    alike = (torch.from_numpy(np.flatnonzero(kinds == kind)) for kind in np.unique(kinds))
    list(map_(task, [part for rows in alike for part in rows.split(_OUTPUTS_AT_ONCE)]))
    return PackedMatrix.pack(codes[:, :inputs], groups, bits, scale, linear.bias)


def _scale(weight: Tensor, bits: int) -> Tensor:
    low, high = weight.aminmax(dim=1)
    reach = torch.maximum(-low, high)
    if bits == 4:
        deviation = weight.norm(dim=1) / weight.shape[1] ** 0.5
        reach = torch.maximum(_DEVIATIONS * deviation, _OF_LARGEST * reach)
    return (reach / (ZERO_POINT - 1)).clamp(min=1e-20)


def _round_rows(weights: Tensor, feedback: ErrorFeedback, bits: int) -> tuple[Bytes, Bytes]:
    """Codes and group parameters for `weights`: [inputs, outputs] in bytes, left as the errors."""
    shares, (inputs, outputs) = feedback.shares, weights.shape
    within, costs = feedback.within.numpy(), feedback.costs.numpy()
    codes = np.empty((inputs, outputs), np.uint8)
    groups = np.zeros((inputs // GROUP, outputs), np.uint8)
    for first in range(0, inputs, _INPUTS_AT_ONCE):
        owed = shares[first : first + _INPUTS_AT_ONCE, :first] @ weights[:first]
        for index, own in enumerate(owed.split(GROUP), first // GROUP):
            start = index * GROUP
            group = slice(start, start + GROUP)
            own.addmm_(shares[group, first:start], weights[first:start]).add_(weights[group])
            problem = own.numpy(), within[index], costs[index]
            if bits == 8:
                codes[group] = values = _round_to_bytes(*problem)
            else:
                values = _round_group(*problem, groups[index])
                steps, offsets = scales_and_offsets(groups[index])
                codes[group] = (values - offsets) / steps
            weights[group] -= torch.from_numpy(values)
    return codes, groups


Floats = NDArray[np.float32]

_STEPS = 4  # how many steps are tried, around the one that spans the group
_SLIDES = 5  # and for each, how many places around the group's middle
_SPANNED = 0.95  # the best step leaves a little of the group's range outside


def compiled(function: Callable[..., Any]) -> Any:
    native = njit(nogil=True, error_model="numpy", fastmath={"contract", "nnan", "nsz"})(function)
    native._cache = kernel_cache(function)
    return native


@compiled
def _round_group(
    wanted: Floats, feedback: Floats, costs: Floats, groups: NDArray[np.uint8]
) -> Floats:
    """Returns the bytes that stand for `wanted`, which is [GROUP, outputs], and fills in `groups`.

    Input j makes up for `feedback[j, k]` of the error in each earlier input k, and what is then
    left costs `costs[j]` times its square. Each trial of scale and offset is judged by that cost.
    """
    count = wanted.shape[1]
    low, high = wanted[0].copy(), wanted[0].copy()
    for j in range(1, GROUP):
        for i in range(count):
            low[i], high[i] = min(low[i], wanted[j, i]), max(high[i], wanted[j, i])
    step, slide, offset = np.empty_like(low), np.empty_like(low), np.empty_like(low)
    best_step, best_slide = np.ones_like(low), np.zeros_like(low)
    least, errors = np.full_like(low, np.inf), np.empty_like(wanted)
    for trial in range(_STEPS * _SLIDES):
        _place(trial, low, high, step, slide, offset)
        cost = _round(wanted, feedback, costs, step, offset, 15, errors)
        for i in range(count):
            if cost[i] < least[i]:
                least[i], best_step[i], best_slide[i] = cost[i], step[i], slide[i]
    for i in range(count):
        offset[i] = best_slide[i] * (17 - best_step[i])
        groups[i] = int(best_slide[i]) * 16 + int(best_step[i]) - 1
    _round(wanted, feedback, costs, best_step, offset, 15, errors)
    return np.rint(wanted - errors)


@compiled
def _round_to_bytes(wanted: Floats, feedback: Floats, costs: Floats) -> Floats:
    """`_round_group` for a panel of eight bits, which has no scale and offset to search for."""
    errors = np.empty_like(wanted)
    _round(wanted, feedback, costs, np.ones_like(wanted[0]), np.zeros_like(wanted[0]), 255, errors)
    return np.rint(wanted - errors)


@compiled
def _place(
    trial: int, low: Floats, high: Floats, step: Floats, slide: Floats, offset: Floats
) -> None:
    wider = np.float32(trial // _SLIDES - (_STEPS - 1) / 2)
    higher = np.float32(trial % _SLIDES - (_SLIDES - 1) / 2)
    for i in range(len(low)):
        spanning = min((high[i] - low[i]) * np.float32(_SPANNED / 15), np.float32(15))
        step[i] = _whole(spanning + wider, 1, 16)
        room = np.float32(17) - step[i]
        centred = (low[i] + high[i] - np.float32(15) * step[i]) * np.float32(0.5)
        # Groups with a large scale slide by little, so their trials are spread further.
        stride = max(np.float32(1), step[i] / (np.float32(4) * room))
        slide[i] = _whole(centred / room + higher * stride, 0, 15)
        offset[i] = slide[i] * room


@compiled
def _round(
    wanted: Floats,
    feedback: Floats,
    costs: Floats,
    step: Floats,
    offset: Floats,
    top: int,
    errors: Floats,
) -> Floats:
    """Each output's cost with codes 0 to `top`. Fills in `errors`."""
    count = len(step)
    cost, target, inverse = np.zeros_like(step), np.empty_like(step), np.float32(1) / step
    for j in range(GROUP):
        own, error, weight = wanted[j], errors[j], costs[j]
        for i in range(count):
            target[i] = own[i]
        for k in range(0, j - 3, 4):  # four at a time, since storing the sum is the slow part
            a, b, c, d = errors[k], errors[k + 1], errors[k + 2], errors[k + 3]
            p, q, r, s = feedback[j, k], feedback[j, k + 1], feedback[j, k + 2], feedback[j, k + 3]
            for i in range(count):
                target[i] = target[i] + p * a[i] + q * b[i] + r * c[i] + s * d[i]
        for k in range(j - j % 4, j):
            a, p = errors[k], feedback[j, k]
            for i in range(count):
                target[i] += p * a[i]
        for i in range(count):
            value = _whole((target[i] - offset[i]) * inverse[i], 0, top) * step[i] + offset[i]
            error[i] = own[i] - value
            cost[i] += weight * (target[i] - value) * (target[i] - value)
    return cost


@njit(inline="always")
def _whole(value: np.float32, least: int, most: int) -> np.float32:
    return min(max(np.rint(value), np.float32(least)), np.float32(most))
