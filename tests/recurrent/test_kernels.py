"""Both recurrences at a real model's head size: against torch, and the same bits by any route."""

import pytest
import torch
from torch.nn import functional
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_recurrent_gated_delta_rule

from kvrelay.core.config import TextConfig
from kvrelay.core.layers import AttentionLayer, ConvLayer, DeltaNetLayer, Heads
from kvrelay.kernels.recurrence import (
    Recurrence,
    RecurrentWeights,
    StateRun,
    table_shapes,
)
from kvrelay.kernels.threads import run_in_turn
from kvrelay.kv.pool import KVPool
from tests.packed.products import at_once

DELTA_NET, CONVOLUTION = DeltaNetLayer(2, 4, 128, 128, 4, 64), ConvLayer(384, 7, 64)
TOKENS = 150


class Layer:
    """The second recurrent layer of a decoder, and room for three sequences."""

    def __init__(self, layer):
        attention = AttentionLayer(Heads(4, 4, 256), 64, None)
        self.config = TextConfig(64, 10, 1000, 1e-6, (layer, attention, layer))
        generator = torch.Generator().manual_seed(0)
        shapes = table_shapes(layer).items()
        self.tables = {name: torch.randn(shape, generator=generator) for name, shape in shapes}
        if layer is DELTA_NET:
            self.tables["decay_rates"] = torch.tensor([1e-6, 0.05, 2.0, 300.0])
        self.rows = 2 * torch.randn(TOKENS, layer.row_width, generator=generator)
        self.weights = RecurrentWeights(self.config, 2, **self.tables)
        size = self.config.cache.state_blocks
        self.pool = KVPool(self.config.cache, 3 * size)
        self.states = [range(at, 3 * size, 3) for at in range(3)]

    def mix(self, rows, *runs, threads=run_in_turn):
        return Recurrence(self.config, self.pool.layout, self.pool.data, runs, threads).mix(
            rows, self.weights
        )

    def whole(self):
        return self.mix(self.rows, StateRun(self.states[0], TOKENS))

    def state(self, number):
        return self.pool.data[list(self.states[number])].tobytes()


def convolved(rows, weights):
    padded = functional.pad(rows.T, (len(weights) - 1, 0))
    return functional.conv1d(padded, weights.T[:, None], groups=rows.shape[1]).T


def test_delta_net_equals_transformers():
    layer = Layer(DELTA_NET)
    qkv, gates, rates, decays, _ = layer.rows.split([1024, 512, 4, 4, 56], dim=1)
    parts = functional.silu(convolved(qkv, layer.tables["weights"])).split([256, 256, 512], dim=1)
    query, key, value = (each.reshape(1, TOKENS, -1, 128) for each in parts)
    logs = -layer.tables["decay_rates"] * functional.softplus(decays + layer.tables["decay_biases"])
    read, _ = torch_recurrent_gated_delta_rule(
        *(query.repeat_interleave(2, dim=2), key.repeat_interleave(2, dim=2), value),
        g=logs[None],
        beta=rates.sigmoid()[None],
        initial_state=None,
        output_final_state=False,
        use_qk_l2norm_in_kernel=True,
    )
    expected = functional.rms_norm(read[0], [128], eps=1e-6).flatten(1) * functional.silu(gates)
    torch.testing.assert_close(layer.whole(), expected, atol=1e-3, rtol=1e-3)


def test_the_convolution_equals_torch():
    layer = Layer(CONVOLUTION)
    before, after, x = layer.rows.chunk(3, dim=1)
    expected = after * (convolved(before * x, layer.tables["weights"]) + layer.tables["biases"])
    torch.testing.assert_close(layer.whole(), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("size", [1, 5, 16, 17, 128])
@pytest.mark.parametrize("kind", [DELTA_NET, CONVOLUTION])
def test_chunks_neighbours_and_threads_change_no_bit(kind, size):
    layer = Layer(kind)
    expected, results = layer.whole(), []
    for rows in layer.rows.split(size):
        runs = StateRun(layer.states[2], 3), StateRun(layer.states[1], len(rows))
        results.append(layer.mix(torch.cat([layer.rows[:3], rows]), *runs, threads=at_once)[3:])
    assert torch.equal(torch.cat(results), expected)
    assert layer.state(1) == layer.state(0) != layer.state(2)


@pytest.mark.parametrize("kind", [DELTA_NET, CONVOLUTION])
def test_taped_rows_give_their_results_and_reach_the_state_only_when_replayed(kind):
    layer, tape = Layer(kind), torch.zeros(2, 20, kind.row_width)
    expected = layer.whole()
    layer.mix(layer.rows[:-20], StateRun(layer.states[2], TOKENS - 20))

    assert torch.equal(layer.mix(layer.rows, StateRun(layer.states[1], TOKENS, tape)), expected)
    assert layer.state(1) == layer.state(2)
    layer.mix(tape[1], StateRun(layer.states[1], 20))
    assert layer.state(1) == layer.state(0)


def test_what_would_send_the_kernel_out_of_bounds_is_refused():
    layer = Layer(DELTA_NET)
    for blocks in [0], [0, 1, 2, layer.pool.blocks], [0, 1, 2, -1]:
        with pytest.raises(IndexError):
            layer.mix(layer.rows, StateRun(blocks, TOKENS))
    with pytest.raises(ValueError, match="rows of shape"):
        layer.mix(layer.rows, StateRun(layer.states[0], TOKENS + 1))
    with pytest.raises(ValueError, match=r"cannot save torch\.float32 of shape"):
        layer.mix(layer.rows, StateRun(layer.states[0], TOKENS, torch.zeros(1, 5, 64)))
