"""Builds the variables that a chat template reads (`messages`, `tools`), with user text hidden."""

import hashlib
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from kvrelay.core.request import Chat, Message
from kvrelay.grammar.tool_calls.formats import PLAIN, CallFormat
from kvrelay.prompt.chat.escaping import LEAD, Markup, Printable, with_text_changed
from kvrelay.prompt.chat.tool_schemas import openai_function
from kvrelay.prompt.tools import arguments_of

RESULT_TAGS = ("<tool_response>", "</tool_response>")

Parts = list[dict[str, str]]
Hide = Callable[[str], str]
_SHORT_ID = re.compile("[a-zA-Z0-9]{9}")
# Each template reads an earlier thought under one of these names.
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")


@dataclass(frozen=True)
class TemplateCapabilities:
    """What a chat template supports, and its quirks. `ChatTemplate` finds them by trial renders."""

    format: CallFormat = PLAIN
    specials: frozenset[str] = frozenset()  # the names of the tokenizer's special tokens
    prints_calls: bool = True  # if not, calls are written into the message's text
    prints_schemas: bool = True  # it prints tools' schemas whole, and does not walk them
    needs_a_list_of_tools: bool = False  # it fails if `tools` is None
    needs_descriptions: bool = False  # it fails on a tool without one
    # It writes results into the assistant's own turn, and the text beside a call after them.
    results_in_turn: bool = False
    takes_first_for_question: bool = False  # with tools, it treats message 1 as a user's
    result_role: str = "tool"  # the role under which it takes a tool's result
    keeps_late_system: bool = True  # it writes a system message in mid-conversation in its place
    tells_questions_by_tags: bool = False  # a user's text between RESULT_TAGS is no question
    thinks_in_parts: bool = False  # it reads reasoning from a content part of type "thinking"
    opens_thoughts: bool = False  # it writes the opening marker, and the model only closes it
    # Maps each reasoning effort that the template does not know to the nearest that it does. None
    # leaves the variable unset.
    efforts: Mapping[str, str | None] = field(default_factory=dict)

    @property
    def misplaces_call_text(self) -> bool:
        """Whether the template would not print the text beside a call as the model wrote it."""
        return self.results_in_turn or self.format.channels is not None

    def own_tag(self, tag: str) -> str:
        """A tag for kvrelay to write into a message. A special token's name stays plain text."""
        return tag if tag in self.specials else Markup(tag)


def content_parts(message: Message, hide: Hide, show: Hide = str) -> Parts:
    """A message's content as a list of typed parts, with adjacent texts joined.

    `Markup` goes through `show`, and all other text through `hide`.
    """
    parts: Parts = []
    for is_text, group in groupby(message.parts or ("",), key=lambda part: isinstance(part, str)):
        if is_text:
            texts = (part for part in group if isinstance(part, str))
            runs = groupby(texts, key=lambda text: isinstance(text, Markup))
            shown = ("".join(map(show, run)) if own else hide("".join(run)) for own, run in runs)
            parts.append({"type": "text", "text": "".join(shown)})
        else:
            parts += [{"type": "image"} for _ in group]
    return parts


def template_context(
    chat: Chat,
    contents: list[Parts],
    string_roles: tuple[str, ...],
    caps: TemplateCapabilities,
    hide: Hide,
) -> dict[str, Any]:
    """The template's variables for a chat.

    `contents` are the messages' parts, already hidden, and `hide` is for all other text. Messages
    of the `string_roles` get a string as their content, and the others a list.
    """

    def hidden(value: Any) -> Any:
        return with_text_changed(value, lambda text: Printable(hide(text)))

    messages = []
    names: dict[str, str] = {}
    for message, parts in zip(chat.messages, contents, strict=True):
        names |= {call.id: call.name for call in message.tool_calls}
        fields = _further_fields(message, names, caps, hidden)
        parts = _with_fields_moved_in(parts, fields, caps)
        is_one_text = len(parts) == 1 and "text" in parts[0]
        as_string = is_one_text and message.role in (*string_roles, "tool")
        content = parts[0]["text"] if as_string else parts
        role = caps.result_role if message.role == "tool" else message.role
        messages.append({"role": role, "content": content, **fields})
    functions = [
        {key: hidden(it) for key, it in openai_function(tool).items()} for tool in chat.tools
    ]
    tools = [{"type": "function", "function": function} for function in functions]
    if tools and caps.format.tools_in_system:
        if messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": ""})
        messages[0]["tools"] = json.dumps(functions, ensure_ascii=False)
    return {
        "messages": messages,
        "add_generation_prompt": not chat.continue_final_message,
        "tools": tools if tools or caps.needs_a_list_of_tools else None,
        "documents": None,
    }


def _further_fields(
    message: Message,
    names: dict[str, str],
    caps: TemplateCapabilities,
    hidden: Callable[[Any], Any],
) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    if message.reasoning:
        fields |= dict.fromkeys(_REASONING_FIELDS, hidden(message.reasoning))
    if message.tool_calls:
        fields["tool_calls"] = [
            {
                "id": hidden(_id(call.id, caps.format)),
                "type": "function",
                "function": {"name": hidden(call.name), "arguments": hidden(arguments_of(call))},
            }
            for call in message.tool_calls
        ]
    if message.role == "tool":
        fields["tool_call_id"] = hidden(_id(message.tool_call_id, caps.format))
        if name := names.get(message.tool_call_id, "unknown" * caps.results_in_turn):
            fields["name"] = hidden(name)
    return fields


def _with_fields_moved_in(
    parts: Parts, fields: dict[str, Any], caps: TemplateCapabilities
) -> Parts:
    if "tool_calls" in fields and not caps.prints_calls:
        functions = (call["function"] for call in fields.pop("tool_calls"))
        calls = caps.format.write((it["name"], it["arguments"]) for it in functions)
        text, others = parts[-1].get("text", ""), parts[:-1] if "text" in parts[-1] else parts
        parts = [*others, {"type": "text", "text": f"{text}\n{calls}" if text else calls}]
    if "tool_calls" in fields and caps.misplaces_call_text and parts[-1].get("text"):
        function = fields["tool_calls"][0]["function"]
        function["name"] = f"{LEAD}{parts[-1]['text']}{LEAD}{function['name']}"
        parts = [*parts[:-1], {"type": "text", "text": ""}]
    if "reasoning" in fields and caps.thinks_in_parts:
        parts = [{"type": "thinking", "thinking": fields["reasoning"]}, *parts]
    return parts


def with_texts_before_calls(markup: str, caps: TemplateCapabilities) -> str:
    """Move the text that accompanies a tool call to before the call, where the model wrote it.

    Gemma 4's templates would print it after the result and end the turn there. gpt-oss's would
    print it as reasoning, or refuse it beside real reasoning. So the text is passed through the
    template inside the call's name, between two LEAD characters.
    """
    if not caps.misplaces_call_text:
        return markup
    opening, channels = "".join(caps.format.openings[0]), caps.format.channels
    pieces = markup.split(LEAD)
    for at in range(1, len(pieces), 2):
        if pieces[at - 1].endswith(opening):
            text = pieces[at]
            if channels:
                text = f"{channels.preamble}{text}{channels.end}{channels.start}"
            pieces[at - 1 : at + 1] = pieces[at - 1].removesuffix(opening), text + opening
        else:
            pieces[at] = ""  # the name is repeated with the result
    return "".join(pieces)


def _id(given: str, format: CallFormat) -> str:
    if format.short_ids and not _SHORT_ID.fullmatch(given):
        return hashlib.sha256(given.encode()).hexdigest()[:9]
    return given
