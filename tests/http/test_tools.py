"""Calls from a real cluster: chat and responses agree, streamed or not, and take them back."""

from typing import Literal

import openai
import pydantic
import pytest

from tests.http.bodies import HELLO
from tests.support.openai_sdk import open_sdk


class Weather(pydantic.BaseModel):
    city: Literal["Łódź", "Oslo"]
    warm: bool


ASK = {
    "model": "any",
    "tools": [openai.pydantic_function_tool(Weather)],
    "tool_choice": "required",
    "parallel_tool_calls": False,
    "extra_body": {"seed": 3},
}


def test_one_seed_gives_one_call_on_both_routes_streamed_or_not(sdk):
    whole = sdk.chat.completions.parse(**ASK, messages=HELLO)
    with sdk.chat.completions.stream(**ASK, messages=HELLO) as stream:
        chats = whole, stream.get_final_completion()
    with sdk.responses.stream(**ASK, input=HELLO) as stream:
        responses = stream.get_final_response(), sdk.responses.parse(**ASK, input=HELLO)

    assert [chat.choices[0].finish_reason for chat in chats] == ["tool_calls"] * 2
    calls = [(c.id, c.function) for chat in chats for c in chat.choices[0].message.tool_calls]
    calls += [(item.call_id, item) for response in responses for item in response.output]
    assert len(calls) == 4
    assert len({(call_id, call.name, call.arguments) for call_id, call in calls}) == 1
    assert all(isinstance(call.parsed_arguments, Weather) for _, call in calls)


def test_a_call_and_its_result_make_the_same_prompt_on_both_routes(sdk):
    message = sdk.chat.completions.parse(**ASK, messages=HELLO).choices[0].message
    (call,) = sdk.responses.parse(**ASK, input=HELLO).output
    messages = [*HELLO, message, {"role": "tool", "tool_call_id": call.call_id, "content": "9"}]
    items = [*HELLO, call, {"type": "function_call_output", "call_id": call.call_id, "output": "9"}]

    chat = sdk.chat.completions.parse(**ASK, messages=messages)
    response = sdk.responses.parse(**ASK, input=items)
    # An id follows from the prompt's tokens.
    assert chat.choices[0].message.tool_calls[0].id == response.output[0].call_id != call.call_id
    assert response.usage.input_tokens_details.cached_tokens > 0


def test_a_call_that_runs_out_of_tokens_is_no_call(sdk):
    ask = dict(ASK)
    (choice,) = sdk.chat.completions.create(**ask, messages=HELLO, max_tokens=9).choices
    assert (choice.finish_reason, choice.message.tool_calls) == ("length", None)
    ask["tools"] = [{"type": "function", **ask["tools"][0]["function"]}]
    response = sdk.responses.create(**ask, input=HELLO, max_output_tokens=9)
    assert (response.status, response.output) == ("incomplete", [])


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"tool_choice": "required"}, "tool"),
        ({"tools": [{"name": "f"}], "tool_choice": {"type": "function", "name": "g"}}, "'g'"),
        ({"tools": [{"name": "f", "parameters": {"type": "sandwich"}, "strict": True}]}, "'f'"),
    ],
)
def test_what_the_core_refuses_is_a_status_even_in_a_stream(sdk, fields, words):
    with pytest.raises(openai.BadRequestError, match=words):
        sdk.responses.create(model="any", input="hi", stream=True, **fields)


THINKING_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant: "
    "{{ '<think>\n\n</think>\n\n' if enable_thinking is false else '<think>\n' }}"
)


def test_a_thought_keeps_to_its_budget_and_comes_before_the_schemas_answer(cluster, tmp_path):
    (template := tmp_path / "thinking.jinja").write_text(THINKING_TEMPLATE)
    flags = "--http-port", 0, "--chat-template", template
    ask = {"model": "any", "extra_body": {"seed": 3, "thinking_token_budget": 6}}
    with cluster.extra_gateway(*flags) as (gateway, _), open_sdk(gateway) as sdk:
        chat = sdk.chat.completions.parse(**ask, messages=HELLO, response_format=Weather)
        response = sdk.responses.parse(**ask, input=HELLO, text_format=Weather)
        plain = sdk.responses.parse(
            **ask, input=HELLO, text_format=Weather, reasoning={"effort": "none"}
        )
    message = chat.choices[0].message
    assert message.reasoning_content == response.output[0].content[0].text
    assert isinstance(message.parsed, Weather)
    assert message.parsed == response.output_parsed
    assert chat.usage.completion_tokens_details.reasoning_tokens == 6
    assert [item.type for item in plain.output] == ["message"]
