"""The split is invisible, and it is real."""

import asyncio
from dataclasses import replace

import grpc
import numpy as np
import pytest

from kvrelay.core.cache_layout import BLOCK_SIZE
from kvrelay.core.job import PrefillResult, Prompt
from kvrelay.core.sampling import Constraint, Sampling
from kvrelay.engine.capacity import whole_layout
from kvrelay.rpc.kv_codec import KVEncoder
from kvrelay.rpc.worker_messages import prompt_from_proto
from kvrelay.v1 import inference_pb2
from kvrelay.v1.worker_pb2 import PrefillResponse
from tests.support.lowering import on_executorch
from tests.support.tiny_models import CONTEXT, FAMILIES, VISION_FAMILIES
from tests.workers.fleet import CHUNK, failure_of, job_of, picture, text


def resealed(fleet, change_kv=lambda chunk: chunk.data, **change_result):
    """A rewrite that alters a handoff and mends its checksums, as no accident could."""

    def rewrite(request, events):
        header, *chunks, last = events
        prompt = prompt_from_proto(request.prompt)
        data = (change_kv(event.chunk) for event in chunks)
        encoder = KVEncoder(prompt, whole_layout(fleet.bundle).groups, lambda *_: next(data))
        yield header
        for chunk in (event.chunk for event in chunks):
            sent = encoder.chunks(chunk.group, chunk.start, chunk.start + chunk.count)
            yield from map(PrefillResponse.FromString, sent)
        result = PrefillResult(len(prompt), last.trailer.hidden, last.trailer.cross_mask)
        yield PrefillResponse.FromString(encoder.trailer(replace(result, **change_result), 0.0))

    return rewrite


async def test_the_decode_worker_computes_none_of_the_prompt(fleet):
    prefill, decode = await fleet.pair()
    before = prefill.status, decode.status
    job = job_of(text(200))
    answer = await decode.ask(job, prefill)

    assert answer.tokens == await fleet.alone(job)
    assert decode.status.prompt_positions == before[1].prompt_positions
    assert prefill.status.prompt_positions == before[0].prompt_positions + 200
    assert prefill.status.generated_tokens == before[0].generated_tokens
    started = answer.started
    assert (started.prefill_worker, started.decode_worker) == ("prefill-0", "decode-1")
    assert (started.start_pos, started.kv_bytes) == (200, 200 * fleet.position_bytes)
    assert started.handoff_ms < started.prefill_ms


async def test_the_relayed_kv_decides_the_answer(fleet):
    prefill, decode = await fleet.pair(prefix_cache=False)
    asked, other = job_of(text(100, seed=1)), job_of(text(100, seed=2))
    recorded = []

    def record(request, events):
        recorded.extend(events)
        return events

    await decode.ask(other, await fleet.proxy(prefill, record))
    others_kv = iter(recorded[1:-1])
    swap = resealed(fleet, lambda _: next(others_kv).chunk.data, hidden=recorded[-1].trailer.hidden)
    answer = await decode.ask(asked, await fleet.proxy(prefill, swap))
    assert answer.tokens == await fleet.alone(other) != await fleet.alone(asked)


async def test_kv_is_sent_while_prefill_goes_on(fleet):
    prefill, decode = await fleet.pair()
    written = asyncio.Event()
    write_kv = decode.worker.engine.write_kv
    decode.worker.engine.write_kv = lambda *chunk: (write_kv(*chunk), written.set())
    prefill.brake.allow(1)
    call = decode.start(job_of(text(3 * CHUNK)), prefill)
    await asyncio.wait_for(written.wait(), 120)
    assert prefill.status.pending_positions > 0
    call.cancel()


@pytest.mark.parametrize("family", on_executorch(FAMILIES))
async def test_every_family_gives_the_same_tokens_split_and_colocated(fleet, family):
    fleet.family = family
    prefill, decode = await fleet.pair(prefix_cache=False)
    prompts = [Prompt(text(70))]
    if family in VISION_FAMILIES:
        prompts.append(fleet.prompt(text(5), picture("red"), text(9)))
        prompts.append(fleet.prompt(picture("red"), text(CHUNK), picture("blue"), text(3)))
    for job in map(job_of, prompts):
        assert (await decode.ask(job, prefill)).tokens == await fleet.alone(job)
    assert decode.status.images_encoded == 0
    colocated = await decode.ask(job)
    assert colocated.tokens == await fleet.alone(job)
    assert (colocated.started.prefill_worker, colocated.started.kv_bytes) == ("decode-1", 0)


@pytest.mark.slow
async def test_cross_attention_needs_its_kv_and_its_mask_row(fleet):
    fleet.family = "mllama"
    prefill, decode = await fleet.pair(prefix_cache=False)
    job = job_of(fleet.prompt(picture("red"), text(9), picture("blue"), text(4)))
    expected = await fleet.alone(job)

    def blank_cross(chunk):
        return bytes(len(chunk.data)) if chunk.group == 1 else chunk.data

    def without_cross(request, events):
        return [event for event in events if event.chunk.group != 1]

    assert (await decode.ask(job, await fleet.proxy(prefill, resealed(fleet)))).tokens == expected
    blanked = await decode.ask(job, await fleet.proxy(prefill, resealed(fleet, blank_cross)))
    assert blanked.tokens != expected
    for rewrite in (without_cross, resealed(fleet, cross_mask=b"")):
        failure = await failure_of(decode.start(job, await fleet.proxy(prefill, rewrite)))
        assert failure.code() is grpc.StatusCode.DATA_LOSS


async def test_prompt_lengths_around_a_block_a_chunk_and_the_context(fleet):
    prefill, decode = await fleet.pair(prefix_cache=False)
    around = [edge + offset for edge in (BLOCK_SIZE, CHUNK) for offset in (-1, 0, 1)]
    for length in (1, *around, CONTEXT - 1):
        job = job_of(text(length), max_tokens=min(3, CONTEXT - length))
        answer = await decode.ask(job, prefill)
        assert answer.tokens == await fleet.alone(job)
        assert answer.started.start_pos == length
    for length in (CONTEXT, CONTEXT + 1):
        failure = await failure_of(decode.start(job_of(text(length), max_tokens=1), prefill))
        assert failure.code() is grpc.StatusCode.INVALID_ARGUMENT
        assert str(length) in failure.details() and str(CONTEXT) in failure.details()


async def test_answers_that_end_at_once(fleet):
    prefill, decode = await fleet.pair()
    first = (await fleet.alone(job_of(text(10))))[0].id
    for job, count, reason in [
        (job_of(text(10), max_tokens=1), 1, inference_pb2.FINISH_REASON_LENGTH),
        (job_of(text(10), max_tokens=2), 2, inference_pb2.FINISH_REASON_LENGTH),
        (job_of(text(10), stop_token_ids=frozenset({first})), 1, inference_pb2.FINISH_REASON_STOP),
    ]:
        answer = await decode.ask(job, prefill)
        assert answer.tokens == await fleet.alone(job)
        assert (len(answer.tokens), answer.tokens[-1].finish_reason) == (count, reason)


async def test_stale_nans_in_reused_blocks_change_nothing(fleet):
    prefill, decode = await fleet.pair(prefix_cache=False, contexts=1)
    await decode.ask(job_of(text(500)), prefill)
    for node in (prefill, decode):
        await node.idle()
        node.engine.pool.data.view(np.uint8).fill(0xFF)
    job = job_of(text(5, seed=3))
    assert (await decode.ask(job, prefill)).tokens == await fleet.alone(job)


async def test_a_request_among_eight_others_equals_its_solo_run(fleet):
    prefill, decode = await fleet.pair()
    jobs = [job_of(text(10 + 31 * seed, seed), max_tokens=12) for seed in range(9)]
    jobs[0] = replace(jobs[0], sampling=Sampling(temperature=0, seed=0))
    answers = await asyncio.gather(*(decode.ask(job, prefill) for job in jobs))
    assert [answer.tokens for answer in answers] == [await fleet.alone(job) for job in jobs]


@pytest.mark.parametrize("constraint", [None, Constraint("regex", ("[a-m]{60}",))])
async def test_an_answer_resumes_exactly_on_other_workers(fleet, constraint):
    prefill, decode = await fleet.pair()
    sampling = Sampling(seed=5, repetition_penalty=1.3, frequency_penalty=1.0)
    job = job_of(text(60), max_tokens=10, sampling=sampling, constraint=constraint)
    whole = await fleet.alone(job)
    for done in (1, 4, 9):
        resumed = replace(job, generated=tuple(token.id for token in whole[:done]))
        answer = await decode.ask(resumed, prefill)
        assert answer.tokens == whole[done:]
        assert answer.started.start_pos == 60 + done
