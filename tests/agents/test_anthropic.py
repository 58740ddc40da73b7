"""A real model completes a task of two tools through Anthropic's client."""

import pytest

from tests.support import agent_task
from tests.support.anthropic_sdk import ask, open_anthropic

pytestmark = pytest.mark.slow

TOOLS = [
    {"name": each["name"], "description": each["description"], "input_schema": each["parameters"]}
    for each in agent_task.FUNCTIONS
]


@pytest.fixture(scope="module")
def gateway(granite):
    with granite.extra_gateway("--http-port", 0) as (gateway, _):
        yield gateway


@pytest.mark.parametrize("streamed", [False, True])
async def test_the_task(gateway, streamed):
    task, history = agent_task.Task(), [{"role": "user", "content": agent_task.QUESTION}]
    prompt = {"system": agent_task.SYSTEM, "tools": TOOLS, "messages": history}
    async with open_anthropic(gateway) as sdk:
        for _ in range(agent_task.MAX_TURNS):
            message = await ask(
                sdk, streamed, **prompt, max_tokens=200, extra_body={"temperature": 0}
            )
            if message.stop_reason != "tool_use":
                break
            results = [
                {"type": "tool_result", "tool_use_id": b.id, "content": task.run(b.name, b.input)}
                for b in message.content
                if b.type == "tool_use"
            ]
            history += [message.to_param(), {"role": "user", "content": results}]
        count = await sdk.messages.count_tokens(model="any", **prompt)
    assert message.stop_reason == "end_turn"
    task.check(message.content[0].text)
    usage = message.usage
    assert usage.input_tokens + usage.cache_read_input_tokens == count.input_tokens
    assert usage.cache_read_input_tokens > usage.input_tokens
