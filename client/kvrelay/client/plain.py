"""Messages and tools that are given as dicts, in the shape of OpenAI's chat API."""

import json
from collections.abc import Mapping
from typing import Any

from kvrelay.client.prompts import Image, Message
from kvrelay.client.tools import Tool, ToolCall, json_text

MessageSource = Message | Mapping[str, Any]
ToolSource = Tool | Mapping[str, Any]

# Other keys are their author's notes, but these would reach a model elsewhere.
_REFUSED = ("audio", "function_call", "images", "partial", "prefix", "tools")


def as_message(source: MessageSource) -> Message:
    if isinstance(source, Message):
        return source
    if key := next(filter(source.get, _REFUSED), None):
        raise ValueError(f"the key {key!r} is not supported; use a Message")
    if source["role"] != "assistant" and source.get("content") is None:
        raise KeyError("content")
    calls = source.get("tool_calls") or ()
    if isinstance(calls, str | Mapping):
        raise TypeError("tool_calls must be a list")
    return Message(
        "system" if source["role"] == "developer" else source["role"],
        _content(source),
        source.get("reasoning_content") or source.get("reasoning") or "",
        [_call(call) for call in calls],
        source.get("tool_call_id") or "",
    )


def as_tool(source: ToolSource) -> Tool:
    """The function's fields may also stand by themselves, as in OpenAI's Responses API."""
    if isinstance(source, Tool):
        return source
    if not isinstance(source, Mapping) or source.get("type", "function") != "function":
        raise TypeError("each must be a Tool, or a dict of the type function")
    function = source.get("function", source)
    if unknown := function.keys() - {"type", "name", "description", "parameters", "strict"}:
        raise ValueError(f"a tool has name, description and parameters, not {min(unknown)!r:.40}")
    description, strict = function.get("description") or "", function.get("strict") is True
    return Tool(function["name"], description, function.get("parameters"), strict)


def _content(source: Mapping[str, Any]) -> str | list[str | Image]:
    content, is_result = source.get("content"), source["role"] == "tool"
    if content is None or content in ("", [], ()):
        return source.get("refusal") or []
    if isinstance(content, str):
        return content
    if isinstance(content, list | tuple):
        parts = [_part(part) for part in content]
        return (
            _on_lines(parts)
            if is_result or any(isinstance(it, Mapping) for it in content)
            else parts
        )
    if is_result and isinstance(content, Mapping):
        return json_text(content)
    if is_result and isinstance(content, int | float):
        return json.dumps(content)
    raise TypeError(f"content must be a str or a list of parts, not {type(content).__name__}")


def _on_lines(parts: list[str | Image]) -> list[str | Image]:
    """As over HTTP, so that the parts "1" and "2" do not read as "12"."""
    parts = [part for part in parts if part]
    return [
        f"\n{part}" if at and isinstance(part, str) and isinstance(parts[at - 1], str) else part
        for at, part in enumerate(parts)
    ]


def _part(part: Any) -> str | Image:
    if isinstance(part, str | Image):
        return part
    if isinstance(part, Mapping) and part.get("type") == "text":
        text: str = part["text"]
        return text
    raise TypeError("a part must be a str, an Image, or a dict of the type text")


def _call(call: Any) -> ToolCall:
    if isinstance(call, ToolCall):
        return call
    function = call["function"]
    arguments = function.get("arguments")
    if not isinstance(arguments, str | Mapping | None):
        raise TypeError(f"arguments must be JSON text or a dict, not {type(arguments).__name__}")
    return ToolCall(call.get("id") or "", function["name"], json_text(arguments or ""))
