"""A prompt that does not fit, and one that takes long: what agents need to see of each."""

import asyncio
import json

import anthropic
import openai
import pytest

from kvrelay.core.errors import PromptTooLongError
from tests.http.bodies import HELLO
from tests.support.anthropic_sdk import ask
from tests.support.scripted_agent import start_agents
from tests.support.scripted_worker import Cue

BODIES = {
    "chat/completions": {"messages": HELLO},
    "completions": {"prompt": "hi"},
    "responses": {"input": "hi"},
    "messages": {"messages": HELLO, "max_tokens": 9},
}


async def test_a_full_context_has_the_code_and_the_words_on_which_agents_compact(agent):
    long = "word " * agent.gateway.context
    history, sdk = [{"role": "user", "content": long}], agent.openai
    for stream in False, True:
        for create, fields in [
            (sdk.chat.completions.create, {"messages": history}),
            (sdk.responses.create, {"input": long}),
            (sdk.completions.create, {"prompt": ["short", long]}),
        ]:
            with pytest.raises(
                openai.BadRequestError, match="exceeds the context window"
            ) as caught:
                await create(model="any", stream=stream, **fields)
            assert caught.value.code == "context_length_exceeded"
        with pytest.raises(anthropic.BadRequestError, match="prompt is too long: the prompt has"):
            await ask(agent.anthropic, stream, messages=history, max_tokens=9)
    # Another refusal that quotes those words is not taken for one.
    quoted = {"must hold both the prompt and the answer": 1, **BODIES["messages"]}
    assert "too long" not in (await agent.http.post("/v1/messages", json=quoted)).text


def is_keep_alive(event):
    if "choices" in event:
        (choice,) = event["choices"]
        return not (choice.get("delta") or choice.get("text") or choice["finish_reason"])
    return event["type"] in ("ping", "response.in_progress")


async def test_every_api_fills_a_silence_with_its_own_event(bench):
    await start_agents(bench, keep_alive_seconds=0.02)
    for path, body in BODIES.items():
        for tokens in None, 1:
            go_on, events = asyncio.Event(), []
            bench.decode[0].cues.append(Cue(go_on, tokens))
            async with bench.http.stream(
                "POST", f"/v1/{path}", json=body | {"stream": True}
            ) as got:
                async for line in got.aiter_lines():
                    events += [json.loads(line[6:])] if line.startswith("data: {") else []
                    if len(events) > 3 and all(map(is_keep_alive, events[-3:])):
                        go_on.set()
            assert go_on.is_set() and not is_keep_alive(events[-1])
            if path == "responses":
                assert [event["sequence_number"] for event in events] == list(range(len(events)))


async def test_the_sdks_build_the_same_answer_around_keep_alives(bench):
    await start_agents(bench, keep_alive_seconds=0.02)
    go_on, text = asyncio.Event(), ""
    bench.decode[0].cues.append(Cue(go_on, 1))
    async with bench.openai.responses.stream(model="any", input="hi") as stream:
        async for event in stream:
            text = getattr(event, "snapshot", text)
            if text and event.type == "response.in_progress":
                assert event.response.output_text == text
                go_on.set()
    assert text == "Fine."


async def test_a_refusal_after_a_long_wait_is_an_event(bench, monkeypatch):
    await start_agents(bench, keep_alive_seconds=0.02)
    refuse = asyncio.Event()

    async def wait_and_refuse(*_):
        await refuse.wait()
        raise PromptTooLongError("no room")

    monkeypatch.setattr(bench.gateway, "_prepare", wait_and_refuse)
    async with bench.http.stream(
        "POST", "/v1/responses", json={"input": "a", "stream": True}
    ) as got:
        refuse.set()
        *_, error, failed = (await got.aread()).decode().split("data: ")
    error, failed = (json.loads(event.splitlines()[0]) for event in (error, failed))
    assert (
        error["error"]["code"] == failed["response"]["error"]["code"] == "context_length_exceeded"
    )
