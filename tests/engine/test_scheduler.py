"""The scheduler, driven with made-up tokens in place of a model."""

import itertools
import time
from collections import Counter
from concurrent.futures import Future
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvrelay.core import limits
from kvrelay.core.cache_layout import BLOCK_SIZE
from kvrelay.core.config import ModelConfig, TextConfig, VisionConfig
from kvrelay.core.errors import OverloadedError
from kvrelay.core.fairness import NORMAL
from kvrelay.core.job import Job, PlacedImage, Prompt, TokenRange
from kvrelay.core.layers import AttentionLayer, Experts, Heads, Rotary
from kvrelay.core.request import Image
from kvrelay.engine.cache.manager import CacheManager
from kvrelay.engine.scheduler import Scheduler
from kvrelay.engine.sequence import Sequence, SequenceStatus
from kvrelay.engine.settings import EngineSettings

CONFIG = ModelConfig(
    "smolvlm",
    TextConfig(64, 512, 4096, 1e-5, (AttentionLayer(Heads(4, 2, 16), 128, Rotary(1e4)),) * 2),
    VisionConfig(32, 2, 2, tile_size=512, patch_size=16, positions_per_tile=4),
)


def scheduler_of(blocks, options, clock=time.monotonic, config=CONFIG):
    cache = CacheManager(config, blocks, options, copy_block=lambda *_: None, clock=clock)
    return Scheduler(config, cache, options, clock)


def submit(
    scheduler,
    length,
    arrival=0,
    token=1,
    max_tokens=1,
    generated=(),
    images=(),
    caller="",
    priority=NORMAL,
):
    prompt = Prompt((token,) * length, images)
    job = Job(prompt, max_tokens=max_tokens, generated=generated, priority=priority)
    sequence = Sequence(job, arrival, caller=caller)
    sequence.status = SequenceStatus.GENERATING
    scheduler.add(sequence)
    return sequence


def run_step(scheduler):
    """Returns the plan, and the sequences that finished."""
    scheduler.admit()
    plan, finished = scheduler.schedule(), []
    assert set(plan.sample) == {s for s, count in plan.work if count == s.num_uncomputed_tokens}
    for sequence, count in plan.work:
        assert sequence.num_computed_tokens + count <= len(sequence.block_tables[0]) * BLOCK_SIZE
        scheduler.cache.mark_computed(sequence, sequence.num_computed_tokens + count)
        if not sequence.num_uncomputed_tokens:
            sequence.token_ids.append(7)
            if sequence.generated == sequence.job.max_tokens:
                scheduler.remove(sequence)
                finished.append(sequence)
    return plan, finished


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    st.lists(
        st.tuples(st.integers(1, 200), st.integers(1, 180), st.integers(1, 2)),
        min_size=1,
        max_size=8,
    ),
    st.sampled_from([1, 16, 128]),
    st.booleans(),
)
def test_a_tight_pool_finishes_every_request_and_leaks_nothing(requests, chunk, cache):
    options = EngineSettings(chunk_size=chunk, prefix_cache=cache, spare_rows=0)
    # Each look at the clock is a second, so that overtaking often runs out of time.
    scheduler = scheduler_of(6, options, clock=itertools.count().__next__)
    for arrival, (length, max_tokens, token) in enumerate(requests):
        submit(scheduler, length, arrival, token, max_tokens, caller=str(token))
    done = {}
    for _ in range(30_000):
        if len(done) == len(requests):
            break
        plan, finished = run_step(scheduler)
        assert plan.work or plan.preempted, "the scheduler is stuck"
        assert sum(count for _, count in plan.work if count > 1) <= chunk
        written = [
            s.block_tables[0][(s.num_computed_tokens - 1) // BLOCK_SIZE]
            for s, _ in plan.work
            if s.block_tables
        ]
        assert len(written) == len(set(written))
        for victim in plan.preempted:
            assert victim.arrival > min(set(range(len(requests))) - set(done), default=-1)
            length, max_tokens, token = requests[victim.arrival]
            generated = (7,) * victim.generated
            submit(
                scheduler, length, victim.arrival, token, max_tokens, generated, (), victim.caller
            )
        done |= {sequence.arrival: sequence.generated for sequence in finished}
        assert not any(sequence.block_tables for sequence in scheduler.waiting)
    assert done == {arrival: request[1] for arrival, request in enumerate(requests)}
    assert scheduler.cache.allocator.in_use == 0


def test_a_short_prompt_overtakes_a_long_one_and_an_image():
    scheduler = scheduler_of(64, EngineSettings())
    submit(scheduler, 1500, arrival=0)
    submit(scheduler, 20, arrival=1, images=(PlacedImage(Image(b""), (TokenRange(2, 4),)),))
    assert run_step(scheduler)[0].encode is not None
    short = submit(scheduler, 30, arrival=2, token=2)
    assert run_step(scheduler)[1] == [short]


def test_endless_short_prompts_do_not_starve_a_long_one():
    scheduler = scheduler_of(64, EngineSettings(prefix_cache=False))
    long = submit(scheduler, 1000)
    for arrival in range(1, 50):
        submit(scheduler, 128, arrival)
        run_step(scheduler)
    assert long.generated == 1


def test_a_full_queue_refuses_at_once_and_keeps_nothing():
    scheduler = scheduler_of(2, EngineSettings(max_waiting=1))
    submit(scheduler, 128, arrival=0)
    waiting = submit(scheduler, 1, arrival=1)
    with pytest.raises(OverloadedError):
        submit(scheduler, 1, arrival=2)
    assert scheduler.waiting == [waiting]


@pytest.mark.parametrize(("length", "cached"), [(64, 0), (65, 64), (128, 64), (129, 128)])
def test_a_cache_hit_leaves_one_position_to_compute(length, cached):
    scheduler = scheduler_of(16, EngineSettings(chunk_size=512))
    submit(scheduler, 200)
    run_step(scheduler)
    assert submit(scheduler, length).num_cached_tokens == cached


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


def test_what_fits_goes_ahead_of_long_prompts_however_long_they_have_waited():
    clock = Clock()
    scheduler = scheduler_of(5 * 20 + 3, EngineSettings(), clock)
    for arrival in range(10):
        submit(scheduler, 20 * BLOCK_SIZE - 1, arrival, token=arrival)
    for arrival in range(10, 200):
        if not scheduler.running:
            break
        clock.now += limits.MAX_OVERTAKEN_SECONDS
        short = submit(scheduler, 10, arrival)
        plan, finished = run_step(scheduler)
        assert short in finished
        assert [s for s, _ in plan.work if s not in finished] == []  # no part of a long prompt
        assert not run_step(scheduler)[0].preempted
    assert not scheduler.waiting and not scheduler.running


def test_the_oldest_gets_its_blocks_from_those_that_overtook_it_once_its_time_is_up():
    clock = Clock()
    scheduler = scheduler_of(8, EngineSettings(prefix_cache=False), clock)
    first = submit(scheduler, 3 * BLOCK_SIZE, arrival=0)
    oldest = submit(scheduler, 7 * BLOCK_SIZE - 1, arrival=1)
    young = [submit(scheduler, 2, arrival, max_tokens=50) for arrival in (2, 3)]
    while first in scheduler.running:
        run_step(scheduler)
    run_step(scheduler)

    clock.now += limits.MAX_OVERTAKEN_SECONDS - 1
    young.append(submit(scheduler, 2, arrival=4, max_tokens=50))
    assert not run_step(scheduler)[0].preempted and scheduler.running == young

    clock.now += 1
    too_late = submit(scheduler, 2, arrival=5)
    assert scheduler.waiting == [oldest, too_late]
    assert run_step(scheduler)[0].preempted == [young[2], young[1]]
    assert scheduler.admit() == [oldest]


def test_a_step_deep_in_a_prompt_has_fewer_rows():
    scheduler = scheduler_of(64, EngineSettings())
    sequence, rows = submit(scheduler, 3072), {}
    while not sequence.generated:
        start = sequence.num_computed_tokens
        ((_, rows[start]),) = run_step(scheduler)[0].work
    assert (rows[0], rows[896], rows[1024], rows[2048]) == (128, 128, 64, 32)


@pytest.mark.parametrize(
    ("count", "chunk", "alone"), [(4, 128, 256), (128, 128, 512), (2, 128, 128), (128, 8, 32)]
)
def test_experts_get_longer_chunks_only_while_no_answer_waits(count, chunk, alone):
    layer = replace(CONFIG.text.layers[0], experts=Experts(count, 2, 64))
    config = ModelConfig("mixtral", replace(CONFIG.text, layers=(layer,) * 2))
    scheduler = scheduler_of(64, EngineSettings(chunk_size=chunk), config=config)
    submit(scheduler, alone, max_tokens=9)
    prompt = submit(scheduler, 900, arrival=1, token=2)
    assert [rows for _, rows in run_step(scheduler)[0].work] == [alone]
    assert dict(run_step(scheduler)[0].work)[prompt] == chunk - 1
    assert EngineSettings(chunk_size=1).prompt_chunk(config.text) == 1


@pytest.mark.parametrize(("depth", "rows"), [(65_472, 32), (65_536, 16), (196_608, 8)])
def test_a_step_at_a_great_depth_does_no_more_attention(depth, rows):
    scheduler = scheduler_of(4096, EngineSettings(prefix_cache=False))
    sequence = submit(scheduler, depth + 200)
    scheduler.cache.mark_computed(sequence, depth)
    assert scheduler.schedule().work == [(sequence, rows)]


def test_a_caller_with_every_place_leaves_room_and_speed_for_another():
    scheduler = scheduler_of(200, EngineSettings(spare_rows=4))
    crowd = [submit(scheduler, 8, n, max_tokens=50, caller="crowd") for n in range(128)]
    with pytest.raises(OverloadedError):
        submit(scheduler, 8, 128, caller="crowd")
    other = submit(scheduler, 30, 129, max_tokens=50, caller="other")
    assert other in run_step(scheduler)[0].sample
    while not all(sequence.generated for sequence in crowd[:64]):
        run_step(scheduler)

    steps = [run_step(scheduler)[0].sample for _ in range(26)]
    assert all(other in step and len(step) == 1 + 1 + 4 for step in steps)
    turns = Counter(sequence for step in steps for sequence in step)
    assert {turns[sequence] for sequence in crowd[:64]} == {2, 3}

    scheduler.remove(other)
    assert len(run_step(scheduler)[0].sample) == 64


@pytest.mark.parametrize("callers", [1, 2, 16])
def test_equal_callers_keep_the_whole_batch(callers):
    scheduler = scheduler_of(64, EngineSettings())
    for arrival in range(32):
        submit(scheduler, 1, arrival, max_tokens=5, caller=str(arrival % callers))
    assert len(run_step(scheduler)[0].sample) == 32


def test_only_a_few_images_are_read_ahead_unless_those_are_slow():
    clock = Clock()
    clock.now = 100.0
    scheduler = scheduler_of(64, EngineSettings(), clock)
    for arrival in range(24):
        submit(scheduler, 20, arrival, images=(PlacedImage(Image(b""), (TokenRange(2, 4),)),))

    def begun():
        while sequence := scheduler.schedule().encode:
            sequence.encoding, sequence.reading = iter(()), Future()
        return [sequence for sequence in scheduler.running if sequence.reading]

    assert len(begun()) == 4
    clock.now += 1
    reading = begun()
    assert len(reading) == 8
    reading[0].reading.set_result(None)
    clock.now += 1
    assert scheduler.schedule().encode is reading[0]


@settings(derandomize=True, deadline=None, max_examples=40)
@given(
    st.lists(st.tuples(st.integers(0, 6), st.integers(1, 100)), min_size=2, max_size=6),
    st.sampled_from([16, 50, 128]),
)
def test_prompts_that_begin_alike_compute_each_shared_block_about_once(requests, chunk):
    scheduler, computed = scheduler_of(64, EngineSettings(chunk_size=chunk)), 0
    for number, (steps_before, own) in enumerate(requests):
        for _ in range(steps_before):
            computed += sum(count for _, count in run_step(scheduler)[0].work)
        sequence = Sequence(Job(Prompt((1,) * 320 + (2 + number,) * own)), number, str(number))
        sequence.status = SequenceStatus.GENERATING
        scheduler.add(sequence)
    while scheduler.running:
        computed += sum(count for _, count in run_step(scheduler)[0].work)

    # One that takes over in the middle of a block begins that block again.
    assert 0 <= computed - 320 - sum(own for _, own in requests) < BLOCK_SIZE * (len(requests) - 1)
    assert computed + scheduler.cache.cached_positions == sum(320 + own for _, own in requests)
    assert scheduler.cache.allocator.in_use == 0
