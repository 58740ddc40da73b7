"""Agents' conversations, and what transformers makes of them."""

import json
import re
from functools import partial
from itertools import count, takewhile

from kvrelay.core.request import Chat, Message, Tool, ToolCall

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


def text_of(prompter, chat):
    ids = prompter.prompt(chat).token_ids
    return b"".join(map(prompter.tokenizer.token_bytes, ids)).decode()


def random_chat(random, filling=""):
    """Messages of every kind in any order, and the words that the model must see.

    Each text has a word of its own, and `filling` after it.
    """
    numbers, messages, words, waiting = count(), [], [], []

    def text(must_be_seen=True):
        word = f"word{next(numbers)}x"
        words.extend([word] * must_be_seen)
        return word + filling

    def made():
        arguments = random.choice(['{"city": %s}', '{"city": %s', "[%s]"]) % json.dumps(text())
        waiting.append(f"id{next(numbers)}")
        return ToolCall(waiting[-1], random.choice(["weather", "gone", ""]), arguments)

    for kind in random.choices("ssuuuaaccrrre", k=random.randint(1, 7)):
        if kind == "c":
            # What is said just before calls is text beside them, which some templates leave out.
            for answer in takewhile(lambda it: it.role == "assistant", reversed(messages)):
                words[:] = [word for word in words if word + filling not in answer.parts]
            said = text(must_be_seen=False) * random.randint(0, 1)
            calls = tuple(made() for _ in range(random.randint(1, 2)))
            messages.append(Message("assistant", (said,), text(must_be_seen=False), calls))
        elif kind == "r":
            id = waiting.pop(random.randrange(len(waiting))) if waiting else "lost"
            messages.append(Message("tool", (text(),), tool_call_id=id))
        elif kind == "e":
            messages.append(Message(random.choice(["system", "user", "assistant"]), ()))
        else:
            messages.append(says({"s": "system", "u": "user", "a": "assistant"}[kind], text()))
    if not words:
        messages.append(says("user", text()))
    return Chat(tuple(messages), tools=random.choice([(), TOOLS])), words


def _tool(name, schema):
    return Tool(name, "Does it.", json.dumps(schema))


def _arguments(**properties):
    return {"type": "object", "properties": properties}


_TEXT, _NULL = {"type": "string"}, {"type": "null"}
_TREE = _arguments(seen_children={"type": "array", "items": {"$ref": "#/$defs/Tree"}})
# The model must see each word that begins with "seen_".
HARD_TOOLS = (
    _tool("optional", _arguments(a={"anyOf": [_arguments(seen_inside=_TEXT), _NULL]})),
    _tool("union", _arguments(a={"oneOf": [_arguments(seen_one=_TEXT), {"const": "seen_two"}]})),
    _tool("linked", _arguments(a={"$ref": "#/$defs/A"}) | {"$defs": {"A": {"enum": ["seen_it"]}}}),
    _tool("tree", {"$ref": "#/$defs/Tree", "$defs": {"Tree": _TREE}}),
    _tool("nullable", _arguments(a=_arguments(seen_b=_TEXT) | {"type": ["object", "null"]})),
    _tool("either", {"anyOf": [_arguments(seen_left=_TEXT), _arguments(seen_right=_TEXT)]}),
    _tool("keywords", _arguments(type={"type": "string", "description": "seen_kind"})),
    _tool("nulls", {"type": None, "properties": None, "required": None}),
    _tool("lists", {"properties": [], "required": "a"}),
    _tool("booleans", _arguments(seen_any=True, never=False, seen_short="string", seen_no=None)),
    _tool("nested", _arguments(a=_arguments(seen_c={"enum": None}) | {"required": True})),
    _tool("items", _arguments(seen_d={"type": "array", "items": {"type": None, "required": 1}})),
    _tool("words", _arguments(seen_e={"type": 5, "description": ["a"], "$ref": "#/nowhere"})),
    *(_tool(f"no_object_{at}", schema) for at, schema in enumerate([None, True, [], "a"])),
    Tool("bare"),
    Tool("deep", "", '{"items":' * 3000 + '{"title": "seen_deep"}' + "}" * 3000),
    Tool("halved", "", '{"properties": {"seen_half": {"description": "\\ud83c"}}}'),
)
HARD_WORDS = re.findall(r"seen_\w+", " ".join(tool.parameters for tool in HARD_TOOLS))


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
    switched_off = {"enable_thinking": False, "thinking": False}
    switched_off |= {"reasoning_effort": "low"} if format == "harmony" else {}
    return tokenizer.apply_chat_template(
        messages,
        tools=[{"type": "function", "function": it} for it in tools] or None,
        add_generation_prompt=True,
        return_dict=False,
        **switched_off if chat.reasoning_effort else {},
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
