"""A real model completes tasks of two tools through the Python client."""

import subprocess
import sys
from pathlib import Path

import pytest

from kvrelay.client import Message, Tool
from tests.support import agent_task

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).parents[2] / "examples/agent.py"
OPTIONS = {
    "system": agent_task.SYSTEM,
    "tools": [Tool(**each) for each in agent_task.FUNCTIONS],
    "temperature": 0,
    "max_tokens": 200,
}


def whole(client, history):
    answer = client.generate(history, **OPTIONS)
    return answer, [(call.name, call.input) for call in answer.tool_calls]


def streamed(client, history):
    """The calls are put together from the deltas alone."""
    calls = {}
    with client.stream(history, **OPTIONS) as stream:
        for piece in (piece for delta in stream for piece in delta.tool_calls):
            calls.setdefault(piece.call_index, [piece.name, ""])[1] += piece.arguments
    return stream.answer, calls.values()


@pytest.mark.parametrize("ask", [whole, streamed])
def test_the_task(granite, ask):
    task, history = agent_task.Task(), [Message("user", agent_task.QUESTION)]
    for _ in range(agent_task.MAX_TURNS):
        answer, calls = ask(granite.client, history)
        if answer.finish_reason != "tool_calls":
            break
        results = [task.run(name, arguments) for name, arguments in calls]
        history += [answer.message, *map(Message.result, answer.tool_calls, results)]
    assert answer.finish_reason == "stop"
    task.check(answer.text)


def test_the_example(granite):
    output = subprocess.check_output([sys.executable, EXAMPLE, granite.gateway.address], text=True)
    lines = output.splitlines()
    assert {line.partition("(")[0] for line in lines[:2]} == {"get_stock", "get_price"}
    answer = " ".join(lines[2:])
    assert "17" in answer and "45" in answer
