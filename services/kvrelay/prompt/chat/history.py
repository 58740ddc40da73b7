"""Rewrites a conversation that a chat template would refuse, or would drop a part of.

An agent framework builds its own history, so its user could not fix one that was refused. No
rewrite loses text. Each changes only the place that needs it, so the cached prefix stays valid.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from kvrelay.core.request import Chat, Image, Message, ToolCall
from kvrelay.grammar.tool_calls.formats import PLAIN
from kvrelay.prompt.chat.context import RESULT_TAGS, TemplateCapabilities
from kvrelay.prompt.chat.escaping import NO_QUESTION, Markup
from kvrelay.prompt.chat.tool_schemas import (
    RenderTools,
    accepted_tools,
    adapt_tools,
    limit_depth,
    openai_function,
)
from kvrelay.prompt.tools import arguments_of, offered_tools, written_name

Parts = tuple[str | Image, ...]
Repair = Callable[[Sequence[Message]], Iterable[Message]]

_CALL_TAGS = ("<tool_call>", "</tool_call>")
_NO_RESULT = "This call has no result."
_NO_NAME = "unnamed_tool"
_NO_QUESTION = Message("user", ("Begin.",))
_NO_ANSWER = Message("assistant", ("OK.",))


def candidates(chat: Chat, caps: TemplateCapabilities, show: RenderTools) -> Iterator[Chat]:
    """Versions of the chat to try in turn: first as `caps` requires, then with more repairs."""
    chat = _prepared(chat, caps, show)
    yield chat
    if chat.tools and caps.prints_schemas:  # though it may yet fail on one of these
        chat = replace(chat, tools=accepted_tools(chat.tools, show))
        yield chat
    one_call = caps.format.between is None
    repairs: list[Repair] = [
        lambda messages: _merged(messages, "system"),
        lambda messages: _late_system_as_user(messages, caps),
        lambda messages: _without_empty(messages, chat.continue_final_message),
        lambda messages: _results_after_calls(messages, caps),
        lambda messages: _merged(messages, *(("user",) if one_call else ("user", "assistant"))),
        lambda messages: _results_in_order(messages, every_call=True),
        _with_turns_ended,
        _with_a_question_first,
    ]
    # Each repair is first tried alone, which keeps the most of the previous request's prefix.
    for repair in repairs:
        yield replace(chat, messages=tuple(repair(chat.messages)))
    messages = chat.messages
    for repair in repairs:
        messages = tuple(repair(messages))
        yield replace(chat, messages=messages)
    if messages[0].role == "system":
        rest = messages[2:] if messages[1] is _NO_QUESTION else messages[1:]
        yield replace(chat, messages=_merged((replace(messages[0], role="user"), *rest), "user"))


def _prepared(chat: Chat, caps: TemplateCapabilities, show: RenderTools) -> Chat:
    """Apply what `caps` calls for. Without it a template would not fail, but would mislead."""
    messages: Iterable[Message] = map(_with_names_written, chat.messages)
    if caps.results_in_turn:
        messages = _results_after_calls(_merged(messages, "assistant"), caps)
    elif caps.format.channels:
        # Text that is sent apart from its call would be a final answer, and drop all reasoning. A
        # continued message stays apart, since its own start decides its channel.
        messages, whole = tuple(messages), len(chat.messages) - chat.continue_final_message
        messages = *_merged(messages[:whole], "assistant"), *messages[whole:]
    messages = _results_in_order(_results_beside_calls(messages), every_call=caps.results_in_turn)
    if not caps.keeps_late_system:
        messages = _late_system_as_user(messages, caps)
    if caps.format.between is None:
        messages = _one_call_a_turn(messages)
    if chat.tools and caps.takes_first_for_question:
        messages = _with_a_question_first(tuple(messages))
    tools = tuple(map(limit_depth, offered_tools(chat.tools)))
    if caps.needs_descriptions:
        tools = tuple(replace(it, description=it.description or it.name) for it in tools)
    chat = replace(chat, messages=tuple(messages), tools=tools)
    if caps.format is PLAIN:
        return _in_plain_text(chat, caps)
    return chat if caps.prints_schemas else replace(chat, tools=adapt_tools(tools, show))


def _with_names_written(message: Message) -> Message:
    calls = tuple(replace(it, name=written_name(it.name or _NO_NAME)) for it in message.tool_calls)
    return replace(message, tool_calls=calls) if calls else message


def _exchanges(messages: Iterable[Message]) -> Iterator[tuple[list[Message], list[Message]]]:
    """Each assistant message, with the messages up to the next. The first pair has none."""
    answer: list[Message] = []
    following: list[Message] = []
    for message in messages:
        if message.role == "assistant":
            yield answer, following
            answer, following = [message], []
        else:
            following.append(message)
    yield answer, following


def _results_beside_calls(messages: Iterable[Message]) -> Iterator[Message]:
    """Where several answers stand in a row, each is followed by the results of its own calls."""
    answers: list[Message] = []
    for answer, following in _exchanges(messages):
        answers += answer
        if not following:
            continue
        for earlier in answers[:-1]:
            yield earlier
            for call in earlier.tool_calls:
                results = (it for it in following if it.role == "tool")
                if result := next((it for it in results if it.tool_call_id == call.id), None):
                    following.remove(result)
                    yield result
        yield from (*answers[-1:], *following)
        answers = []
    yield from answers


def _results_in_order(messages: Iterable[Message], every_call: bool) -> Iterator[Message]:
    """Sort tool results into the order of their calls, since most templates print no ids.

    A call without a result gets a note if a later result would be taken for its own. With
    `every_call`, it always does.
    """
    for answer, following in _exchanges(messages):
        yield from answer
        calls = answer[0].tool_calls if answer else ()
        places = {call.id: place for place, call in enumerate(calls)}
        ids = [it.tool_call_id for it in following if it.role == "tool"]
        missing: Sequence[ToolCall] = calls[len(ids) :] if every_call else ()
        if len(places) == len(calls) and places.keys() >= (answered := set(ids)):
            stop = len(calls) if every_call else max(map(places.__getitem__, ids), default=0)
            missing = [call for call in calls[:stop] if call.id not in answered]
        at = next((at for at, it in enumerate(following) if it.role != "tool"), len(following))
        following[at:at] = (Message("tool", (_NO_RESULT,), tool_call_id=it.id) for it in missing)
        for _, group in groupby(following, lambda message: message.role == "tool"):
            yield from sorted(
                group, key=lambda it: places.get(it.tool_call_id, len(calls)) * (it.role == "tool")
            )


def _results_after_calls(
    messages: Iterable[Message], caps: TemplateCapabilities
) -> Iterator[Message]:
    """Move each tool result directly after its call. One with no call becomes a user message."""
    for answer, following in _exchanges(messages):
        yield from answer
        if answer and answer[0].tool_calls:
            yield from sorted(following, key=lambda message: message.role != "tool")
        else:
            yield from (_plain(message, caps) for message in following)


def _late_system_as_user(
    messages: Iterable[Message], caps: TemplateCapabilities
) -> Iterator[Message]:
    last_role = ""
    for message in messages:
        if message.role != "system":
            last_role = message.role
        elif last_role == "tool" and caps.tells_questions_by_tags:
            # After a new question the template would drop the thoughts of the calls before it.
            opening, closing = map(Markup, NO_QUESTION)
            message = Message("user", (opening, *message.parts, closing))
        elif last_role:
            message = replace(message, role="user")
        yield message


def _without_empty(messages: Sequence[Message], keep_last: bool) -> Iterator[Message]:
    for number, it in enumerate(messages, 1):
        says_something = any(it.parts) or it.reasoning or it.tool_calls or it.role == "tool"
        if says_something or (keep_last and number == len(messages)):
            yield it


def _in_plain_text(chat: Chat, caps: TemplateCapabilities) -> Chat:
    """Write tools, calls and results into ordinary messages, for a template without tools."""
    if not (chat.tools or any(it.tool_calls or it.role == "tool" for it in chat.messages)):
        return chat
    messages = [_plain(message, caps) for message in chat.messages]
    if chat.tools:
        listed = "\n".join(json.dumps(openai_function(it), ensure_ascii=False) for it in chat.tools)
        example = _plain_call("the name", {"an argument": "its value"}, caps)
        parts = (
            "You can call these tools. Each line has one, with the JSON Schema of its arguments.\n"
            f"{listed}\n\nTo call a tool, write its name and its arguments like this:\n",
            *example,
            "\nThe result will come back in ",
            caps.own_tag(RESULT_TAGS[0]),
            " tags. If you need no tool, just answer.",
        )
        messages.insert(int(messages[0].role == "system"), Message("system", parts))
    return replace(chat, messages=_merged(messages, "system", "user"), tools=())


def _plain(message: Message, caps: TemplateCapabilities) -> Message:
    if message.role == "tool":
        opening, closing = map(caps.own_tag, RESULT_TAGS)
        return Message("user", (opening, "\n", *message.parts, "\n", closing))
    parts = list(message.parts)
    for call in message.tool_calls:
        parts += ("\n" * any(parts), *_plain_call(call.name, arguments_of(call), caps))
    return replace(message, parts=tuple(parts), tool_calls=())


def _plain_call(name: str, arguments: object, caps: TemplateCapabilities) -> Parts:
    opening, closing = _CALL_TAGS
    text = PLAIN.write([(name, arguments)]).removeprefix(opening).removesuffix(closing)
    return caps.own_tag(opening), text, caps.own_tag(closing)


def _merged(messages: Iterable[Message], *roles: str) -> tuple[Message, ...]:
    """Merge adjacent messages that have the same role, if it is one of `roles`.

    Text that follows tool calls stays apart, since some templates print no text beside a call.
    """
    groups: list[list[Message]] = []
    for message in messages:
        last = groups[-1][-1] if groups else None
        is_alike = last and last.role == message.role and message.role in roles
        if last and is_alike and (message.tool_calls or not last.tool_calls):
            groups[-1].append(message)
        else:
            groups.append([message])
    return tuple(_as_one(group) if group[1:] else group[0] for group in groups)


def _as_one(messages: list[Message]) -> Message:
    spoken = (part for it in messages if any(it.parts) for part in ("\n\n", *it.parts))
    reasoning = "\n\n".join(filter(None, (it.reasoning for it in messages)))
    calls = tuple(call for it in messages for call in it.tool_calls)
    return Message(messages[0].role, tuple(spoken)[1:], reasoning, calls)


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
    """Insert "OK." between a tool loop and the next user message, for Mistral's templates."""
    in_a_loop = False
    for message in messages:
        if message.role == "user" and in_a_loop:
            yield _NO_ANSWER
        in_a_loop = message.role == "tool" or bool(message.tool_calls)
        yield message


def _with_a_question_first(messages: Sequence[Message]) -> Iterable[Message]:
    """Insert a user message where a chat opens with a greeting, or has lost its start."""
    at = next((at for at, it in enumerate(messages) if it.role != "system"), len(messages))
    if at < len(messages) and messages[at].role == "user":
        return messages
    return (*messages[:at], _NO_QUESTION, *messages[at:])
