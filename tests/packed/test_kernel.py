"""Packed pieces against whole-number arithmetic, their eager twins, and other batches."""

import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from kvrelay.backends.packed import native_program
from kvrelay.core.errors import BundleError
from kvrelay.export.int4.hessians import hessians_of
from kvrelay.kernels.builder import ProgramBuilder, linear_program
from kvrelay.kernels.packed import PackedMatrix
from kvrelay.kernels.program import Workspace
from kvrelay.kernels.threads import run_in_turn
from kvrelay.models import blocks
from kvrelay.models.pieces import Affine, Piece
from kvrelay.models.torch_block import ACTIVATIONS
from tests.packed.products import (
    SHAPES,
    at_once,
    attention_digest,
    check_adapters,
    check_exact_products,
    random_matrix,
)
from tests.support.cpus import CPUS, IS_X86, run_on

KERNEL = """
import numpy as np
from numba import carray
from beside import NUMBER
from kvrelay.kernels.llvm import task

@task
def write(arguments, index):
    carray(arguments, 1, np.int64)[0] = NUMBER

write.ctypes((out := np.zeros(1, np.int64)).ctypes.data, 0)
print(out[0])
"""


def block_shapes(width, inner, extra=0):
    shapes = {"out": (width, 48), "gate": (inner, width), "up": (inner, width)}
    shapes |= {"down": (width, inner), "next": (72, width)}
    return shapes | ({"extra_gate": (extra, width), "extra_out": (width, extra)} if extra else {})


EVERY_GAIN = ("mlp", "next", "extra", "after_out", "after_down", "after_extra", "stream")
QUAROT = {"activation": "silu", "hadamard": 32}
GELU = {"activation": "gelu", "hadamard": 64}


def without(linear, shapes):
    return {name: shape for name, shape in shapes.items() if name != linear}


PIECES = {
    "projection": ("projection", {"project": (200, 128)}, (), {}),
    "capped": ("projection", {"project": (200, 96)}, ("project",), {"cap": 0.7}),
    "gated": ("layer", block_shapes(128, 192), (), QUAROT),
    "gated-odd": ("layer", block_shapes(40, 100), (), QUAROT),
    "ungated": ("layer", without("gate", block_shapes(64, 96)), (), {"activation": "gelu"}),
    "last": ("layer", without("next", block_shapes(64, 64)), (), QUAROT),
    "every-gain": ("layer", block_shapes(96, 136, 16), EVERY_GAIN, GELU),
    **{
        name: ("layer", block_shapes(128, 192), ("mlp", "next"), GELU | {"activation": name})
        for name in ACTIVATIONS
    },
}


def tensors_and_twin(name):
    kind, shapes, gain_names, options = PIECES[name]
    matrices = {
        linear: random_matrix(*shape, seed, shape[1] ** -0.5 / 60, bias=linear != "up")[0]
        for seed, (linear, shape) in enumerate(shapes.items())
    }
    width, generator = shapes.get("up", shapes.get("project"))[1], torch.manual_seed(0)
    gains = {gain: 0.5 + torch.rand(width, generator=generator) for gain in gain_names}
    linears = {linear: Affine(each.weight(), each.bias) for linear, each in matrices.items()}
    piece = Piece(kind, linears, {"eps": 1e-5, **options}, gains=gains)
    tensors = piece.gain_tensors()
    for linear, matrix in matrices.items():
        tensors |= matrix.tensors(linear)
    return tensors, piece


def loaded(name, parallel_for=run_in_turn, threads=1, rows=140):
    tensors, piece = tensors_and_twin(name)
    program = native_program(piece.kind, piece.options, tensors, Workspace(parallel_for, threads))
    twin, generator = piece.module(), torch.manual_seed(1)
    return program, twin, [torch.randn(rows, n, generator=generator) for n in twin.input_widths]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_a_matrix_unpacks_to_what_was_packed(shape):
    matrix, whole = random_matrix(*shape, scale=0.5)
    np.testing.assert_array_equal(matrix.weight().numpy(), whole / 2)


def test_products_are_exact():
    check_exact_products()


@pytest.mark.slow
@pytest.mark.skipif(not IS_X86, reason="it compiles for x86")
@pytest.mark.parametrize("name", ["unfused", "portable", "haswell", "alderlake", "skylake-avx512"])
def test_other_instruction_sets_give_the_same_products_and_attention(name, scratch):
    isa, products, attention, adapters = run_on(name, scratch, "tests.packed.products").split()
    assert (isa, products) == (CPUS[name].instruction_set, check_exact_products())
    if name != "unfused":  # on which the floats around the integers round twice
        assert (attention, adapters) == (attention_digest(), check_adapters())


@pytest.mark.parametrize("name", PIECES)
def test_a_piece_computes_what_its_twin_does_but_for_rounding_its_rows(name):
    program, twin, inputs = loaded(name)
    for expected, actual in zip(twin(*inputs), program(*inputs), strict=True):
        assert actual.is_contiguous()
        assert (actual - expected).norm() / expected.norm() < 0.02


def test_a_new_kind_of_mlp_needs_only_its_own_function(monkeypatch):
    """It then runs in torch and natively, and int4 calibration finds what its matmuls read."""

    def squared(ops, x, activation, hadamard):
        hidden = ops.activation(ops.matmul(x, "up"), activation)
        hidden = ops.add(ops.multiply(hidden, hidden), ops.matmul(x, "gate"))
        return ops.matmul(ops.norm(hidden, 1e-5), "down")

    usual, _, inputs = loaded("gated")
    monkeypatch.setattr(blocks, "mlp", squared)
    program, twin, _ = loaded("gated")
    for before, expected, actual in zip(
        usual(*inputs), twin(*inputs), program(*inputs), strict=True
    ):
        assert (actual - expected).norm() / expected.norm() < 0.02
        assert (before - expected).norm() / expected.norm() > 0.2

    text = SimpleNamespace(batches=lambda: [(inputs, [0])])
    piece = tensors_and_twin("gated")[1]
    hessians, sources = hessians_of(piece, text, Workspace(run_in_turn, 1), is_head=False)
    assert sources == {"out": "out", "up": "up", "gate": "up", "down": "down", "next": "next"}
    assert hessians["down"].trace() == pytest.approx(140 * 192, rel=0.01)  # its rows are normed


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_each_activation_is_torchs(name):
    builder, x = (
        ProgramBuilder({}, {}, Workspace(run_in_turn, 1)),
        torch.linspace(-120, 120, 6400)[None],
    )
    (actual,) = builder.finish(builder.activation(builder.input(x.shape[1]), name))(x)
    atol = 5e-4 if name == "gelu" else 2e-5
    torch.testing.assert_close(actual, ACTIVATIONS[name](x), atol=atol, rtol=1e-6)


@pytest.mark.parametrize("name", ["capped", "gated", "every-gain"])
def test_a_row_depends_on_neither_its_batch_nor_the_threads(name):
    alone, _, inputs = loaded(name)
    expected = alone(*inputs)
    for threads in 2, 5:
        program = loaded(name, at_once, threads)[0]
        for start, count in (0, 1), (3, 2), (1, 7), (20, 8), (9, 13), (5, 135):
            rows = slice(start, start + count)
            for whole, part in zip(expected, program(*(x[rows] for x in inputs)), strict=True):
                assert torch.equal(part, whole[rows])


@pytest.mark.slow
def test_a_kernel_is_compiled_again_when_a_file_beside_it_changes(tmp_path):
    (tmp_path / "kernel.py").write_text(KERNEL)
    for number in 1, 22:
        (tmp_path / "beside.py").write_text(f"NUMBER = {number}")
        done = subprocess.run([sys.executable, "kernel.py"], cwd=tmp_path, capture_output=True)
        assert int(done.stdout) == number, done.stderr


@pytest.mark.parametrize("value", [torch.nan, -torch.nan, torch.inf, -torch.inf])
def test_a_row_that_is_not_finite_stays_so_and_spares_the_others(value):
    program, _, inputs = loaded("gated", rows=3)
    expected = program(*inputs)[1]
    inputs[1][1, 5] = value
    actual = program(*inputs)[1]
    assert actual[1].isnan().all()
    assert torch.equal(actual[::2], expected[::2])


def test_a_row_is_rounded_to_within_half_a_step_of_its_own_range():
    """Rows that lean to one side get finer steps, and neither end may wrap round."""
    generator = torch.manual_seed(0)
    rows = torch.rand(2000, 64, generator=generator) - torch.rand(2000, 1, generator=generator)
    rows[0, :2], rows[1, :2] = torch.tensor([-100.5, 153.5]), torch.tensor([-101.5, 152.5])
    same = PackedMatrix.of_int8(np.eye(64, dtype=np.int8), torch.ones(64), None)
    step = (rows.amax(1).clamp(min=0) - rows.amin(1).clamp(max=0)) / 254
    assert (
        (linear_program(same, Workspace(run_in_turn, 1))(rows)[0] - rows).abs().amax(1)
        <= 0.501 * step
    ).all()


def test_rows_of_zeros_give_the_biases():
    program, twin, (rows,) = loaded("projection")
    assert torch.equal(program(rows * 0)[0], twin(rows * 0)[0])


def test_sizes_that_do_not_fit_are_refused_before_native_code_sees_them():
    tensors, piece = tensors_and_twin("gated")
    workspace = Workspace(run_in_turn, 1)
    for key in "down.data", "up.bits", "gate.bias", "out.scale":
        with pytest.raises(BundleError, match="do not fit"):
            native_program(piece.kind, piece.options, tensors | {key: tensors[key][1:]}, workspace)
    program = native_program(piece.kind, piece.options, tensors, workspace)
    with pytest.raises(ValueError, match="cannot take"):
        program(torch.zeros(2, 128), torch.zeros(1, 48))
