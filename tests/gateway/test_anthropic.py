"""Anthropic's own client against a gateway whose worker says what the test chooses."""

import json

import anthropic
import httpx
import pytest
from anthropic.types import ErrorResponse

from kvrelay.core import limits
from kvrelay.core.errors import ComputeError, OverloadedError
from kvrelay.gateway.keys import ApiKeys
from tests.support.anthropic_sdk import ask, open_anthropic
from tests.support.scripted_agent import CALLS, SCHEMA, THOUGHT, prompt_of, say, start_thinker
from tests.support.scripted_worker import Cue

QUESTION = {"role": "user", "content": "Weather?"}
HELLO = {"messages": [QUESTION], "max_tokens": 900}
AGENT = HELLO | {
    "tools": [{"name": "weather", "input_schema": SCHEMA}],
    "thinking": {"type": "adaptive"},
}


@pytest.fixture
async def sdk(bench):
    await start_thinker(bench, plan={"http_port": 0, "keys": ApiKeys(["key"])})
    async with open_anthropic(bench, api_key="key") as sdk:
        yield sdk


async def events_of(sdk, **fields):
    """The client has checked each against its own types."""
    stream = await sdk.messages.create(model="any", stream=True, **fields)
    return [event async for event in stream]


def outline(events):
    steps = [
        (event.type, getattr(event, "index", None))
        if event.type != "content_block_delta"
        else (event.delta.type, event.index)
        for event in events
    ]
    return list(dict.fromkeys(steps))


async def test_a_thought_text_and_two_calls_go_out_and_come_back(bench, sdk):
    tokens = say(bench, f"{THOUGHT}One moment.{CALLS}")
    seeded = AGENT | {"extra_body": {"seed": 3}}
    whole, streamed = [await ask(sdk, way, **seeded) for way in (False, True)]
    for message in whole, streamed:
        thinking, text, first, second = message.content
        assert (thinking.thinking, text.text) == ("Look it up.", "One moment.")
        assert (first.input, second.input) == ({"city": "Köln"}, {"city": "Oslo"})
        assert (message.stop_reason, message.seed, first.name) == ("tool_use", 3, "weather")
        assert message.usage.output_tokens == len(tokens)
        assert 0 < message.usage.output_tokens_details.thinking_tokens < len(tokens)
    assert [call.id for call in whole.content[2:]] == [call.id for call in streamed.content[2:]]

    start, stop = "content_block_start", "content_block_stop"
    assert outline(await events_of(sdk, **AGENT)) == [
        ("message_start", None),
        *((step, 0) for step in (start, "thinking_delta", "signature_delta", stop)),
        *((step, 1) for step in (start, "text_delta", stop)),
        *((step, index) for index in (2, 3) for step in (start, "input_json_delta", stop)),
        ("message_delta", None),
        ("message_stop", None),
    ]

    say(bench, "Wet.")
    results = [
        {"type": "tool_result", "tool_use_id": call.id, "content": sky}
        for call, sky in zip(streamed.content[2:], ("Drizzle", "Sleet"), strict=True)
    ]
    history = [QUESTION, streamed.to_param(), {"role": "user", "content": results}]
    last = await ask(sdk, False, **AGENT | {"messages": history})
    assert ([block.text for block in last.content], last.stop_reason) == (["Wet."], "end_turn")
    assert all(said in prompt_of(bench) for said in ("Look it up.", "Köln", "Drizzle", "Sleet"))


async def test_an_omitted_thought_travels_in_its_signature(bench, sdk):
    hidden = HELLO | {"thinking": {"type": "adaptive", "display": "omitted"}}
    for streamed in False, True:
        say(bench, f"{THOUGHT}Wet.")
        message = await ask(sdk, streamed, **hidden)
        assert message.content[0].thinking == "" and "Look" not in message.to_json()
        await ask(sdk, False, **hidden | {"messages": [QUESTION, message.to_param(), QUESTION]})
        assert "Look it up." in prompt_of(bench)


async def test_a_call_that_is_cut_short_is_no_call(bench, sdk):
    cut = AGENT | {"max_tokens": len(say(bench, CALLS[: CALLS.index("slo")])) - 1}
    say(bench, CALLS)
    message = await ask(sdk, False, **cut)
    assert [call.input for call in message.content] == [{"city": "Köln"}]
    events = await events_of(sdk, **cut)
    assert message.stop_reason == events[-2].delta.stop_reason == "max_tokens"
    steps = outline(events)
    assert ("content_block_stop", 0) in steps and ("input_json_delta", 1) in steps
    assert ("content_block_stop", 1) not in steps


async def test_why_an_answer_stops(bench, sdk):
    say(bench, "one, two, three " * 10)
    bench.decode[0].info.context_length = 128
    await bench.gateway.fleet.poll()
    count = await sdk.messages.count_tokens(model="any", messages=[QUESTION])
    for streamed in False, True:
        message = await ask(sdk, streamed, **HELLO, stop_sequences=["four", " two"])
        assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", " two")
        assert message.content[0].text == "one,"
        message = await ask(sdk, streamed, **HELLO | {"max_tokens": 0})
        assert (message.stop_reason, message.content) == ("max_tokens", [])
        assert message.usage.output_tokens == 0
    say(bench, "one, two, three " * 100)
    message = await ask(sdk, False, **HELLO)
    assert message.stop_reason == "model_context_window_exceeded"
    assert message.usage.output_tokens == 128 - count.input_tokens
    for length in 600, 900_000:
        long = [{"role": "user", "content": "a1" * (length // 2)}]
        with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
            await ask(sdk, True, messages=long, max_tokens=1)


async def test_counts_agree_with_the_prompt_that_the_worker_gets(bench, sdk):
    say(bench, "Wet.")
    prefill = [QUESTION, {"role": "assistant", "content": "It is"}]
    opening = (await events_of(sdk, **AGENT | {"messages": prefill}))[0].message
    assert prompt_of(bench).endswith("It is")
    counted = {name: AGENT[name] for name in ("tools", "thinking")} | {"messages": prefill}
    counts = [
        await sdk.messages.count_tokens(model="any", **counted),
        await sdk.beta.messages.count_tokens(model="any", betas=["a-beta"], **counted),
        opening.usage,
    ]
    length = len(bench.decode[0].requests[-1].prompt.token_ids)
    assert [count.input_tokens for count in counts] == [length] * 3
    assert (await sdk.beta.messages.create(model="any", **HELLO)).content[0].text == "Wet."


async def test_a_fault_is_a_status_until_the_stream_begins_and_then_an_event(bench, sdk):
    say(bench, "one, two, three")
    worker = bench.decode[0]
    for streamed in False, True:
        worker.cues.append(Cue(OverloadedError("the queue is full")))
        with pytest.raises(anthropic.OverloadedError) as refused:
            await ask(sdk, streamed, **HELLO)
        assert ErrorResponse.model_validate(refused.value.body).error.type == "overloaded_error"
        assert refused.value.request_id == refused.value.body["request_id"]
        assert refused.value.response.headers["retry-after"]

        worker.cues.append(Cue(ComputeError("the logits are not numbers"), tokens=2))
        with pytest.raises(anthropic.APIStatusError, match="not numbers") as failed:
            await ask(sdk, streamed, **HELLO)
        assert ErrorResponse.model_validate(failed.value.body).error.type == "api_error"
        assert failed.value.status_code == (200 if streamed else 500)


async def test_keys_and_refusals(bench, sdk, monkeypatch):
    say(bench, "Wet.")
    async with open_anthropic(bench, auth_token="key") as by_bearer:
        assert (await ask(by_bearer, False, **HELLO)).content[0].text == "Wet."
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        await ask(sdk.with_options(api_key="wrong"), True, **HELLO)

    monkeypatch.setattr(limits, "MAX_REQUEST_BYTES", 4096)
    document = {"messages": [{"role": "user", "content": [{"type": "tool_use"}]}]}
    base = f"http://127.0.0.1:{bench.http_port}/v1/messages"
    async with httpx.AsyncClient(
        trust_env=False, headers={"x-api-key": "key"}, verify=False
    ) as http:
        for method, path, body, status, kind, cause in [
            ("POST", "", "{", 400, "invalid_request_error", "not valid JSON"),
            ("POST", "/count_tokens", json.dumps(document), 400, "invalid_request_error", "[0]: a"),
            ("POST", "", " " * 5000, 413, "request_too_large", "4096 bytes"),
            ("POST", "/batches", "{}", 404, "not_found_error", "/v1/messages/count_tokens"),
            ("GET", "", "", 405, "invalid_request_error", "there is no GET"),
        ]:
            response = await http.request(method, base + path, content=body)
            reply = response.json()
            assert (response.status_code, reply["type"]) == (status, "error")
            assert reply["error"]["type"] == kind and cause in reply["error"]["message"]
