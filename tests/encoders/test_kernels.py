"""The native code that encoders add, against the same arithmetic in floating point."""

import random

import numpy as np
import pytest
import torch

from kvrelay.backends.packed import int8_matrices, native_program
from kvrelay.core.layers import AttentionLayer, Heads, Rotary
from kvrelay.export.quantization import Int8Scheme
from kvrelay.export.writers import packed_tensors
from kvrelay.kernels.program import Workspace
from kvrelay.kernels.text_attention import TextAttention, bias_table, only_queries, query_blocks
from kvrelay.kernels.threads import run_in_turn
from kvrelay.models.encoders.float_attention import FloatAttention
from kvrelay.models.pieces import Affine, Piece
from kvrelay.models.rope import RopeTable

CONTEXT = 600
# Around a tile of keys, a vector of queries, a span and a block.
LENGTHS = (1, 2, 7, 8, 9, 15, 16, 17, 127, 128, 129, 255, 256, 257, CONTEXT)


def error(actual, expected):
    return float(((actual - expected).norm(dim=1) / expected.norm(dim=1)).max())


@pytest.mark.parametrize("seed", range(24))
def test_attention_is_the_float_ones_for_any_shape(seed):
    rng, _ = random.Random(seed), torch.manual_seed(seed)
    heads = Heads(*rng.choice([(1, 1), (4, 2), (3, 3)]), rng.choice([16, 32, 48, 64, 256]))
    window = rng.choice([None, None, 1, 5, 65, 200])
    layer = AttentionLayer(heads, 0, None, window, two_way=rng.random() < 0.7)
    relative = torch.randn(heads.queries, 41).numpy() if seed % 3 == 0 else None
    norms = tuple(torch.rand(2, heads.size).add(0.5).numpy()) if seed % 4 == 0 else None
    angles = RopeTable(Rotary(1e3), heads.size, CONTEXT).up_to(CONTEXT) if seed % 2 else None
    shared = layer, bias_table(layer, CONTEXT, relative), norms, 1e-6
    native, exact = TextAttention(*shared, CONTEXT, run_in_turn, 2), FloatAttention(*shared)
    lengths = rng.sample(LENGTHS, 3)
    rows = torch.randn(sum(lengths), layer.row_width)
    for blocks in *query_blocks(lengths, 300), only_queries(lengths, 0), only_queries(lengths, -1):
        assert error(native(rows, blocks, angles), exact(rows, blocks, angles)) < 3e-3


def test_attention_takes_rows_of_zeros_and_refuses_too_few_rows():
    layer = AttentionLayer(Heads(2, 2, 32), 0, None, two_way=True)
    attention = TextAttention(layer, None, None, 0, CONTEXT, run_in_turn, 1)
    rows, (blocks,) = torch.zeros(20, layer.row_width), query_blocks([20], 20)
    assert not attention(rows, blocks, None).any()
    with pytest.raises(ValueError, match="cannot have rows"):
        attention(rows[:19], blocks, None)


def bert_layer(width, gated):
    """A program, and its twin in torch with the same rounded weights."""
    torch.manual_seed(0)
    shapes = {"out": (width, 64), "up": (136, width), "down": (width, 136), "next": (192, width)}
    shapes |= {"gate": shapes["up"]} if gated else {}
    linears = {
        name: Affine(torch.randn(shape) / shape[1] ** 0.5, torch.randn(shape[0]))
        for name, shape in shapes.items()
    }
    widths = {"out": 64, "mlp": width, "down": 136, "next": width}
    widths |= {f"{name}_shift": each for name, each in widths.items()}
    widths |= {"skip_out": width, "skip_down": width}
    gains = {name: torch.rand(each) + 0.5 for name, each in widths.items()}
    options = {"eps": 1e-5, "activation": "silu", "hadamard": 64}
    piece = Piece("encoder_layer", linears, options, gains=gains)
    matrices = int8_matrices(Int8Scheme().tensors(piece))
    linears |= {name: Affine(each.weight(), each.bias) for name, each in matrices.items()}
    tensors = packed_tensors(piece, matrices)
    return native_program(piece.kind, options, tensors, Workspace(run_in_turn, 1)), piece.module()


@pytest.mark.parametrize(("width", "gated"), [(128, False), (72, False), (72, True)])
def test_remainders_leave_almost_no_error_of_rounding(width, gated):
    program, twin = bert_layer(width, gated)
    inputs = torch.randn(11, width) + 3, torch.randn(11, 64)
    results = zip(program(*inputs), program.with_remainders()(*inputs), twin(*inputs), strict=True)
    for plain, precise, expected in results:
        assert error(precise, expected) < 1e-4 < 1e-3 < error(plain, expected) < 0.02


@pytest.mark.parametrize("count", [256, 257, 333])
@pytest.mark.parametrize("precise", [False, True])
def test_rows_have_the_same_bits_in_bands(count, precise):
    program, _ = bert_layer(72, gated=True)
    program = program.with_remainders() if precise else program
    inputs = torch.randn(count, 72), torch.randn(count, 64)
    few_at_a_time = map(program, *(each.split(50) for each in inputs))
    for whole, *parts in zip(program(*inputs), *few_at_a_time, strict=True):
        np.testing.assert_array_equal(whole, torch.cat(parts))
