"""The functions that stand in for libm's, NumPy's and torch's, against those."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from kvrelay.kernels import elementary
from kvrelay.kernels.floats import RUN, linear, softmax_weights
from kvrelay.kernels.lent import LendingBuilder, LentMatmul
from kvrelay.kernels.packed import padded
from kvrelay.kernels.program import Workspace
from kvrelay.kernels.threads import run_in_turn
from kvrelay.models.pooling import HEAD_ACTIVATIONS
from kvrelay.models.rotation import rotate, rotate_exactly
from kvrelay.models.torch_block import ACTIVATIONS
from kvrelay.models.vision.qwen_tower import _stretched

RANDOM = np.random.default_rng(0)


def test_rope_is_right_to_the_last_position_of_any_context():
    frequencies = elementary.inverse_powers(5e5, 64)
    np.testing.assert_allclose(frequencies, 5e5 ** -(np.arange(64) / 64), rtol=1e-14)
    angles = np.r_[:50, RANDOM.integers(0, 2**24, 500)][:, None] * frequencies
    expected = np.hstack([np.cos(angles), np.sin(angles)])
    np.testing.assert_allclose(elementary.cosines_and_sines(angles), expected, rtol=0, atol=1e-14)


@pytest.mark.parametrize("name", HEAD_ACTIVATIONS)
def test_a_heads_activation_is_torchs(name):
    x = np.r_[-1e4, 0, 1e4, np.nan, RANDOM.normal(0, 4, 1000)]
    reference = ACTIVATIONS.get(name) or getattr(torch, name, torch.clone)
    np.testing.assert_allclose(HEAD_ACTIVATIONS[name](x), reference(torch.tensor(x)), atol=1e-6)


@pytest.mark.parametrize("count", [1, 15, 16, 49_153])
@pytest.mark.parametrize("sharpness", [1e-30, 0.5, 1, 1e30])
def test_the_samplers_weights_are_numpys(count, sharpness):
    logits = RANDOM.normal(0, 6, count).astype(np.float32)
    logits[1::7] = -np.inf
    weights, totals = softmax_weights(logits, sharpness)
    expected = np.exp((logits.astype(np.float64) - logits.max()) * sharpness)
    np.testing.assert_allclose(weights, expected, rtol=1e-5, atol=2**-79)
    assert weights.max() == 1 and not weights[1::7].any()
    np.testing.assert_allclose(
        totals, np.r_[expected.cumsum()[RUN - 1 : -1 : RUN], expected.sum()], rtol=1e-5, atol=2**-70
    )


@pytest.mark.parametrize("width", [5, 64])
def test_a_dense_layer_is_a_product(width):
    rows, weight = (RANDOM.normal(size=(n, width)).astype(np.float32) for n in (3, 7))
    np.testing.assert_allclose(linear(rows, weight), rows @ weight.T, atol=1e-5)


@pytest.mark.parametrize("width", [33, 64, 1280, 8192])
def test_the_exact_rotation_is_the_exporters_and_owes_nothing_to_the_fft(width, monkeypatch):
    rows = torch.tensor(RANDOM.normal(size=(6, width))).float()
    rows[0], rows[1], rows[2] = 0, rows[1].sign() * 1.999, rows[2] * 1e-20
    exact = rotate_exactly(rows)
    for ours, theirs in (exact, rotate(rows)), (rotate_exactly(exact, back=True), rows):
        assert ((ours - theirs).norm(dim=1) <= 1e-5 * theirs.norm(dim=1)).all()
    # Extended precision stands for an FFT that rounds in another way.
    rfft = np.fft.rfft
    monkeypatch.setattr(np.fft, "rfft", lambda x: rfft(x.astype(np.longdouble)))
    assert rotate_exactly(rows).numpy().tobytes() == exact.numpy().tobytes()


@pytest.mark.parametrize("length", [1, 2, 7, 30])
def test_stretching_a_table_is_torchs_interpolation(length):
    table = torch.tensor(RANDOM.normal(size=(7, 3, 2))).float()
    lines = functional.interpolate(
        table.permute(1, 2, 0), length, mode="linear", align_corners=True
    )
    torch.testing.assert_close(_stretched(table, length), lines.permute(2, 0, 1))


@pytest.mark.parametrize("width", [2, 40, 128])
def test_a_lent_matmul_is_given_whole_numbers_that_span_255(width):
    rows, given = RANDOM.normal(size=(600, width)) * 10.0 ** RANDOM.uniform(-9, 9, (600, 1)), []
    rows[:100], rows[100:200], rows[200] = abs(rows[:100]), -abs(rows[100:200]), 0
    rows[300:555, 0] = -np.arange(255) - 0.5  # both ends lie on a tie
    rows[300:555, 1:] = rows[300:555, :1] + 255
    rows = torch.tensor(rows).float()

    def identity(whole):
        given.append(whole.clone())
        return [given[-1]]

    matmul = LentMatmul(identity, width, torch.zeros(width), max_rows=256)
    ops = LendingBuilder({"": matmul}, {}, Workspace(run_in_turn, 1))
    (result,) = ops.finish(ops.matmul(ops.input(width), ""))(rows)

    whole = torch.cat(given)
    spans = whole.amax(1).clamp(min=0) - whole.amin(1).clamp(max=0)
    assert whole.shape == (600, padded(width)) and torch.equal(whole, whole.round())
    assert torch.equal(spans, 255.0 * rows.any(1)) and not whole[:, width:].any()
    steps = (rows.amax(1).clamp(min=0) - rows.amin(1).clamp(max=0)) / 255
    assert ((result - rows).abs().amax(1) <= 0.501 * steps).all()
