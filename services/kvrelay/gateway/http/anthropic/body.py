"""The bodies of /v1/messages and /v1/messages/count_tokens, with their tools.

For a built-in tool such as `bash_20250124`, a request gives only the type, since Anthropic's models
were trained on it. Other models need the description and schema that are written here.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from kvrelay.core import limits
from kvrelay.core.errors import InvalidRequestError, shorten
from kvrelay.core.request import Chat, Effort, Request, Tool, ToolChoice
from kvrelay.core.sampling import DEFAULTABLE, Constraint, Sampling
from kvrelay.gateway.http.anthropic.messages import (
    EffortConfig,
    System,
    Turns,
    conversation,
    tool_changes,
)
from kvrelay.gateway.http.encoding import Json, json_text
from kvrelay.gateway.http.fields import (
    SCHEMA_NAMES,
    Fields,
    OffValues,
    OpenFields,
    OtherNames,
    SamplingFields,
    Schema,
    Strict,
    by_type,
    count_first,
    schema_text,
)
from kvrelay.gateway.scoring import with_a_token_to_draw
from kvrelay.prompt.chat.variables import check_variables

_STRING = {"type": "string"}
_WHOLE = {"type": "integer"}
_NOT_STRINGS = {
    "insert_line": _WHOLE,
    "view_range": {"type": "array", "items": _WHOLE, "minItems": 2, "maxItems": 2},
}

# For each command: the arguments that it needs, and what it does with them.
_Commands = Mapping[str, tuple[tuple[str, ...], str]]

_EDITS: _Commands = {
    "view": (("path",), "lists the folder, or shows the file, at path; view_range picks lines"),
    "create": (("path", "file_text"), "writes file_text to path"),
    "str_replace": (("path", "old_str", "new_str"), "puts new_str for the one old_str in path"),
}
_UNDO: _Commands = {"undo_edit": (("path",), "takes back the last edit of path")}
_MOVES: _Commands = {
    "delete": (("path",), "removes path"),
    "rename": (("old_path", "new_path"), "moves old_path to new_path"),
}


def _insert(text: str) -> _Commands:
    """Versions differ in the name of the argument that holds the text."""
    return {"insert": (("path", "insert_line", text), f"adds {text} after line insert_line")}


def _file_tool(purpose: str, commands: _Commands) -> Json:
    names = [*(name for needed, _ in commands.values() for name in needed), "view_range"]
    meanings = " ".join(f"{command} {does}." for command, (_, does) in commands.items())
    return {
        "description": f"{purpose} {meanings}",
        "input_schema": {
            "type": "object",
            "properties": {"command": {"type": "string", "enum": list(commands)}}
            | {name: _NOT_STRINGS.get(name, _STRING) for name in names},
            "required": ["command"],
            "anyOf": [
                {"properties": {"command": {"const": command}}, "required": list(needed)}
                for command, (needed, _) in commands.items()
            ],
        },
    }


_BASH: Json = {
    "description": "Runs command in a bash shell that stays open. restart opens a new one instead.",
    "input_schema": {
        "type": "object",
        "properties": {"command": _STRING, "restart": {"type": "boolean"}},
        "required": ["command"],
    },
}
_EDITOR = "Reads and edits text files."
_EDITOR_WITH_UNDO = _file_tool(_EDITOR, {**_EDITS, **_insert("new_str"), **_UNDO})

# By type, the fields that a custom tool would have.
DEFINITIONS: Mapping[str, Json] = {
    "bash_20241022": _BASH,
    "bash_20250124": _BASH,
    "memory_20250818": _file_tool(
        "Keeps notes between conversations, as files under /memories. View that folder first.",
        {**_EDITS, **_insert("insert_text"), **_MOVES},
    ),
    "text_editor_20241022": _EDITOR_WITH_UNDO,
    "text_editor_20250124": _EDITOR_WITH_UNDO,
    "text_editor_20250429": _file_tool(_EDITOR, {**_EDITS, **_insert("new_str")}),
    "text_editor_20250728": _file_tool(_EDITOR, {**_EDITS, **_insert("insert_text")}),
}


_SEARCH = "tool_search_tool"
# The type prefixes of the tools that Anthropic's servers run. Most types end in a date.
_HOSTED = ("advisor", "code_execution", "mcp_toolset", "wait", "web_fetch", "web_search", _SEARCH)


def _define_built_in(tool: Any) -> Any:
    if not isinstance(tool, dict) or str(tool.get("type")).startswith(_HOSTED):
        return tool
    if definition := DEFINITIONS.get(str(tool.get("type"))):
        tool = tool | definition | {"type": "custom"}
    if tool.get("type") not in (None, "custom"):
        raise ValueError(
            f"a tool of type {shorten(tool['type'])} is not supported; give it a name and an "
            f"input_schema, and no type"
        )
    if isinstance(callers := tool.get("allowed_callers"), list) and "direct" not in callers:
        raise ValueError('allowed_callers must include "direct", since the server runs no code')
    return tool


class HostedTool(OpenFields):
    """A tool that the server would have to run. Agents add these by default, so it is ignored."""

    type: str = ""
    name: str = ""


class CustomTool(OpenFields):
    other_names: ClassVar[OtherNames] = {"input_schema": SCHEMA_NAMES}
    # Arguments are always streamed as they come.
    ignored_fields = frozenset(
        {"type", "allowed_callers", "cache_control", "eager_input_streaming"}
    )

    name: str
    description: str = ""
    input_schema: Schema = None
    input_examples: list[Any] = Field(default_factory=list)
    defer_loading: bool = False
    strict: Strict = False

    def tool(self) -> Tool:
        label, description = f"the tool {shorten(self.name)}", self.description
        if self.input_examples:
            description += f"\nExamples of its input: {json_text(self.input_examples, label)}"
        return Tool(self.name, description, schema_text(self.input_schema, label), self.strict)


_Tool = Annotated[
    CustomTool | HostedTool,
    by_type("a tool", {"custom": CustomTool}, "custom", lambda kind: HostedTool),
    BeforeValidator(_define_built_in),
]
Tools = Annotated[list[_Tool], Field(fail_fast=True), BeforeValidator(count_first)]


class AnthropicToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def tool_choice(self) -> ToolChoice:
        if (self.type == "tool") != bool(self.name):
            raise InvalidRequestError('tool_choice has a name if, and only if, its type is "tool"')
        if self.type == "tool":
            return ToolChoice("required", (self.name,), parallel=False)
        parallel = not self.disable_parallel_tool_use
        return ToolChoice("required" if self.type == "any" else self.type, parallel=parallel)


def offered(
    tools: Sequence[CustomTool | HostedTool],
    choice: AnthropicToolChoice,
    changes: Iterable[tuple[str, bool]],
) -> tuple[Tool, ...]:
    """The tools that the model sees: all except hosted, removed and still deferred ones."""
    hosted = [each for each in tools if isinstance(each, HostedTool)]
    own = [each for each in tools if isinstance(each, CustomTool)]
    for each in hosted:
        if (choice.type == "any" and not own) or (choice.name and choice.name == each.name):
            raise InvalidRequestError(
                f"tool_choice requires a tool of type {shorten(each.type)}, which is not "
                "supported, since the server runs no tools"
            )
    # The hosted tool search does not run here. If the request relies on it, every deferred tool is
    # loaded, or none could ever be called.
    defers = not any(each.type.startswith(_SEARCH) for each in hosted)
    loaded = {choice.name: True} | dict(changes)  # to choose a deferred tool is to load it
    return tuple(it.tool() for it in own if loaded.get(it.name, not (defers and it.defer_loading)))


# The edits that ask for a history to be left as it is. Claude Code sends one with every request.
_KEEP_ALL = [{"type": "clear_thinking_20251015", "keep": all_} for all_ in ("all", {"type": "all"})]


class ThinkingConfig(Fields):
    ignored_fields = frozenset({"block_binding"})  # signatures here are not tied to a conversation

    type: Literal["enabled", "adaptive", "disabled", "between_tools"]
    budget_tokens: int | None = Field(default=None, ge=0)
    display: Literal["summarized", "omitted", "updates", "titles"] = "summarized"

    @model_validator(mode="after")
    def _enabled_needs_a_budget(self) -> Self:
        if self.type == "enabled" and self.budget_tokens is None:
            raise ValueError('thinking.budget_tokens is required, unless the type is "adaptive"')
        return self

    @property
    def on(self) -> bool:
        """Whether to think. `between_tools` is how some of Anthropic's models are told not to."""
        return self.type in ("enabled", "adaptive")


class OutputFormat(Fields):
    type: Literal["json_schema"]
    definition: dict[str, Any] = Field(alias="schema")


class OutputConfig(EffortConfig):
    unsupported_fields = frozenset({"task_budget"})

    format: OutputFormat | None = None


class CountBody(SamplingFields):
    """The body of count_tokens. It accepts every field of /v1/messages, so one body suits both."""

    ignored_fields = frozenset(
        {
            # Labels and billing.
            *("metadata", "diagnostics", "billing_policy", "fallback_credit_token"),
            # Caches and speed.
            *("cache_control", "inference_geo", "server_timeout_minutes", "speed"),
            # What other hosts take in the body in place of a header.
            *("anthropic_beta", "anthropic_version", "betas"),
            # The models to try after a refusal on grounds of policy, which never happens here.
            "fallbacks",
        }
    )
    off_values: ClassVar[OffValues] = {
        "context_management": ({}, {"edits": []}, *({"edits": [edit]} for edit in _KEEP_ALL)),
        "mcp_servers": ([],),
        "resumption": ({"type": "disabled"},),
    }
    unsupported_fields = frozenset({"compaction", "container", "thread"})

    messages: Turns
    system: System = Field(default_factory=list)
    tools: Tools = Field(default_factory=list)
    tool_choice: AnthropicToolChoice = AnthropicToolChoice()
    thinking: ThinkingConfig = ThinkingConfig(type="disabled")
    output_config: OutputConfig = OutputConfig()
    # Where the first beta of structured outputs had it.
    output_format: OutputFormat | None = None
    max_tokens: int = 0
    stop_sequences: list[str] = Field(default_factory=list, max_length=limits.MAX_STOP_STRINGS)
    stream: bool = False
    cache_salt: str = ""
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    def chat(self) -> Chat:
        check_variables(self.chat_template_kwargs)
        messages = conversation(self.system, self.messages)
        return Chat(
            messages,
            continue_final_message=bool(messages) and messages[-1].role == "assistant",
            chat_template_kwargs=self.chat_template_kwargs,
            tools=offered(self.tools, self.tool_choice, tool_changes(self.messages)),
            reasoning_effort=self._effort(),
        )

    def _effort(self) -> Effort | None:
        """The reasoning effort. `output_config.effort` applies only if `thinking` is on."""
        switches = {"enable_thinking", "thinking", "reasoning_effort"}
        if "thinking" not in self.model_fields_set and switches & self.chat_template_kwargs.keys():
            return None  # the template's own variables decide
        if not self.thinking.on:
            return "none"
        later = (turn.output_config for turn in self.messages if turn.role == "system")
        efforts = [config.effort for config in (self.output_config, *later) if config.effort]
        return efforts[-1] if efforts else "high"


class MessagesBody(CountBody):
    max_tokens: int = Field(ge=0)

    def request(self) -> Request:
        """A `max_tokens` of 0 only warms the cache."""
        request = Request(
            self.chat(),
            Sampling(**self._numbers()),
            max_tokens=self.max_tokens,
            stop=tuple(self.stop_sequences),
            constraint=self._constraint(),
            cache_salt=self.cache_salt,
            unset=DEFAULTABLE.difference(self.model_fields_set),
            tool_choice=self.tool_choice.tool_choice(),
            reasoning_budget=self.thinking.budget_tokens if self.thinking.on else None,
            receipt=self.receipt,
        )
        return with_a_token_to_draw(request)

    def _constraint(self) -> Constraint | None:
        if self.output_format and self.output_config.format not in (None, self.output_format):
            raise InvalidRequestError("output_format and output_config.format disagree; give one")
        if (asked := self.output_config.format or self.output_format) is None:
            return None
        return Constraint("json_schema", (json_text(asked.definition, "the output's schema"),))
