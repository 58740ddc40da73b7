"""A real model completes a two-tool task through the official openai client, across the split."""

import pytest

from tests.support import agent_task
from tests.support.openai_sdk import chat_turn, open_sdk

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("streamed", [False, True])]

ASK = {"model": "any", "temperature": 0}


@pytest.fixture(scope="module")
def sdk(granite):
    with granite.extra_gateway("--http-port", 0) as (gateway, _), open_sdk(gateway) as sdk:
        yield sdk


def response_turn(sdk, items, streamed):
    tools = [{"type": "function", **each} for each in agent_task.FUNCTIONS]
    ask = ASK | {"input": items, "tools": tools}
    ask |= {"instructions": agent_task.SYSTEM, "max_output_tokens": 100}
    if not streamed:
        return sdk.responses.create(**ask)
    with sdk.responses.stream(**ask) as stream:
        return stream.get_final_response()


def test_through_chat_completions(sdk, streamed):
    task = agent_task.Task()
    messages = [
        {"role": "system", "content": agent_task.SYSTEM},
        {"role": "user", "content": agent_task.QUESTION},
    ]
    for _ in range(agent_task.MAX_TURNS):
        reply = chat_turn(sdk, messages, streamed)
        (choice,) = reply.choices
        if choice.finish_reason != "tool_calls":
            break
        messages.append(choice.message)
        for call in choice.message.tool_calls:
            result = task.run(call.function.name, call.function.arguments)
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    assert choice.finish_reason == "stop"
    task.check(choice.message.content)
    assert reply.usage.prompt_tokens_details.cached_tokens > 0


def test_through_responses(sdk, streamed):
    task = agent_task.Task()
    items = [{"role": "user", "content": agent_task.QUESTION}]
    for _ in range(agent_task.MAX_TURNS):
        response = response_turn(sdk, items, streamed)
        assert response.status == "completed"
        if not (calls := [item for item in response.output if item.type == "function_call"]):
            break
        items += response.output
        for call in calls:
            result = {"call_id": call.call_id, "output": task.run(call.name, call.arguments)}
            items.append({"type": "function_call_output", **result})
    task.check(response.output_text)
    assert response.usage.input_tokens_details.cached_tokens > 0
