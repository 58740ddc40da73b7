"""The attention kernel against torch's, and against itself under other batching."""

import numpy as np
import pytest
import torch

from kvrelay.core.config import BLOCK_SIZE
from kvrelay.core.layers import Heads
from kvrelay.kv.attention import Attention, Run
from kvrelay.kv.pool import blocks_for
from kvrelay.kv.threads import run_in_turn

SHAPES = [Heads(9, 3, 64), Heads(4, 2, 16), Heads(2, 2, 80), Heads(8, 1, 128), Heads(5, 1, 72)]


def stale_storage(heads, slabs):
    return np.full((slabs, 2 * heads.kv * heads.size * BLOCK_SIZE), np.nan, np.float16)


def random_rows(heads, tokens):
    generator = torch.Generator().manual_seed(tokens)
    return 2 * torch.randn(tokens, (heads.queries + 2 * heads.kv) * heads.size, generator=generator)


def attend(heads, storage, runs, rows, hidden_keys=None):
    attention = Attention(heads, storage, runs, run_in_turn)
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
def test_causal_attention_matches_torch_in_blocks_full_of_nan(heads, tokens):
    rows = random_rows(heads, tokens)
    slabs = [5, 0, 3, 1][: blocks_for(tokens)]
    out = attend(heads, stale_storage(heads, 6), [Run(slabs, 0, tokens)], rows)
    torch.testing.assert_close(out, torch_attention(heads, rows, is_causal=True), atol=1e-4, rtol=0)


def test_hidden_keys_are_left_out():
    heads, tokens = SHAPES[0], 100
    rows, hidden = random_rows(heads, tokens), np.arange(tokens) % 3 == 0
    out = attend(heads, stale_storage(heads, 2), [Run([0, 1], 0, tokens, tokens)], rows, hidden)
    expected = torch_attention(heads, rows, attn_mask=torch.from_numpy(~hidden)[None])
    torch.testing.assert_close(out, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("heads", SHAPES, ids=str)
@pytest.mark.parametrize("chunk", [1, 7, 64])
def test_a_row_is_bit_identical_in_any_chunk_and_beside_another_sequence(heads, chunk):
    rows, other = random_rows(heads, 150), random_rows(heads, 5)
    whole = attend(heads, stale_storage(heads, 3), [Run([0, 1, 2], 0, 150)], rows)
    storage, parts = stale_storage(heads, 4), []
    for start in range(0, 150, chunk):
        part = rows[start : start + chunk]
        runs = [Run([2], 0, 5), Run([3, 1, 0], start, len(part))]
        parts.append(attend(heads, storage, runs, torch.cat([other, part]))[5:])
    assert torch.equal(torch.cat(parts), whole)


@pytest.mark.parametrize("run", [Run([0], 0, 65), Run([2], 0, 1), Run([0], 0, 1, visible=65)])
def test_an_index_outside_the_storage_never_reaches_native_code(run):
    heads = SHAPES[1]
    with pytest.raises(IndexError):
        attend(heads, stale_storage(heads, 2), [run], random_rows(heads, run.count))
