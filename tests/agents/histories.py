"""Agents' conversations, and what transformers makes of them."""

import json
from functools import partial

from kvrelay.core.request import Chat, Message
from kvrelay.core.tools import Tool, ToolCall

_PARAMETERS = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": 'A "city", as in <name> [or code]. It\'s é.'},
        "image": {"type": "string", "enum": ["tool", "a > b"]},
        "image_size": {"type": "integer", "description": "x < 5\nand y"},
        "user": {"type": "object", "properties": {"tools": {"type": "boolean"}}},
    },
    "required": ["city"],
}
TOOLS = (
    Tool("weather", "The weather, if t > 0.", json.dumps(_PARAMETERS)),
    Tool("now", "The time.", '{"type": "object", "properties": {}}'),
)
# How these families' own documentation writes a call into a message's text.
_IN_TEXT = {
    "hermes": "<tool_call>\n%s\n</tool_call>",
    "phi": "<|tool_call|>[%s]<|/tool_call|>",
    "granite3": "<|tool_call|>[%s]",
    "lfm2": "<|tool_call_start|>[%s]<|tool_call_end|>",
}


def says(role, text, reasoning=""):
    return Message(role, (text,), reasoning)


def call(name, /, text="", reasoning="", **arguments):
    made = ToolCall(name.ljust(9, "0"), name, json.dumps(arguments))
    return Message("assistant", (text,), reasoning, (made,))


def result(name, text):
    return Message("tool", (text,), tool_call_id=name.ljust(9, "0"))


_ASKED = (says("user", "Is it <warm> in Paris?"),)
_CALLED = (
    *_ASKED,
    call(
        "weather", reasoning="Look it up.", city='Paris "[1]"', image="tool", user={"tools": True}
    ),
    result("weather", '{"sky": "clear",\n"t": "> 20"}'),
)
_LATER = (
    *_CALLED,
    says("assistant", "Yes.", "It is above 20."),
    says("user", "And the time?"),
    call("now", "I will see.", "Ask the clock.", where={">=": 5, "field": "x"}),
    result("now", "noon"),
    says("assistant", "<think>\nEasy.\n</think>\n\nNoon."),
    says("user", "Thanks"),
)
CHATS = {
    "question": Chat((says("system", "Be brief."), *_ASKED), tools=TOOLS),
    "result": Chat(_CALLED, tools=TOOLS),
    "later": Chat((says("system", "Be brief."), *_LATER), tools=TOOLS),
    "no longer offered": Chat(_LATER),
    "not thinking": Chat(_CALLED, tools=TOOLS, reasoning_effort="none"),
}


def reference_ids(tokenizer, chat, format):
    """`chat` goes to `apply_chat_template` in the form that the template's authors document."""
    template = tokenizer.chat_template
    tools = [
        {"name": it.name, "description": it.description, "parameters": json.loads(it.parameters)}
        for it in chat.tools
    ]
    messages = [_as_dict(message, template, format) for message in chat.messages]
    if tools and format == "phi":
        messages[:0] = [{"role": "system", "content": ""}] * (messages[0]["role"] != "system")
        messages[0]["tools"] = json.dumps(tools, ensure_ascii=False)
    return tokenizer.apply_chat_template(
        messages,
        tools=[{"type": "function", "function": it} for it in tools] or None,
        add_generation_prompt=True,
        return_dict=False,
        **{"enable_thinking": False, "thinking": False} if chat.reasoning_effort else {},
    )


def _as_dict(message, template, format):
    fields = {"role": message.role, "content": "".join(message.parts)}
    if message.role == "tool":
        fields |= {"tool_call_id": message.tool_call_id, "name": message.tool_call_id.strip("0")}
    for made in message.tool_calls:
        function = {"name": made.name, "arguments": json.loads(made.arguments)}
        if "tool_calls" in template:
            fields["tool_calls"] = [{"id": made.id, "type": "function", "function": function}]
        else:
            spell = _in_python if format == "lfm2" else partial(json.dumps, ensure_ascii=False)
            written = _IN_TEXT[format] % spell(function)
            fields["content"] = f"{fields['content']}\n{written}".lstrip()
    if message.reasoning and "[THINK]" in template:
        text = {"type": "text", "text": fields["content"]}
        fields["content"] = [{"type": "thinking", "thinking": message.reasoning}, text]
    elif message.reasoning:
        fields["reasoning_content"] = fields["reasoning"] = fields["thinking"] = message.reasoning
    return fields


def _in_python(function):
    """JSON's values with Python's words. No string in these chats holds such a word."""
    pairs = (f"{name}={json.dumps(it)}" for name, it in function["arguments"].items())
    return f"{function['name']}({', '.join(pairs)})".replace("true", "True")
