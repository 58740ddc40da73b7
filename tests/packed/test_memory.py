"""Native code is given only memory that is alive, and of the size and type that it expects."""

import gc
import shutil
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch

from benchmarks.logits import prompt_logits
from kvrelay.backends.loading import load_backend
from kvrelay.core.bundle import Bundle
from kvrelay.core.cache_layout import KVDType
from kvrelay.core.errors import BundleError
from kvrelay.core.job import Prompt
from kvrelay.core.layers import Heads
from kvrelay.engine.engine import Engine
from kvrelay.kernels.attention import Attention, AttentionKernel, Run
from kvrelay.kernels.recurrence import Recurrence, StateRun
from kvrelay.kernels.threads import run_in_turn
from kvrelay.models.batch import BatchSegment
from tests.release.cases import FOLDER

PROMPT = Prompt(tuple(range(5, 155)))
BUNDLES = FOLDER / "401406e/bundles"


@pytest.mark.parametrize("name", ["llama-executorch", "lfm2-executorch-int4"])
def test_the_default_dtype_of_a_users_program_changes_nothing(name):
    """float64, since a narrower type would overrun the heap if this were wrong."""
    bundle = Bundle.open(BUNDLES / name)
    expected = prompt_logits(Engine.load(bundle), PROMPT)
    torch.set_default_dtype(torch.float64)
    try:
        actual = prompt_logits(Engine.load(bundle), PROMPT)
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.equal(actual, expected)


def test_a_negative_block_is_refused():
    storage, rows = np.zeros((2, 2, 8, 64), np.float16), torch.zeros(1, 24)
    kernel = AttentionKernel(KVDType.FLOAT16, run_in_turn)
    plan = Attention(Heads(1, 1, 8), storage[1:], [Run([0], 0, 1)], kernel)
    with pytest.raises(IndexError):
        plan.with_slabs([-1]).store(rows)
    with pytest.raises(IndexError):
        Attention(Heads(1, 1, 8), storage[1:], [Run([-1], 0, 1)], kernel).store(rows)


@pytest.mark.parametrize("change", [torch.Tensor.half, lambda saved: saved[:, :1].expand_as(saved)])
def test_a_draft_is_saved_only_where_it_fits(change):
    text = Bundle.open(BUNDLES / "lfm2-executorch-int4").config.text
    layers, blocks = list(text.recurrent_layers.values()), range(text.cache.state_blocks)
    pool = np.zeros((len(blocks), text.cache.block_bytes // 2), np.float16)
    saved = torch.zeros(len(layers), 2, layers[0].row_width)
    Recurrence(text, text.cache, pool, [StateRun(blocks, 3, saved)], run_in_turn)
    with pytest.raises(ValueError, match="cannot save"):
        Recurrence(text, text.cache, pool, [StateRun(blocks, 3, change(saved))], run_in_turn)


def test_a_chain_keeps_its_programs_alive(bundle_of):
    decoder = Engine.load(bundle_of("llama")).decoder
    chain, program = decoder._chain, weakref.ref(decoder._layers[0].finish)
    del decoder
    gc.collect()
    assert chain and program()


def test_a_chain_refuses_a_plan_for_other_rows(bundle_of):
    decoder = Engine.load(bundle := bundle_of("llama")).decoder
    plans = decoder._planner.plan([BatchSegment([5, 6, 7], 0, [[0]])]).plans
    with pytest.raises(ValueError, match="cannot take"):
        decoder._chain.run(torch.zeros(2, bundle.config.text.hidden_size), *plans)


def test_weights_for_other_heads_are_refused(bundle_of):
    bundle = bundle_of("llama")
    first, *others = (text := bundle.config.text).layers
    first = replace(first, heads=replace(first.heads, queries=2 * first.heads.queries))
    config = replace(bundle.config, text=replace(text, layers=(first, *others)))
    with pytest.raises(BundleError, match="config calls for"):
        Engine.load(replace(bundle, config=config))


@pytest.mark.parametrize("backend", ["executorch", "eager"])
def test_a_bundle_that_is_replaced_while_it_loads_is_refused(bundle_of, tmp_path, backend):
    """The worker would otherwise run one bundle's weights under the other's fingerprint."""
    bundle = Bundle.open(shutil.copytree(bundle_of("llama", backend).path, tmp_path / "out"))

    def replace_and_load(bundle, threads):
        bundle.path.rename(tmp_path / "old")
        shutil.copytree(bundle_of("llama2", backend).path, bundle.path)
        return load_backend(bundle, threads)

    with pytest.raises(BundleError, match="replaced or moved"):
        Engine.load(bundle, backend=replace_and_load)


def test_a_loaded_bundle_outlives_its_folder(bundle_of, tmp_path):
    engine = Engine.load(Bundle.open(shutil.copytree(bundle_of("llama").path, tmp_path / "out")))
    expected = prompt_logits(engine, PROMPT)
    shutil.rmtree(tmp_path / "out")
    assert torch.equal(prompt_logits(engine, PROMPT), expected)
