"""Random routed MLPs beside their float32 twins, in a check that runs under any instruction set."""

import hashlib
from dataclasses import asdict

import torch

from kvrelay.backends.packed import int8_matrices, native_program
from kvrelay.core.layers import Experts
from kvrelay.export.mxfp4 import pack_mxfp4
from kvrelay.export.quantization import Int8Scheme
from kvrelay.export.writers import packed_tensors
from kvrelay.kernels.packed_experts import EXPERT_PANELS, expert_tensors
from kvrelay.kernels.program import Workspace
from kvrelay.kernels.threads import run_in_turn
from kvrelay.models.pieces import Affine, Expert, LazyExperts, Piece
from tests.packed.products import random_matrix

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
# The experts, the residual's width, and the gains beside the router's.
ROUTED = {
    "softmax": (Experts(11, 3, 128), 192, ()),
    "not renormalized": (Experts(5, 2, 40, renormalized=False), 72, ()),
    "sigmoid": (Experts(8, 4, 64, "sigmoid"), 64, ()),
    "plain sigmoid": (Experts(3, 1, 96, "sigmoid", renormalized=False), 64, ()),
    "gated shared": (Experts(40, 8, 64), 128, ("mlp", "shared")),
    "post-norms": (Experts(4, 4, 64), 64, ("mlp", "after_shared", "after_experts", "after_down")),
    "mxfp4": (Experts(6, 2, 96, limit=1.5), 160, ()),
}


def mxfp4_weight(outputs, inputs, exponents=4):
    signed = torch.cat([E2M1, -E2M1])[torch.randint(16, (outputs, inputs // 32, 32))]
    scales = torch.randint(exponents, (outputs, inputs // 32, 1)) + torch.randint(
        2, (outputs, 1, 1)
    )
    return (signed * 2.0 ** (-5 - scales)).flatten(1)


def _linear(outputs, inputs, seed, is_mxfp4):
    if is_mxfp4:
        source = Affine(mxfp4_weight(outputs, inputs), torch.randn(outputs) / 4)
        return pack_mxfp4(source), source
    matrix = random_matrix(outputs, inputs, seed, 0.02 / inputs**0.5, bias=seed % 2)[0]
    return matrix, Affine(matrix.weight(), matrix.bias)


def routed_piece(name):
    """A piece, and what is stored of it. Its `out` is zero, so that both routers see one input."""
    experts, width, others = ROUTED[name]
    torch.manual_seed(0)
    is_mxfp4, size = name == "mxfp4", experts.size
    shapes = (size, width), (size, width), (width, size)
    made = [
        [_linear(*shape, 3 * number + index, is_mxfp4) for index, shape in enumerate(shapes)]
        for number in range(experts.count)
    ]
    linears = {"out": Affine(torch.zeros(width, 64))}
    if "mlp" in others:
        for linear, shape in zip(Expert._fields, shapes, strict=True):
            linears[linear] = Affine(torch.randn(shape) / shape[1] ** 0.5)
    gains = {each: 0.5 + torch.rand(width) for each in ("experts", *others)}
    gains |= {"shared": torch.randn(width) / width**0.5} if "shared" in others else {}
    gains |= {
        "router": torch.randn(experts.count, width) / width**0.5,
        "router_shift": torch.randn(experts.count) / 3,
        "choice": torch.randn(experts.count) / 5 * (experts.scoring == "sigmoid"),
        "expert": 0.5 + torch.rand(experts.count),
    }
    options = {"eps": 1e-5, "activation": "quick_gelu" if is_mxfp4 else "silu", "hadamard": 64}
    options |= {"experts": asdict(experts), "expert_hadamard": 0 if is_mxfp4 else 64}
    lazy = LazyExperts(experts.count, lambda number: Expert(*(it for _, it in made[number])))
    piece = Piece("layer", linears, options, gains=gains, experts=lazy)
    stored = list(expert_tensors([[it for it, _ in each] for each in made], is_mxfp4))
    tensors = packed_tensors(piece, int8_matrices(Int8Scheme().tensors(piece))) | dict(stored)
    tensors[EXPERT_PANELS] = torch.cat([part for key, part in stored if key == EXPERT_PANELS])
    return piece, tensors


def routed_program(piece, tensors, parallel_for=run_in_turn, threads=1):
    return native_program(piece.kind, piece.options, tensors, Workspace(parallel_for, threads))


def random_rows(piece, count):
    generator = torch.Generator().manual_seed(count)
    return [torch.randn(count, n, generator=generator) for n in piece.module().input_widths]


def check_routed(name):
    """Each row is its twin's but for rounding. With remainders, hardly any rounding is left."""
    digest, (piece, tensors) = hashlib.sha256(), routed_piece(name)
    program, twin = routed_program(piece, tensors), piece.module()
    for count in 1, 2, 7, 23, 700:
        inputs = random_rows(piece, count)
        (actual,), (expected,) = program(*inputs), twin(*inputs)
        errors = (actual - expected).norm(dim=1) / (expected - inputs[0]).norm(dim=1)
        assert errors.max() < (5e-4 if name == "mxfp4" else 0.04), (name, count, errors.max())
        digest.update(actual.numpy().tobytes())
    return digest.hexdigest()


if __name__ == "__main__":
    print(*map(check_routed, ROUTED))
