"""Score on gRPC, from the gateway to the engine."""

import asyncio

import grpc
import pytest

from kvrelay.core import limits
from kvrelay.v1 import inference_pb2 as pb
from tests.workers.fleet import picture, text


def asking(ids, **fields):
    return pb.ScoreRequest(token_ids=pb.TokenIds(ids=ids), **fields)


async def generated(stack, **input):
    """The log probabilities of a sampled answer, with two alternatives each."""
    request = pb.GenerateRequest(
        **input, max_tokens=20, logprobs=2, ignore_eos=True, sampling=pb.SamplingParams(seed=3)
    )
    return [p async for event in stack.stub.Generate(request) for p in event.delta.logprobs]


async def test_a_token_scores_what_generate_reported_for_it(stack):
    await stack.start(backend="executorch", prefill=1)
    prompt = text(150)
    answer = await generated(stack, token_ids=pb.TokenIds(ids=prompt))
    ids = [*prompt, *(position.chosen.token_id for position in answer)]

    tail = await stack.stub.Score(asking(ids, start=150, top_logprobs=2))
    assert (list(tail.token_ids), list(tail.logprobs)) == (ids, answer)
    assert tail.usage == pb.Usage(prompt_tokens=170, cached_tokens=128)
    whole = await stack.stub.Score(asking(ids, top_logprobs=2))
    assert (len(whole.logprobs), whole.logprobs[149:]) == (169, answer)
    salted = await stack.stub.Score(asking(ids, start=150, top_logprobs=2, cache_salt="a"))
    assert (salted.logprobs, salted.usage.cached_tokens) == (tail.logprobs, 0)
    assert stack.bench.metric("requests_total", outcome="scored") == 3
    assert stack.bench.metric("generated_tokens_total") == 20


async def test_a_chat_with_an_image_is_scored(stack):
    await stack.start("smolvlm")

    async def scores(colour):
        parts = [pb.Part(image=pb.Image(data=picture(colour).data)), pb.Part(text="What is it?")]
        chat = pb.Chat(messages=[pb.Message(role=pb.ROLE_USER, parts=parts)])
        scored = await stack.stub.Score(pb.ScoreRequest(chat=chat))
        tokens = await stack.stub.Tokenize(pb.TokenizeRequest(chat=chat))
        assert [each.chosen.token_id for each in scored.logprobs] == tokens.token_ids[1:]
        return [each.chosen.logprob for each in scored.logprobs]

    red, blue = await scores("red"), await scores("blue")
    assert red[0] == pytest.approx(blue[0], abs=1e-4)
    assert red[-1] != pytest.approx(blue[-1], abs=1e-4)


async def scoring_worker(stack, steps):
    """The decode worker that takes the next request, once it has done `steps` steps of it."""
    for node in stack.decode:
        node.brake.allow(steps)
    await stack.bench.until(lambda: any(node.brake.holding for node in stack.decode))
    return next(node for node in stack.decode if node.brake.holding)


async def test_scores_are_the_same_after_their_worker_dies(stack):
    await stack.start(backend="executorch", decode=2)
    call = asyncio.ensure_future(stack.stub.Score(asking(text(600), top_logprobs=3)))
    victim = await scoring_worker(stack, steps=4)
    (survivor,) = (node for node in stack.decode if node is not victim)
    jobs, admit = [], survivor.engine.sequence
    survivor.engine.sequence = lambda job, *rest: jobs.append(job) or admit(job, *rest)
    survivor.brake.allow()
    victim.brake.crash = True
    victim.brake.allow()
    moved = await call

    assert stack.bench.metric("migrations_total", stage="prefill", cause="fault") == 1
    assert 1 < jobs[0].score_from < 600
    unharmed = await stack.stub.Score(asking(text(600), top_logprobs=3))
    assert len(moved.logprobs) == 599
    assert moved.logprobs == unharmed.logprobs


async def test_a_cancelled_call_stops_the_work(stack):
    await stack.start()
    call = stack.stub.Score(asking(text(1500)))
    worker = await scoring_worker(stack, steps=1)
    call.cancel()
    await stack.bench.until(lambda: worker.metric("streams_total", code="CANCELLED"))
    worker.brake.allow()
    await worker.idle()
    assert worker.status.prompt_positions < 200
    assert stack.bench.metric("requests_total", outcome="cancelled") == 1


async def test_the_ends_of_the_range_and_refusals(stack, monkeypatch):
    await stack.start()
    assert not (await stack.stub.Score(asking([100]))).logprobs
    assert not (await stack.stub.Score(asking(text(9), start=9))).logprobs
    monkeypatch.setattr(limits, "MAX_PROMPT_LOGPROBS", 30)
    assert len((await stack.stub.Score(asking(text(11), top_logprobs=2))).logprobs) == 10
    for request, cause in (
        (asking(text(12), top_logprobs=2), "33 log probabilities; the limit is 30"),
        (asking(text(9), start=10), "only 9 tokens"),
        (asking(text(2), top_logprobs=21), "from 0 to 20"),
        (asking(text(3000)), "context"),
        (asking([100, 100_000]), "outside the vocabulary"),
        (pb.ScoreRequest(), "no prompt"),
    ):
        with pytest.raises(grpc.aio.AioRpcError, match=cause) as caught:
            await stack.stub.Score(request)
        assert caught.value.code() is grpc.StatusCode.INVALID_ARGUMENT
    assert stack.bench.metric("requests_total", outcome="invalid_argument") == 6
