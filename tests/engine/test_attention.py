"""The attention kernel against torch's, and against itself under other batching."""

import numpy as np
import pytest
import torch

from kvrelay.core.cache_layout import KVDType, blocks_for
from kvrelay.core.layers import Heads, QueryGrowth, Rotary
from kvrelay.kernels.attention import Attention, AttentionKernel, HeadWeights, Run
from kvrelay.kernels.threads import run_in_turn
from kvrelay.models.rope import RopeTable
from tests.packed.products import at_once

SHAPES = [Heads(9, 3, 64), Heads(4, 2, 16), Heads(2, 2, 80), Heads(8, 1, 128), Heads(5, 1, 72)]
STALE = 0xFF  # a NaN in every float

both_types = pytest.mark.parametrize("dtype", KVDType)


def stale_storage(heads, slabs, dtype):
    storage = AttentionKernel(dtype, run_in_turn).storage(heads, slabs)
    storage.fill(STALE)
    return dtype, storage


def assert_close(dtype, actual, expected):
    """These scores are so large that one step of a byte moves a weight by some percent."""
    if dtype is KVDType.FLOAT16:
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    assert (actual - expected).norm() < 0.025 * expected.norm()
    assert ((actual - expected).norm(dim=1) < 0.06 * expected.norm(dim=1)).all()


def random_rows(heads, tokens):
    generator = torch.Generator().manual_seed(tokens)
    return 2 * torch.randn(tokens, (heads.queries + 2 * heads.kv) * heads.size, generator=generator)


def attend(
    heads, storage, runs, rows, hidden_keys=None, weights=None, together=False, threads=1, **options
):
    dtype, storage = storage
    kernel = AttentionKernel(dtype, at_once if threads > 1 else run_in_turn, threads)
    attention = Attention(heads, storage, runs, kernel, **options)
    attention.use(weights or HeadWeights(heads))
    if together:
        return attention.store_and_attend(rows).clone()
    attention.store(rows)
    return attention.attend(rows, hidden_keys=hidden_keys).clone()


def torch_attention(heads, rows, **options):
    split = rows.view(len(rows), -1, heads.size).transpose(0, 1)[None]
    q, k, v = split.split([heads.queries, heads.kv, heads.kv], dim=1)
    out = torch.nn.functional.scaled_dot_product_attention(
        q, k.half().float(), v.half().float(), enable_gqa=True, **options
    )
    return out[0].transpose(0, 1).flatten(1)


@pytest.mark.parametrize("heads", SHAPES, ids=str)
@pytest.mark.parametrize("tokens", [1, 63, 64, 65, 200])
@both_types
def test_causal_attention_matches_torch_in_blocks_full_of_nan(heads, tokens, dtype):
    rows = random_rows(heads, tokens)
    slabs = [5, 0, 3, 1][: blocks_for(tokens)]
    out = attend(heads, stale_storage(heads, 6, dtype), [Run(slabs, 0, tokens)], rows)
    assert_close(dtype, out, torch_attention(heads, rows, is_causal=True))


@pytest.mark.parametrize("window", [1, 17, 64, 65, 130])
@both_types
def test_a_window_matches_torch_and_reads_no_block_before_it(window, dtype):
    heads, tokens = SHAPES[0], 260
    rows, storage, slabs = (
        random_rows(heads, tokens),
        stale_storage(heads, 5, dtype),
        [4, 2, 0, 3, 1],
    )
    out = attend(heads, storage, [Run(slabs, 0, tokens)], rows, window=window)
    seen = torch.ones(tokens, tokens, dtype=torch.bool).tril().triu(1 - window)
    assert_close(dtype, out, torch_attention(heads, rows, attn_mask=seen))
    storage[1][slabs[:2]] = STALE
    last = attend(heads, storage, [Run(slabs, tokens - 1, 1)], rows[-1:], window=window)
    assert torch.equal(last, out[-1:])


@both_types
def test_a_large_key_bias_costs_no_precision(dtype):
    """With no RoPE it adds the same to all of a query's scores, and so must change nothing."""
    heads, tokens = SHAPES[1], 200
    rows, runs = random_rows(heads, tokens), [Run([0, 1, 2, 3], 0, tokens)]
    bias = 500 * (torch.arange(heads.kv * heads.size) % 8 == 7)
    biased = rows.clone()
    biased[:, heads.queries * heads.size :][:, : len(bias)] += bias
    expected = torch_attention(heads, rows, is_causal=True)

    def error(weights):
        out = attend(heads, stale_storage(heads, 4, dtype), runs, biased, weights=weights)
        return (out - expected).abs().max()

    unbiased = attend(heads, stale_storage(heads, 4, dtype), runs, rows)
    low, high = 0.01, 0.1
    if dtype is KVDType.INT8:
        low, high = (times * (unbiased - expected).abs().max() for times in (1.5, 10))
    assert error(HeadWeights(heads, key_bias=bias)) < low < high < error(None)


@both_types
@pytest.mark.parametrize("window", [None, 30])
def test_a_sink_takes_its_share_of_each_softmax_on_any_number_of_threads(window, dtype):
    """As a key whose value is zero. The sinks go from taking nothing to taking everything."""
    heads, tokens, slabs = Heads(6, 2, 16), 1030, list(range(17))
    rows, sinks = random_rows(heads, tokens), torch.tensor([-1e4, 0, 6, 9, 12, 1e4])
    options = {"weights": HeadWeights(heads, sinks=sinks), "window": window}
    storage = stale_storage(heads, 17, dtype)
    out = attend(heads, storage, [Run(slabs, 0, tokens)], rows, **options)

    seen = torch.ones(tokens + 1, tokens + 1).tril().triu(1 - (window or tokens))
    biases = seen.log().repeat(heads.queries, 1, 1)
    biases[:, :, -1] = sinks[:, None]
    with_zeros = torch.nn.functional.pad(rows, (0, 0, 0, 1))
    expected = torch_attention(heads, with_zeros, attn_mask=biases)[:-1]
    assert_close(dtype, out, expected)
    assert out[:, -heads.size :].abs().max() < 1e-20
    last = attend(heads, storage, [Run(slabs, tokens - 1, 1)], rows[-1:], threads=64, **options)
    assert torch.equal(last, out[-1:])


@both_types
def test_hidden_keys_are_left_out(dtype):
    heads, tokens = SHAPES[0], 100
    rows, hidden = random_rows(heads, tokens), np.arange(tokens) % 3 == 0
    out = attend(
        heads, stale_storage(heads, 2, dtype), [Run([0, 1], 0, tokens, tokens)], rows, hidden
    )
    expected = torch_attention(heads, rows, attn_mask=torch.from_numpy(~hidden)[None])
    assert_close(dtype, out, expected)


@pytest.mark.parametrize("heads", SHAPES, ids=str)
@pytest.mark.parametrize("chunk", [1, 7, 64])
@pytest.mark.parametrize("plain", [True, False])
@both_types
def test_a_row_is_bit_identical_in_any_chunk_and_beside_another_sequence(
    heads, chunk, plain, dtype
):
    rows, other = random_rows(heads, 150), random_rows(heads, 5)
    norm, bias = rows[0, : heads.size], 100 * rows[1, : heads.kv * heads.size]
    everything = {
        "weights": HeadWeights(heads, 1e-6, True, query_norm=norm, key_norm=norm, key_bias=bias),
        "rope": RopeTable(Rotary(1e4, rotary_dim=8), heads.size, 150).up_to(150),
        "window": 45,
        "query_growth": QueryGrowth(0.1, 50),
    }
    options = {} if plain else everything
    whole = attend(heads, stale_storage(heads, 3, dtype), [Run([0, 1, 2], 0, 150)], rows, **options)
    storage, parts = stale_storage(heads, 4, dtype), []
    for start in range(0, 150, chunk):
        part = rows[start : start + chunk]
        runs = [Run([2], 0, 5), Run([3, 1, 0], start, len(part))]
        both = torch.cat([other, part])
        parts.append(attend(heads, storage, runs, both, together=True, **options)[5:])
    assert torch.equal(torch.cat(parts), whole)


@pytest.mark.parametrize("run", [Run([0], 0, 65), Run([2], 0, 1), Run([0], 0, 1, visible=65)])
@both_types
def test_an_index_outside_the_storage_never_reaches_native_code(run, dtype):
    heads = SHAPES[1]
    with pytest.raises(IndexError):
        attend(heads, stale_storage(heads, 2, dtype), [run], random_rows(heads, run.count))


@both_types
@pytest.mark.parametrize("window", [None, 600, 30])
@pytest.mark.parametrize("heads", [SHAPES[0], SHAPES[4], Heads(1, 1, 8)], ids=str)
def test_spans_give_the_same_bits_on_any_number_of_threads(heads, window, dtype):
    """With 64 threads each span is a task, and with one none is."""
    tokens, slabs = 1560, list(range(25))[::-1]
    rows, options = random_rows(heads, tokens), {"window": window, "together": True}
    whole = attend(heads, stale_storage(heads, 25, dtype), [Run(slabs, 0, tokens)], rows, **options)
    seen = torch.ones(tokens, tokens, dtype=torch.bool).tril().triu(1 - (window or tokens))
    assert_close(dtype, whole[::97], torch_attention(heads, rows, attn_mask=seen)[::97])
    storage, start = stale_storage(heads, 25, dtype), 0
    for stop in 1020, 1023, 1025, 1026, 1530, 1540, 1559, 1560:  # around the ends of spans
        runs, threads = [Run(slabs, start, stop - start)], 64 if stop - start < 20 else 2
        part = attend(heads, storage, runs, rows[start:stop], threads=threads, **options)
        assert torch.equal(part, whole[start:stop]), stop
        start = stop


def test_one_stream_has_a_task_for_every_thread_though_it_has_one_kv_head():
    heads, counts = Heads(8, 1, 64), []
    kernel = AttentionKernel(KVDType.INT8, lambda *call: counts.append(call[2]), threads=64)
    run = Run([0] * 512, 32_767, 1)
    Attention(heads, kernel.storage(heads, 1), [run], kernel).attend(random_rows(heads, 1))
    assert counts == [64]


@both_types
def test_whole_spans_of_hidden_keys_are_left_out(dtype):
    heads, tokens = SHAPES[1], 1100
    rows, hidden = random_rows(heads, tokens), np.arange(tokens) < 1030
    run = Run(range(18), 0, tokens, tokens)
    out = attend(heads, stale_storage(heads, 18, dtype), [run], rows, hidden)
    assert_close(
        dtype, out, torch_attention(heads, rows, attn_mask=torch.from_numpy(~hidden)[None])
    )


def test_int8_keeps_the_difference_between_keys_that_are_much_alike():
    """All keys share a part that is 30 times the rest. Only the anchors are rounded with it."""
    heads, tokens = Heads(1, 1, 64), 64
    rows = random_rows(heads, tokens) / 2
    rows[:, 64:128] += 30 * random_rows(heads, 1)[0, :64] / 2
    hidden, run = np.arange(tokens) == 0, Run([0], 0, tokens, tokens)
    rows[:, :64] -= (
        rows[:, :64] @ rows[:1, 64:128].T * rows[0, 64:128] / rows[0, 64:128].norm() ** 2
    )
    out = attend(heads, stale_storage(heads, 1, KVDType.INT8), [run], rows, hidden)
    expected = torch_attention(heads, rows, attn_mask=torch.from_numpy(~hidden)[None])
    assert (out - expected).norm() < 0.03 * expected.norm()


@pytest.mark.parametrize("size", [0.0, 1e-7, 1e4])
def test_int8_takes_values_of_any_size_and_keys_of_zero(size):
    heads, tokens = Heads(1, 1, 64), 100
    rows = random_rows(heads, tokens)
    rows[::2, 64:128] = 0
    expected = torch_attention(heads, rows, is_causal=True)
    rows[:, 128:] *= size
    out = attend(heads, stale_storage(heads, 2, KVDType.INT8), [Run([0, 1], 0, tokens)], rows)
    assert (out - expected * size).norm() <= 0.025 * size * expected.norm()


@both_types
@pytest.mark.parametrize("column", [3, 19, 35], ids=["query", "key", "value"])
def test_a_nan_is_not_rounded_away(column, dtype):
    heads, rows = Heads(1, 1, 16), random_rows(Heads(1, 1, 16), 70)
    rows[66, column] = torch.nan
    out = attend(heads, stale_storage(heads, 2, dtype), [Run([0, 1], 0, 70)], rows)
    assert out[66].isnan().any() and out[:48].isfinite().all()


def test_a_run_with_tasks_enough_for_the_threads_is_not_cut_into_spans():
    heads, counts = Heads(16, 16, 64), []
    kernel = AttentionKernel(KVDType.INT8, lambda *call: counts.append(call[2]), threads=64)
    run = Run([0] * 256, 0, 240, visible=16_384)
    Attention(heads, kernel.storage(heads, 1), [run], kernel).attend(random_rows(heads, 240))
    assert counts == [16 * 10]
