"""Rewrites a conversation for a template that cannot take it as it stands."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby

from kvrelay.core.request import Chat, Message
from kvrelay.core.tools import Tool
from kvrelay.prompt.tools.checks import arguments_of
from kvrelay.prompt.tools.formats import PLAIN, CallFormat

_NO_PARAMETERS = '{"type": "object", "properties": {}}'
_PLAIN_TOOLS = (
    "You can call these tools. Each line has one, with the JSON Schema of its arguments.\n"
    "{tools}\n\n"
    "To call a tool, write its name and its arguments like this:\n"
    '<tool_call>\n{{"name": "the name", "arguments": {{"an argument": "its value"}}}}\n'
    "</tool_call>\n"
    "The result will come back in <tool_response> tags. If you need no tool, just answer."
)


def _uses_tools(chat: Chat) -> bool:
    return bool(chat.tools) or any(it.tool_calls or it.role == "tool" for it in chat.messages)


def versions(chat: Chat, format: CallFormat) -> Iterator[Chat]:
    """The chat itself, and then with more and more changed. None of them loses any text.

    An agent's framework makes its history, so its user could not mend one that is refused.
    """
    if not _uses_tools(chat):
        yield chat
        yield replace(chat, messages=_merged(chat.messages, "system"))
        return
    chat = _with_results_in_order(chat)
    if format is PLAIN:
        chat = _in_plain_text(chat)
    if format.between is None:
        chat = replace(chat, messages=tuple(_one_call_a_turn(chat.messages)))
    yield chat
    chat = replace(chat, tools=tuple(map(_filled_in, chat.tools)))
    messages = tuple(sorted(chat.messages, key=lambda message: message.role != "system"))
    roles = ("system", "user") if format.between is None else ("system", "user", "assistant")
    messages = _merged(messages, *roles)
    yield replace(chat, messages=messages)
    yield replace(chat, messages=tuple(_with_turns_ended(messages)))
    if messages[0].role == "system":
        messages = _merged((replace(messages[0], role="user"), *messages[1:]), "user")
        yield replace(chat, messages=messages)
        yield replace(chat, messages=tuple(_with_turns_ended(messages)))


def _with_results_in_order(chat: Chat) -> Chat:
    """Most templates print no ids, so only their order ties results to calls."""
    messages: list[Message] = []
    for are_results, group in groupby(chat.messages, lambda message: message.role == "tool"):
        calls = messages[-1].tool_calls if are_results and messages else ()
        places = {call.id: place for place, call in enumerate(calls)}
        messages += sorted(group, key=lambda it: places.get(it.tool_call_id, len(calls)))
    return replace(chat, messages=tuple(messages))


def _in_plain_text(chat: Chat) -> Chat:
    """With its tools, calls and results written into the text of ordinary messages."""
    messages = [_plain(message) for message in chat.messages]
    if chat.tools:
        listed = "\n".join(json.dumps(described(it), ensure_ascii=False) for it in chat.tools)
        place = int(messages[0].role == "system")
        messages.insert(place, Message("system", (_PLAIN_TOOLS.format(tools=listed),)))
    return replace(chat, messages=_merged(messages, "system", "user"), tools=())


def described(tool: Tool) -> dict[str, object]:
    """As OpenAI's API has a function, which is what templates expect."""
    fields: dict[str, object] = {"name": tool.name}
    fields |= {"description": tool.description} if tool.description else {}
    return fields | ({"parameters": json.loads(tool.parameters)} if tool.parameters else {})


def _plain(message: Message) -> Message:
    if message.role == "tool":
        return Message("user", ("<tool_response>\n", *message.parts, "\n</tool_response>"))
    if not message.tool_calls:
        return message
    calls = PLAIN.write((call.name, arguments_of(call)) for call in message.tool_calls)
    parts = (*message.parts, "\n" * any(message.parts), calls)
    return replace(message, parts=parts, tool_calls=())


def _filled_in(tool: Tool) -> Tool:
    return Tool(tool.name, tool.description or tool.name, tool.parameters or _NO_PARAMETERS)


def _merged(messages: Iterable[Message], *roles: str) -> tuple[Message, ...]:
    """Neighbours that have the same one of these roles become one message."""
    merged: list[Message] = []
    for message in messages:
        last = merged[-1] if merged else None
        if last and last.role == message.role and message.role in roles:
            gap = "\n\n" * (any(last.parts) and any(message.parts))
            merged[-1] = Message(
                last.role,
                (*last.parts, gap, *message.parts),
                "\n\n".join(filter(None, (last.reasoning, message.reasoning))),
                last.tool_calls + message.tool_calls,
            )
        else:
            merged.append(message)
    return tuple(merged)


def _one_call_a_turn(messages: Iterable[Message]) -> Iterator[Message]:
    """Each further call of a message gets a turn of its own, after the result before it."""
    waiting: list[Message] = []
    for message in messages:
        if message.role != "tool":
            yield from waiting
            waiting = [Message("assistant", (), tool_calls=(it,)) for it in message.tool_calls[1:]]
        yield replace(message, tool_calls=message.tool_calls[:1])
        if message.role == "tool" and waiting:
            yield waiting.pop(0)
    yield from waiting


def _with_turns_ended(messages: Iterable[Message]) -> Iterator[Message]:
    """Mistral's templates let a user speak only once the assistant has answered in words."""
    in_a_loop = False
    for message in messages:
        if message.role == "user" and in_a_loop:
            yield Message("assistant", ("OK.",))
        in_a_loop = message.role == "tool" or bool(message.tool_calls)
        yield message
