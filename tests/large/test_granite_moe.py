"""A real mixture of experts answers and calls a tool across the split, for the openai client."""

import json
from functools import partial

import pytest

from tests.support import agent_task
from tests.support.cluster import PATIENT, Cluster
from tests.support.openai_sdk import chat_turn, open_sdk

pytestmark = [pytest.mark.large, pytest.mark.timeout(3600)]

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
WEATHER = {"role": "user", "content": "What is the weather in Lisbon?"}


@pytest.fixture(scope="module")
def cluster(exported, tmp_path_factory):
    with Cluster(exported(MODEL).path, tmp_path_factory.mktemp("granite-moe")) as cluster:
        yield cluster.start(gateway_flags=PATIENT, timeout=600)


@pytest.fixture(scope="module")
def sdk(cluster):
    with cluster.extra_gateway("--http-port", 0) as (gateway, _), open_sdk(gateway) as sdk:
        yield sdk


def relayed_bytes(cluster):
    return cluster.decode[0].metric("kvrelay_handoff_bytes_total")


def test_it_answers(cluster, sdk):
    before = relayed_bytes(cluster)
    question = {"role": "user", "content": "What is the capital of France?"}
    reply = sdk.chat.completions.create(model="any", messages=[question], temperature=0)
    assert "Paris" in reply.choices[0].message.content
    assert reply.choices[0].finish_reason == "stop"
    assert relayed_bytes(cluster) > before


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("system", ["", agent_task.SYSTEM], ids=["no system", "system"])
def test_it_calls_a_tool_and_answers_from_the_result(cluster, sdk, system, streamed):
    task, messages = agent_task.Task(), [{"role": "system", "content": system}] * bool(system)
    messages.append(WEATHER)
    # With a salt of its own, the first prompt finds nothing cached and goes to the prefill worker.
    turn = partial(chat_turn, sdk, extra_body={"cache_salt": f"{system} {streamed}"})
    before = relayed_bytes(cluster)
    (first,) = turn(messages, streamed).choices
    assert relayed_bytes(cluster) > before
    assert (first.finish_reason, first.message.content or "") == ("tool_calls", "")
    (call,) = first.message.tool_calls
    assert call.function.name == "get_weather"
    assert json.loads(call.function.arguments) == {"city": "Lisbon"}

    result = task.run(call.function.name, call.function.arguments)
    messages += [first.message, {"role": "tool", "tool_call_id": call.id, "content": result}]
    reply = turn(messages, streamed)
    assert reply.choices[0].finish_reason == "stop"
    assert "23" in reply.choices[0].message.content
    assert reply.usage.prompt_tokens_details.cached_tokens > 0


def test_a_named_tool_is_called(sdk):
    tools = [{"type": "function", "function": each} for each in agent_task.FUNCTIONS]
    reply = sdk.chat.completions.create(
        model="any",
        messages=[{"role": "user", "content": agent_task.QUESTION}],
        tools=tools,
        tool_choice={"type": "function", "function": {"name": "find_city"}},
        temperature=0,
    )
    (call,) = reply.choices[0].message.tool_calls
    assert json.loads(call.function.arguments) == {"person": "Alice"}
