"""Rounds a matrix so that its outputs change the least, which is GPTQ in its LDL form.

Inputs are rounded in turn, and each makes up for the errors of those before it, as far as it moves
together with them in the calibration text.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.backends.packed.matrix import GROUP, TILE, ZERO, Bytes, PackedMatrix, steps_and_bases
from kvrelay.export.calibration.grid_search import round_to_bytes, round_to_grids
from kvrelay.models.pieces import Affine

# Like `map`. No result may depend on how many threads it has, so tasks are of fixed sizes.
Map = Callable[..., Iterable[Any]]

_OUTPUTS_AT_ONCE = 256
_INPUTS_AT_ONCE = 8 * GROUP
_LEAST_DAMPING = 0.01
_DEVIATIONS = 3.3  # a row's bytes span this many of its standard deviations,
_OF_LARGEST = 0.9  # or this much of its largest weight


@dataclass(frozen=True)
class Feedback:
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
    def of(cls, moments: Tensor, tokens: int) -> "Feedback":
        """`moments` is the matrix of the inputs' second moments, over this many tokens."""
        moments = _damped(moments, tokens)
        if padding := -len(moments) % GROUP:
            moments = torch.block_diag(moments, torch.eye(padding) * moments.diagonal().min() / 1e6)
        # The largest inputs go first, when the most others are left to make up for them.
        sizes = moments.diagonal().view(-1, GROUP)
        groups = sizes.sum(1).argsort(descending=True, stable=True)
        places = sizes[groups].argsort(descending=True, stable=True)
        order = (groups[:, None] * GROUP + places).flatten()
        backwards = order.flip(0)
        moments = moments.index_select(0, backwards).index_select(1, backwards)
        shares = torch.linalg.cholesky(moments).T.flip(0, 1).contiguous()
        roots = shares.diagonal().clone()
        bands = shares.div_(roots[:, None]).split(GROUP)
        within = torch.stack([band[:, i * GROUP :][:, :GROUP] for i, band in enumerate(bands)])
        for band, own in zip(bands, within, strict=True):
            band.copy_(own.inverse() @ band)  # as if the group itself need not be rounded
        return cls(order, shares, within, roots.square().view(-1, GROUP))


def _damped(moments: Tensor, tokens: int) -> Tensor:
    """Other text goes in directions that this one did not, the more so the fewer its tokens."""
    damped = moments / moments.diagonal().mean().clamp(min=1e-30)
    damped.diagonal().add_(_LEAST_DAMPING + len(moments) / tokens)
    return damped


def rounded(linear: Affine, feedback: Feedback, bits: Bytes, map_: Map = map) -> PackedMatrix:
    """`bits` says for each tile of outputs whether it gets four or eight."""
    outputs, inputs = linear.weight.shape
    levels = np.empty((outputs, len(feedback.order)), np.uint8)
    grids = np.zeros((outputs, len(feedback.order) // GROUP), np.uint8)
    scale = torch.empty(outputs)
    order, kinds = feedback.order.numpy(), bits.repeat(TILE)[:outputs]
    back = order.argsort()

    def task(rows: Tensor) -> None:
        weight, at, kind = linear.weight[rows], rows.numpy(), int(kinds[rows[0]])
        scale[rows] = _scale(weight, kind)
        wanted = functional.pad(weight / scale[rows, None], (0, len(order) - inputs)) + ZERO
        own_levels, own_grids = _round_rows(wanted.T.contiguous()[order], feedback, kind)
        levels[at], grids[at] = own_levels[back].T, own_grids[back[::GROUP] // GROUP].T

    alike = (torch.from_numpy(np.flatnonzero(kinds == kind)) for kind in np.unique(kinds))
    list(map_(task, [part for rows in alike for part in rows.split(_OUTPUTS_AT_ONCE)]))
    return PackedMatrix.pack(levels[:, :inputs], grids, bits, scale, linear.bias)


def nearest_bytes(linear: Affine) -> PackedMatrix:
    """Eight bits, which need no calibration."""
    scale = _scale(linear.weight, 8)
    levels = (linear.weight / scale[:, None]).round_().add_(ZERO).to(torch.uint8).numpy()
    bits = np.full(-(-len(levels) // TILE), 8, np.uint8)
    return PackedMatrix.pack(levels, levels, bits, scale, linear.bias)


def _scale(weight: Tensor, bits: int) -> Tensor:
    low, high = weight.aminmax(dim=1)
    reach = torch.maximum(-low, high)
    if bits == 4:
        deviation = weight.norm(dim=1) / weight.shape[1] ** 0.5
        reach = torch.maximum(_DEVIATIONS * deviation, _OF_LARGEST * reach)
    return (reach / (ZERO - 1)).clamp(min=1e-20)


def _round_rows(weights: Tensor, feedback: Feedback, bits: int) -> tuple[Bytes, Bytes]:
    """Levels and grids for `weights`, which is [inputs, outputs] in bytes, and becomes errors."""
    shares, (inputs, outputs) = feedback.shares, weights.shape
    within, costs = feedback.within.numpy(), feedback.costs.numpy()
    levels = np.empty((inputs, outputs), np.uint8)
    grids = np.zeros((inputs // GROUP, outputs), np.uint8)
    for first in range(0, inputs, _INPUTS_AT_ONCE):
        owed = shares[first : first + _INPUTS_AT_ONCE, :first] @ weights[:first]
        for index, own in enumerate(owed.split(GROUP), first // GROUP):
            start = index * GROUP
            group = slice(start, start + GROUP)
            own.addmm_(shares[group, first:start], weights[first:start]).add_(weights[group])
            problem = own.numpy(), within[index], costs[index]
            if bits == 8:
                levels[group] = values = round_to_bytes(*problem)
            else:
                values = round_to_grids(*problem, grids[index])
                steps, bases = steps_and_bases(grids[index])
                levels[group] = (values - bases) / steps
            weights[group] -= torch.from_numpy(values)
    return levels, grids
