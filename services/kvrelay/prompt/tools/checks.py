"""Checks on a chat's tools and calls, short of compiling their schemas."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from kvrelay.core import limits
from kvrelay.core.errors import InvalidRequestError, shorten
from kvrelay.core.request import Message
from kvrelay.core.tools import Tool, ToolCall, ToolChoice
from kvrelay.prompt.checks import check_limit
from kvrelay.prompt.schema_text import is_deeper, parse_schema
from kvrelay.prompt.tokenizer.tokenizer import require_unicode

# Every format can write these unescaped, and none ends a name with one.
_NAME = re.compile(r"[\w.:/-]+")


def check_tools(tools: Sequence[Tool]) -> None:
    check_limit("the request", len(tools), "tools", limits.MAX_TOOLS)
    size = sum(len(text.encode(errors="replace")) for text in texts_of_tools(tools))
    check_limit("the list of tools", size, "bytes of schemas and text", limits.MAX_TOOL_BYTES)
    for name, count in Counter(tool.name for tool in tools).items():
        if count > 1:
            raise InvalidRequestError(f"{count} tools have the name {shorten(name)}")
    for tool in tools:
        with naming(tool):
            check_limit("its name", len(tool.name), "characters", limits.MAX_TOOL_NAME_CHARACTERS)
            if not _NAME.fullmatch(tool.name):
                raise InvalidRequestError("a name consists of letters, digits and _ - . : /")
            require_unicode(tool.description, "its description")
            if tool.parameters:
                parse_schema(tool.parameters)


def texts_of_tools(tools: Sequence[Tool]) -> Iterator[str]:
    return (text for tool in tools for text in (tool.name, tool.description, tool.parameters))


@contextmanager
def naming(tool: Tool) -> Iterator[None]:
    """A refusal inside the block says which tool it is about."""
    try:
        yield
    except InvalidRequestError as error:
        name = shorten(tool.name, limits.MAX_TOOL_NAME_CHARACTERS + 2)
        raise InvalidRequestError(f"the tool {name}: {error}") from None


def callable_tools(tools: Sequence[Tool], choice: ToolChoice) -> tuple[Tool, ...]:
    if choice.mode not in ("auto", "none", "required"):
        raise InvalidRequestError(
            f"tool_choice is auto, none or required, not {shorten(choice.mode)}"
        )
    if unknown := set(choice.names).difference(tool.name for tool in tools):
        raise InvalidRequestError(
            f"tool_choice names {shorten(min(unknown))}, which is not among the tools"
        )
    if choice.mode == "required" and not tools:
        raise InvalidRequestError("tool_choice requires a call, but the request has no tools")
    chosen = (tool for tool in tools if tool.name in choice.names or not choice.names)
    return () if choice.mode == "none" else tuple(chosen)


def check_history(messages: Sequence[Message]) -> None:
    calls = sum(len(message.tool_calls) for message in messages)
    check_limit("the conversation", calls, "tool calls", limits.MAX_HISTORY_TOOL_CALLS)
    for number, message in enumerate(messages, 1):
        place = f"message {number}"
        if message.role != "assistant" and (message.tool_calls or message.reasoning):
            raise InvalidRequestError(
                f"{place} has tool calls or reasoning, which only an assistant's can have"
            )
        if message.role != "tool" and message.tool_call_id:
            raise InvalidRequestError(f"{place} has a tool_call_id, but its role is not tool")
        for call in message.tool_calls:
            if not call.name:
                raise InvalidRequestError(f"a tool call in {place} has no name")
            try:
                arguments_of(call)
            except (ValueError, RecursionError) as error:
                raise InvalidRequestError(
                    f"the call of {shorten(call.name)} in {place} must have a JSON object as its "
                    f"arguments, in valid Unicode and at most {limits.MAX_ARGUMENTS_DEPTH} levels "
                    "deep; leave out a call that was cut short"
                ) from error


def arguments_of(call: ToolCall) -> dict[str, Any]:
    """Clients write "no arguments" as nothing, or as null."""
    arguments = json.loads(call.arguments.strip() or "null")
    if not isinstance(arguments, dict | None):
        raise ValueError("not an object")
    json.dumps(arguments, ensure_ascii=False).encode()  # an escape can spell half a surrogate pair
    if is_deeper(arguments, limits.MAX_ARGUMENTS_DEPTH):
        raise ValueError("too deep")
    return arguments or {}
