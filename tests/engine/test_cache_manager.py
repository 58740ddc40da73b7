"""Groups of layers, and what a sliding window frees and keeps, with a made-up model."""

import random
from dataclasses import replace

import pytest

from kvrelay.core.block_keys import prompt_keys
from kvrelay.core.cache_layout import BLOCK_SIZE, CacheLayout, KVDType
from kvrelay.core.config import ModelConfig, TextConfig
from kvrelay.core.job import AnswerStructure, Prompt
from kvrelay.core.layers import AttentionLayer, ConvLayer, Heads
from kvrelay.engine.sequence import SequenceStatus
from tests.engine.made_up_model import AGENT, END, Model

FULL = AttentionLayer(Heads(2, 2, 16), 64, None)
WIDE = replace(FULL, heads=Heads(2, 2, 32))
CONV = ConvLayer(64, 3, 64)


def window(size, **changes):
    return replace(FULL, window=size, **changes)


def config_of(*layers):
    return ModelConfig("llama", TextConfig(64, 512, 32_768, 1e-5, layers))


GEMMA = config_of(*[window(512)] * 5, FULL)
MISTRAL = config_of(window(512), window(512))


@pytest.mark.parametrize(
    ("layers", "groups"),
    [
        ([FULL] * 3, [(3, 0)]),
        ([window(512)] * 3, [(3, 8)]),
        ([window(32_768), FULL], [(2, 0)]),  # a window as long as the context frees nothing
        ([window(512)] * 22 + [FULL] * 4, [(4, 0), *[(4, 8)] * 5, (2, 8)]),  # Gemma 3 1B
        ([window(512)] * 4 + [WIDE], [(1, 0), (2, 8), (2, 8)]),
        ([window(65), window(66), FULL], [(1, 0), (1, 1), (1, 2)]),
        ([window(64), window(512, kv_from=0), FULL], [(1, 0), (1, 8)]),
        ([window(64), replace(FULL, kv_from=0)], [(1, 0)]),
    ],
)
def test_layers_are_grouped_by_the_widest_window_that_reads_them(layers, groups):
    layout = CacheLayout(layers, KVDType.FLOAT16, 32_768)
    counts = [sum(len(shape.layers) for shape in group.shapes) for group in layout.groups]
    assert list(zip(counts, (it.window_blocks for it in layout.groups), strict=True)) == groups
    assert sum(group.slot_bytes for group in layout.groups) == layout.position_bytes
    assert layout.kv_layout == CacheLayout(layers, KVDType.FLOAT16).kv_layout


SHAPES = {
    "full": [FULL],
    "gemma": [window(100), window(100), FULL],
    "mistral": [window(130)],
    "two windows": [window(1), window(200), FULL],
    "recurrent": [CONV, FULL],
    "recurrent with a window": [CONV, window(70), FULL],
}


@pytest.mark.parametrize("shape", SHAPES)
def test_any_mix_in_any_pool_reads_only_its_own_kv_and_leaks_nothing(shape):
    config, hits, preemptions = config_of(*SHAPES[shape]), 0, 0
    for seed in range(25):
        rng = random.Random(seed)
        chunk, said = rng.choice([16, 100, 128, 500]), [[]]
        least = Model(config, 1, chunk).cache.footprint.blocks(1100, 0)
        blocks = least + rng.choice([0, 1, 4, least, 4 * least])
        model = Model(config, blocks, chunk, prefix_cache=seed > 2)
        for _ in range(14):
            earlier = rng.choice(said)
            ids = earlier[: rng.choice([1000, rng.randint(0, len(earlier))])]
            ids += [rng.choice([END, 5, 6])] + [5] * rng.choice([0, 30, 63, 64, 200, 600])
            ids, max_tokens = ids[:1000], rng.choice([1, 1, 2, 100])
            structure = rng.choice([AGENT, AnswerStructure()])
            sequence = model.submit(ids, max_tokens, structure=structure)
            said.append(ids + [7] * max_tokens)
            if rng.random() < 0.4:
                sequence.status = SequenceStatus.IDLE
            for waiting in model.idle:
                if rng.random() < 0.4 and waiting.block_tables:
                    model.relay(waiting)
            for _ in range(rng.choice([0, 0, 1, 3, 200])):
                if model.open:
                    model.step()
            if model.scheduler.running and rng.random() < 0.15:
                model.scheduler.remove(rng.choice(model.scheduler.running))
        model.finish()
        assert sorted(model.allocator.allocate(blocks)) == list(range(blocks))
        hits, preemptions = hits + model.cache.cached_positions, preemptions + model.preemptions
    assert hits > 5000 and preemptions


@pytest.mark.parametrize("config", [GEMMA, MISTRAL], ids=["gemma", "mistral"])
class TestWindows:
    def test_a_hit_ends_at_a_message_end_or_where_two_prompts_were_seen_to_part(self, config):
        model, system = Model(config, 2000), [5] * 1000 + [END]
        assert model.cost_of(system + [6] * 3000 + [END]) == 4002
        assert model.cost_of(system + [8] * 10) == 1011 - 960
        assert model.cost_of(system + [6] * 1000 + [8] * 2000) == 4001 - 960
        assert model.cost_of(system + [6] * 1000 + [9] * 2000) == 4001 - 1984

    def test_a_prompt_within_its_window_can_be_hit_at_any_block(self, config):
        model = Model(config, 2000)
        model.cost_of([5] * 500)
        assert [model.cost_of([5] * size + [6]) for size in (64, 200, 448)] == [1, 9, 1]

    def test_a_long_text_serves_another_question(self, config):
        model, text = Model(config, 2000), [5] * 5000
        model.cost_of(text + [6] * 150)
        assert model.cost_of(text + [8] * 150) == 5150 - 4992

    def test_a_long_answer_keeps_the_windows_of_its_prompt_and_of_its_end(self, config):
        model, prompt = Model(config, 2000), [5] * 100 + [END]
        model.cost_of(prompt, max_tokens=3000)
        full, windows = len(model.layout.full), len(model.layout.windows)
        assert model.allocator.cached == full * (3100 // BLOCK_SIZE) + windows * (1 + 8)
        assert model.cost_of(prompt + [7] * 3000 + [6] * 20) == 3121 - 3072
        assert model.cost_of(prompt + [6] * 20) == 121 - 64

    def test_an_agents_hit_runs_to_its_first_new_token(self, config):
        model, prompt = Model(config, 2000), [5] * 2000
        model.cost_of(prompt, max_tokens=1500, structure=AGENT)
        assert model.cost_of(prompt + [7] * 1499 + [6] * 20, structure=AGENT) == 20
        assert model.cost_of(prompt + [6] * 20, structure=AGENT) == 20

    def test_a_block_that_was_begun_and_then_skipped_is_not_cached(self, config):
        model, start = Model(config, 2000), [5] * 1000
        model.cost_of(start, structure=AGENT)
        ids = start + [6] * 2000
        first, second = (
            model.submit(ids, status=SequenceStatus.IDLE, structure=AGENT) for _ in range(2)
        )
        model.relay(first)
        model.finish()
        assert second.num_cached_tokens == 2944
        assert model.cost_of(ids[:1030], structure=AGENT) == 30

    def test_prompts_that_arrive_together_compute_what_they_share_once(self, config):
        model = Model(config, 2000)
        for token in range(10, 18):
            model.submit([5] * 2000 + [token] * 900)
        model.finish()
        assert model.computed == 1984 + 8 * 916

    def test_a_context_keeps_its_window_even_when_it_is_computed_again(self, config):
        model, context = Model(config, 200), [5] * 2000
        keys = prompt_keys(Prompt(tuple(context)), config)
        model.allocator.protect(model.cache.keys_to_protect(keys))
        model.cost_of(context + [6] * 2000)
        for token in range(10, 40):
            model.cost_of([token] * 1000)
        assert model.cost_of(context + [8] * 10) == 2010 - 1984

    @pytest.mark.parametrize("spare", range(2, 12))
    def test_prefills_that_share_a_window_do_not_preempt_themselves_in_turn(self, config, spare):
        least = Model(config, 1).cache.footprint.blocks(2200, 0)
        model = Model(config, least + spare * least // 10, chunk=100)
        for token in range(10, 16):
            model.submit([5] * 1500 + [token] * 700, status=SequenceStatus.PREFILLING)
        for _ in range(300):
            if model.open:
                model.step()
        assert not model.open

    def test_long_prompts_that_share_a_window_are_not_preempted_in_a_full_pool(self, config):
        system = [5] * 600 + [END]
        model = Model(config, 3 * Model(config, 1).cache.footprint.blocks(3000, 0))
        model.cost_of(system)
        for token in range(10, 22):
            model.submit(system + [token] * 2000)
        model.finish()
        assert (model.preemptions, model.computed) == (0, 601 + 12 * (2601 - 576))
