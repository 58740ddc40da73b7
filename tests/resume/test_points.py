"""An answer that is resumed after any of its tokens has exactly the events that were missing."""

import json
import random

import grpc
import pytest
from google.protobuf.json_format import MessageToDict

from kvrelay.v1 import inference_pb2 as pb

CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Tromsø", "東京"]}},
    "required": ["city"],
}
TOOL = {"name": "weather", "parameters": json.dumps(CITY | {"additionalProperties": False})}
CHAT = {"messages": [{"role": "ROLE_USER", "parts": [{"text": "Hello"}]}]}
CASES = {
    "sampled": {"max_tokens": 8, "ignore_eos": True, "sampling": {"frequency_penalty": 1}},
    "multi-byte, in a grammar": {"constraint": {"regex": "(東京|Ørje|🙂){3}"}, "logprobs": 1},
    "in a stop string": {"constraint": {"regex": "ab 東 ab 東京 and on"}, "stop": ["b 東京 a"]},
    "held back and let go": {"constraint": {"regex": "x ab 東"}, "stop": ["ab 東京"]},
    "in a call": {
        "chat": CHAT | {"tools": [TOOL]},
        "tool_choice": {"mode": "TOOL_MODE_REQUIRED", "parallel": False},
    },
}


async def events_of(stub, **fields):
    *deltas, last = [e async for e in stub.Generate(pb.GenerateRequest(**{"chat": CHAT} | fields))]
    return [event.delta for event in deltas], last.summary


def point_after(deltas):
    point = pb.ResumePoint()
    point.CopyFrom([delta.resume for delta in deltas if delta.HasField("resume")][-1])
    point.token_ids.extend(token for delta in deltas for token in delta.token_ids)
    return point


def without(message, *fields):
    return {key: value for key, value in MessageToDict(message).items() if key not in fields}


async def refusal(stub, **fields):
    with pytest.raises(grpc.aio.AioRpcError) as caught:
        await events_of(stub, **fields)
    return f"{caught.value.code().name}: {caught.value.details()}"


@pytest.mark.parametrize(
    "case", [pytest.param(it, marks=[pytest.mark.slow] * (it == "in a call")) for it in CASES]
)
async def test_after_every_token(stack, case):
    await stack.start(backend="executorch")
    fields = CASES[case]  # with no seed
    deltas, summary = await events_of(stack.stub, **fields)
    summary.usage.ClearField("cached_tokens")
    assert len(deltas) > 3 and bool(summary.stop_string) == (case == "in a stop string")

    for count in range(1, len(deltas) + 1):
        rest, end = await events_of(stack.stub, **fields, resume=point_after(deltas[:count]))

        assert [without(d, "resume") for d in rest] == [
            without(d, "resume") for d in deltas[count:]
        ]
        assert end.usage.cached_tokens <= end.usage.prompt_tokens == end.stats.start_pos
        end.usage.ClearField("cached_tokens")
        assert without(end, "stats", "requestId") == without(summary, "stats", "requestId")
        assert (summary.stats.resumes, end.stats.resumes) == (0, 1)
    assert stack.bench.metric("resumes_total") == len(deltas)


async def test_a_point_that_does_not_fit_is_refused_by_name(stack):
    await stack.start()
    fields = {"max_tokens": 3, "ignore_eos": True}
    deltas, _ = await events_of(stack.stub, **fields)
    point = point_after(deltas[:2])

    for change in {"sampling": {"temperature": 0.5}}, {"stop": ["x"]}, {"text": "Other"}:
        chat = {"chat": None} if "text" in change else {}
        cause = await refusal(stack.stub, **fields | change | chat, resume=point)
        assert cause.startswith("FAILED_PRECONDITION: the answer cannot be resumed here")
    for bad, cause in (
        ({"token_ids": [200] * 4}, "has 4 tokens, and the answer can have 3"),
        ({"token_ids": [10**6]}, "outside the vocabulary"),
        ({"finish_reason": "FINISH_REASON_STOP"}, "no token_ids"),
    ):
        assert cause in await refusal(stack.stub, **fields, resume=bad)


@pytest.mark.parametrize("case", ["multi-byte, in a grammar", "in a stop string", "in a call"])
async def test_tokens_that_the_answer_could_not_have_are_invalid_and_harm_nobody(stack, case):
    await stack.start()
    deltas, _ = await events_of(stack.stub, **CASES[case], sampling={"seed": 1})
    ids, rng = point_after(deltas).token_ids, random.Random(0)

    for _ in range(12):
        wrong = [*ids[: rng.randrange(len(ids))], *rng.choices(range(100, 400), k=20)]
        cause = await refusal(stack.stub, **CASES[case], resume={"seed": 1, "token_ids": wrong})
        assert cause.startswith("INVALID_ARGUMENT"), cause

    assert (await stack.decode[0].info()).info.state == pb.WORKER_STATE_READY
