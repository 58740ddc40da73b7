"""The router and the grouped matmul, against torch and against themselves in other batches."""

import pytest
import torch

from kvrelay.core.errors import BundleError
from kvrelay.export.mxfp4 import pack_mxfp4
from kvrelay.kernels.program import MAX_ROWS
from kvrelay.models.pieces import Affine
from tests.packed.products import at_once
from tests.packed.routed import (
    ROUTED,
    check_routed,
    mxfp4_weight,
    random_rows,
    routed_piece,
    routed_program,
)
from tests.support.cpus import IS_X86, run_on

pytestmark = pytest.mark.slow  # compiling the kernels takes seconds


@pytest.mark.parametrize("name", ROUTED)
def test_a_routed_mlp_computes_what_its_twin_does(name):
    check_routed(name)


@pytest.mark.parametrize("name", ROUTED)
def test_no_bit_of_a_row_depends_on_its_batch_or_the_threads(name):
    piece, tensors = routed_piece(name)
    inputs = random_rows(piece, MAX_ROWS + 9)
    (whole,) = routed_program(piece, tensors)(*inputs)
    threaded = routed_program(piece, tensors, at_once, 3)
    for count in 1, 2, 9, 40, 600:
        rows = torch.randperm(len(whole))[:count]
        assert torch.equal(threaded(*(each[rows] for each in inputs))[0], whole[rows])


@pytest.mark.parametrize("name", ["softmax", "sigmoid"])
def test_a_tie_goes_to_the_lowest_numbers(name):
    piece, tensors = routed_piece(name)
    for gain in "router", "router_shift", "choice":
        piece.gains[gain].zero_()
    piece.gains["expert"][ROUTED[name][0].chosen :] = torch.nan
    inputs = random_rows(piece, 300)
    (actual,), (expected,) = routed_program(piece, tensors)(*inputs), piece.module()(*inputs)
    assert (actual - expected).norm() < 0.02 * (expected - inputs[0]).norm()


@pytest.mark.parametrize("name", ["softmax", "sigmoid", "mxfp4"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_row_that_is_not_finite_harms_no_other(name, value):
    piece, tensors = routed_piece(name)
    program, inputs = routed_program(piece, tensors), random_rows(piece, 20)
    (before,) = program(*inputs)
    inputs[0][0, 5] = value
    (after,) = program(*inputs)
    assert not after[0].isfinite().any() and torch.equal(after[1:], before[1:])


def test_an_mxfp4_group_far_below_its_row_is_rounded_no_more_than_in_int8():
    torch.manual_seed(0)
    weight = mxfp4_weight(32, 1024, exponents=9)
    packed = pack_mxfp4(Affine(weight))
    blocks = packed.data[: packed.starts[1]].view(packed.k_blocks, -1)
    pairs = blocks[:, 64:].reshape(-1, 32, 4).long()
    codes = torch.stack([pairs & 15, pairs >> 4], 1).reshape(-1, 32, 4).transpose(0, 1).flatten(1)
    values = torch.tensor([0, 1, 2, 3, 4, 6, 8, 12])[codes & 7] * (1 - 2 * (codes >> 3))
    groups = blocks[:, :64].reshape(-1, 32).T.repeat_interleave(32, 1)
    errors = (values * groups * packed.scale[:, None] - weight).abs()
    assert 0 < (errors / weight.abs().amax(1, keepdim=True)).max() <= 0.5 / 64


@pytest.mark.parametrize(
    "tensor",
    [
        *(f"experts.{part}" for part in ("panels", "bits", "scale", "bias")),
        *(f"{gain}_gain" for gain in ("router", "router_shift", "choice", "expert")),
    ],
)
@pytest.mark.parametrize("damage", [lambda x: x[:-1], lambda x: x.to(torch.int16)])
def test_weights_of_another_size_or_type_are_refused(tensor, damage):
    piece, tensors = routed_piece("softmax")
    with pytest.raises(BundleError, match="do not fit"):
        routed_program(piece, tensors | {tensor: damage(tensors[tensor])})


@pytest.mark.skipif(not IS_X86, reason="it compiles for x86")
@pytest.mark.parametrize("name", ["haswell", "alderlake", "skylake-avx512"])
def test_other_instruction_sets_give_the_same_bits(name, scratch):
    assert run_on(name, scratch, "tests.packed.routed").split() == list(map(check_routed, ROUTED))
