"""Calibrated rounding, against a search of every grid and against plain rounding."""

import numpy as np
import pytest
import torch

from kvrelay.export.gptq import ErrorFeedback, gptq
from kvrelay.kernels.packed import GROUP, NR, ZERO_POINT, scales_and_offsets
from kvrelay.models.pieces import Affine

PLENTY = 10**6


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def panels(*bits):
    return np.array(bits, np.uint8)


def test_few_trials_come_close_to_the_best_of_all_grids():
    weight = normal(NR, 512)
    matrix = gptq(Affine(weight), ErrorFeedback.of(torch.eye(512), PLENTY), panels(4))
    steps, bases = (
        torch.tensor(each) for each in scales_and_offsets(np.arange(256, dtype=np.uint8))
    )
    groups = (weight / matrix.scale[:, None] + ZERO_POINT).view(-1, GROUP, 1)
    nearest = ((groups - bases) / steps).round().clamp(0, 15) * steps + bases
    least = (nearest - groups).square().sum(1).amin(1).sum()
    found = ((matrix.weight() - weight) / matrix.scale[:, None]).square().sum()
    assert 0.999 * least < found < 1.05 * least


@pytest.mark.parametrize("inputs", [72, 320])
def test_inputs_that_move_together_make_up_for_each_other(inputs):
    mixing = normal(inputs, inputs, seed=1) / torch.arange(1, inputs + 1)[:, None]
    seen, unseen = (normal(4000, inputs, seed=seed) @ mixing for seed in (2, 3))
    weight = normal(2 * NR + 5, inputs)

    def errors(moments):
        matrix = gptq(Affine(weight), ErrorFeedback.of(moments, len(seen)), panels(4, 8, 4))
        rows = (unseen @ (matrix.weight() - weight).T).square().mean(0)
        return torch.stack([each.mean() for each in rows.split(NR)])

    calibrated, plain = errors(seen.T @ seen), errors(torch.eye(inputs))
    assert (calibrated < plain / 3).all()
    assert calibrated[1] < calibrated[0] / 20


def test_rows_of_zeros_and_inputs_that_never_move_are_taken():
    weight = normal(NR, 64).index_fill(0, torch.tensor([3]), 0)
    stored = gptq(Affine(weight), ErrorFeedback.of(torch.zeros(64, 64), PLENTY), panels(4)).weight()
    assert stored[3].abs().max() < 1e-15
    assert (stored - weight).norm() < 0.1 * weight.norm()
