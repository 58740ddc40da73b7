"""Messages and tools that are given as dicts, in the shape of OpenAI's chat API."""

from collections.abc import Mapping
from typing import Any

from kvrelay.client.prompts import Image, Message
from kvrelay.client.tools import Tool, ToolCall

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
    content = source.get("content") or source.get("refusal") or ()
    return Message(
        "system" if source["role"] == "developer" else source["role"],
        content if isinstance(content, str) else [_part(part) for part in content],
        source.get("reasoning_content") or source.get("reasoning") or "",
        [_call(call) for call in source.get("tool_calls") or ()],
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
    return Tool(function["name"], function.get("description") or "", function.get("parameters"))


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
    return ToolCall(call.get("id") or "", function["name"], function.get("arguments") or "")
