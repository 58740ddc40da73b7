"""Takes the answer out of a reply of any API, and leaves its ids, times and cache counts behind.

A saved reply can hold anything, so no value's type is trusted. Clients write an absent field as
null, as empty or not at all, and all three are read alike.
"""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pydantic_core import from_json

from kvrelay.core.errors import InvalidRequestError
from kvrelay.core.sampling import int_if_whole
from kvrelay.gateway.http.anthropic.messages import thought_in
from kvrelay.gateway.http.encoding import Json
from kvrelay.gateway.http.openai.tools import InputReader

_URLS = {
    "chat.completion": "/v1/chat/completions",
    "text_completion": "/v1/completions",
    "response": "/v1/responses",
    "message": "/v1/messages",
}
_NOT_OF_A_CALL = ("id", "call_id", "status", "parsed_arguments")


class Call(NamedTuple):
    """`fields` are compared. `name` and `arguments` are a guess at what the model wrote."""

    name: str
    arguments: str
    fields: Json


@dataclass
class Choice:
    """One answer. `rest` has what else must be equal, and `optional` what a reply may lack."""

    reasoning: str = ""
    text: str = ""
    calls: list[Call] = field(default_factory=list)
    rest: Json = field(default_factory=dict)
    optional: Json = field(default_factory=dict)


class Answer(NamedTuple):
    """All the choices of a reply. `rest` and `optional` are as in `Choice`."""

    choices: list[Choice]
    rest: Json
    optional: Json


def url_of(reply: Json) -> str:
    kind = str(reply.get("object") or reply.get("type"))
    if kind == "chat.completion.chunk":
        raise InvalidRequestError(
            "the response is one chunk; save the reply that a stream adds up to"
        )
    if kind not in _URLS:
        raise InvalidRequestError(
            "the response is not a reply of Chat Completions, Completions, Responses or Messages"
        )
    return _URLS[kind]


def answer_in(reply: Json) -> Answer:
    match url_of(reply):
        case "/v1/chat/completions":
            choices = list(map(_chat_choice, _in_order(reply.get("choices"))))
        case "/v1/completions":
            choices = list(map(_completion_choice, _in_order(reply.get("choices"))))
        case "/v1/responses":
            choices = [_response(reply)]
        case _:
            choices = [_message(reply)]
    optional = _picked(reply, "seed", "system_fingerprint") | _counts(_object(reply.get("usage")))
    return Answer(choices, _picked(reply, "prompt_logprobs"), optional)


def as_streamed(saved: Call, name: str, arguments: str) -> Call:
    """What a client makes of a call that the token limit cut short, in the API of `saved`.

    A stream has shown such a call, though a whole reply leaves it out.
    """
    if saved.fields.get("type") == "tool_use":
        return _tool_use(
            {"name": name, "input": from_json(arguments.strip() or "{}", allow_partial=True)}
        )
    if saved.fields.get("type") == "custom":
        return _chat_call({"custom": {"name": name, "input": InputReader().read(arguments)}})
    return _chat_call({"function": {"name": name, "arguments": arguments}})


def _chat_choice(choice: Json) -> Choice:
    message = _object(choice.get("message"))
    thoughts = _picked(message, "reasoning_content", "reasoning")
    return Choice(
        _joined([thoughts["reasoning_content"] or thoughts["reasoning"]]),
        _joined([message.get("content")]),
        list(map(_chat_call, _objects(message.get("tool_calls")))),
        _picked(message, "refusal", "function_call") | _picked(choice, "finish_reason", "logprobs"),
        {name: thought or None for name, thought in thoughts.items()} | _picked(message, "role"),
    )


def _chat_call(call: Json) -> Call:
    kind = "custom" if call.get("custom") else "function"
    return _call({"type": kind} | _picked(_object(call.get(kind)), "name", "arguments", "input"))


def _completion_choice(choice: Json) -> Choice:
    rest = _picked(choice, "finish_reason", "logprobs", "prompt_logprobs")
    return Choice(text=_joined([choice.get("text")]), rest=rest)


def _response(reply: Json) -> Choice:
    choice = Choice(rest=_picked(reply, "status", "incomplete_details") | {"other content": None})
    choice.optional = _picked(reply, "output_text")  # which some clients add
    for item in _objects(reply.get("output")):
        if item.get("type") == "reasoning":
            parts = _objects(item.get("summary")) + _objects(item.get("content"))
            choice.reasoning += _joined(part.get("text") for part in parts)
        elif item.get("type") == "message" and item.get("role") in (None, "assistant"):
            for part in _objects(item.get("content")):
                if part.get("type") == "output_text" and not part.get("refusal"):
                    choice.text += _joined([part.get("text")])
                else:  # which no reply has, and which a client would not show as its text
                    choice.rest["other content"] = part
        else:
            choice.calls.append(_call({k: v for k, v in item.items() if k not in _NOT_OF_A_CALL}))
    if choice.optional["output_text"] == choice.text:
        choice.optional = {}
    return choice


def _message(reply: Json) -> Choice:
    choice = Choice(
        rest=_picked(reply, "stop_reason", "stop_sequence"), optional=_picked(reply, "role")
    )
    for block in _objects(reply.get("content")):
        if block.get("type") == "thinking":
            hidden = thought_in(_joined([block.get("signature")]))
            choice.reasoning += _joined([block.get("thinking"), hidden])
        elif block.get("type") == "text":
            choice.text += _joined([block.get("text")])
        else:
            choice.calls.append(_tool_use(block))
    return choice


def _tool_use(block: Json) -> Call:
    """Its input is an object, which a store may have sorted, and in which a null is a value."""
    written = json.dumps(block.get("input"), ensure_ascii=False)
    value = json.loads(written, parse_float=lambda number: int_if_whole(float(number)))
    fields = {"type": block.get("type", "tool_use"), "name": block.get("name")}
    fields["input"] = json.dumps(value, ensure_ascii=False, sort_keys=True)
    return Call(_joined([block.get("name")]), written, fields)


def _call(fields: Json) -> Call:
    arguments = fields.get("arguments")
    if not isinstance(arguments, str):  # free text, or the action of a built-in tool
        value = arguments or fields.get("action") or fields.get("operation")
        arguments = json.dumps(value or _picked(fields, "input"), ensure_ascii=False)
    return Call(_joined([fields.get("name")]), arguments, fields)


def _counts(usage: Json) -> Json:
    """Anthropic's `input_tokens` leaves out the cached tokens, which vary from run to run."""
    names = "prompt_tokens", "completion_tokens", "input_tokens", "output_tokens", "total_tokens"
    counts, cached = _picked(usage, *names), usage.get("cache_read_input_tokens")
    if isinstance(cached, int) and isinstance(counts["input_tokens"], int):
        counts["input_tokens"] += cached
    return {f"usage.{name}": count for name, count in counts.items()}


def _in_order(choices: Any) -> list[Json]:
    def index(choice: Json) -> float:
        return value if isinstance(value := choice.get("index"), int | float) else 0

    return sorted(_objects(choices), key=index)


def _picked(fields: Json, *names: str) -> Json:
    return {name: fields.get(name) for name in names}


def _object(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def _objects(values: Any) -> list[Json]:
    if not (
        values is None or (isinstance(values, list) and all(type(it) is dict for it in values))
    ):
        raise InvalidRequestError("the response has something else where a list of objects belongs")
    return values or []


def _joined(texts: Iterable[Any]) -> str:
    found = [text for text in texts if text is not None]
    if not all(isinstance(text, str) for text in found):
        raise InvalidRequestError("the response has something else where a text belongs")
    return "".join(found)
