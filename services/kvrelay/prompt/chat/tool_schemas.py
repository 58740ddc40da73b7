"""Rewrites tools for a template that walks their schemas. Most templates just print them as JSON.

Such a template can crash on a sloppy schema, or leave out what it does not know: Gemma 4's shows
nothing of an `anyOf` or a `$ref`, though the grammar holds the model to them. What it leaves out is
found by running it on a copy in which every subschema has a numbered description.
"""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from kvrelay.core import limits
from kvrelay.core.request import Tool
from kvrelay.core.validation import is_deeper

Schema = dict[str, Any]
# The prompt that the template makes of these tools, or None if it fails on them.
RenderTools = Callable[[Sequence[Tool]], str | None]
# One of a schema's own keywords, and the name of the argument if that is "properties".
_Branch = tuple[str, str]

_NO_PARAMETERS = '{"type": "object", "properties": {}}'
_DEFINITIONS = ("$defs", "definitions")
_SCHEMAS_BY_NAME = ("properties", "patternProperties", "dependentSchemas", *_DEFINITIONS)
_SCHEMAS = (
    "items",
    "prefixItems",
    "additionalProperties",
    "anyOf",
    "oneOf",
    "allOf",
    "then",
    "else",
)
_KINDS: dict[str, Any] = {"type": str | list, "description": str, "required": list, "enum": list}
_KINDS |= dict.fromkeys(_SCHEMAS_BY_NAME, dict)
_ANNOTATIONS = frozenset({"description", "title", "default", "examples"})
_NUMBER = re.compile(r"seen(\d+)here")
# References can multiply a schema's size, or go round in a circle.
_MAX_INLINED_DEPTH, _MAX_GROWTH = 8, 4


def openai_function(tool: Tool) -> dict[str, object]:
    """The tool as a `function` object of OpenAI's API, which is what templates expect."""
    fields: dict[str, object] = {"name": tool.name}
    fields |= {"description": tool.description} if tool.description else {}
    return fields | ({"parameters": json.loads(tool.parameters)} if tool.parameters else {})


def limit_depth(tool: Tool) -> Tool:
    """A schema that is too deep to walk goes into the description, as text."""
    most = limits.MAX_ARGUMENTS_DEPTH
    with suppress(RecursionError):
        brackets = tool.parameters.count("{") + tool.parameters.count("[")
        if brackets <= most or not is_deeper(json.loads(tool.parameters), most):
            return tool
    return _in_words(tool)


def adapt_tools(tools: Sequence[Tool], show: RenderTools) -> tuple[Tool, ...]:
    """Rewrite tools so that the template accepts them and shows every field and enum value.

    A well-formed tool that the template already shows whole is unchanged.
    """
    tidy = accepted_tools([_with_schema(tool, _tidy_root) for tool in tools], show)
    unseen = _unseen(tidy, show) if tools else []
    pairs = zip(tidy, unseen, strict=True)
    flat = tuple(_with_schema(tool, _flat) if lost else tool for tool, lost in pairs)
    if any("null" in tool.parameters for tool in flat) and _omits_nullable(show):
        flat = tuple(_with_schema(tool, _with_nulls_in_words) for tool in flat)
    if flat == tidy and not any(unseen):
        return tidy
    flat = accepted_tools(flat, show)
    return tuple(map(_with_the_rest_in_words, flat, _unseen(flat, show)))


def accepted_tools(tools: Sequence[Tool], show: RenderTools) -> tuple[Tool, ...]:
    """Bisect the list to find the tools on which the template fails, and simplify only those."""
    if not tools or show(tools) is not None:
        return tuple(tools)
    if middle := len(tools) // 2:
        return accepted_tools(tools[:middle], show) + accepted_tools(tools[middle:], show)
    tidy = _with_schema(tools[0], _tidy_root)
    full = replace(tidy, description=tidy.description or tidy.name)
    full = replace(full, parameters=full.parameters or _NO_PARAMETERS)
    tries = tidy, full, _with_schema(full, _with_defaults_in_words)
    return (next((it for it in tries if show([it]) is not None), _in_words(tools[0])),)


def _with_schema(tool: Tool, change: Callable[[Any], Schema]) -> Tool:
    if not tool.parameters:
        return tool
    return replace(tool, parameters=_as_text(change(json.loads(tool.parameters))))


def _as_text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _with_subschemas(schema: Schema, change: Callable[[Schema], Schema]) -> Schema:
    """A copy in which each schema directly inside it has been through `change`."""

    def changed(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(changed, value))
        return change(value) if isinstance(value, dict) and value else value

    copy = dict(schema)
    for keyword, value in schema.items():
        if keyword in _SCHEMAS_BY_NAME:
            copy[keyword] = {name: change(each) for name, each in value.items()}
        elif keyword in _SCHEMAS:
            copy[keyword] = changed(value)
    return copy


def _tidy_root(schema: Any) -> Schema:
    return _tidy(schema) if isinstance(schema, dict) else json.loads(_NO_PARAMETERS)


def _tidy(schema: Any) -> Schema:
    """Drop the keywords whose values have the wrong type, and write the schema `true` as `{}`."""
    if not isinstance(schema, dict):
        return {"not": {}} if schema is False else _tidy({"type": schema})
    kept = {key: it for key, it in schema.items() if isinstance(it, _KINDS.get(key, object))}
    for keyword in ("type", "required"):
        if isinstance(names := kept.get(keyword), list):
            kept[keyword] = [name for name in names if isinstance(name, str)]
    return _with_subschemas(kept, _tidy)


def _with_defaults_in_words(schema: Schema) -> Schema:
    """gpt-oss's template fails on an `enum` or a `oneOf` whose default is not a string."""
    copy = _with_subschemas(schema, _with_defaults_in_words)
    if copy.keys() & {"enum", "oneOf"} and not isinstance(copy.get("default", ""), str):
        _describe(copy, f"The default is {_as_text(copy.pop('default'))}.")
    return copy


def _omits_nullable(show: RenderTools) -> bool:
    def shown(nullable: bool) -> str | None:
        arguments = {"a": {"type": "integer", "nullable": nullable}}
        return show([Tool("f", "d", _as_text({"type": "object", "properties": arguments}))])

    return shown(True) == shown(False)


def _with_nulls_in_words(schema: Schema) -> Schema:
    """gpt-oss's template omits `nullable` on most types, and prints an enum's null as "None"."""
    copy = _with_subschemas(schema, _with_nulls_in_words)
    if copy.get("type") == "string" and "enum" in copy:
        copy["enum"] = [value for value in copy["enum"] if value is not None]
    if copy.get("nullable") and copy.get("default", "") is not None:  # or the default shows it
        _describe(copy, "May be null.")
    return copy


def _describe(schema: Schema, words: str) -> None:
    schema["description"] = f"{schema.get('description', '')} {words}".lstrip()


def _in_words(tool: Tool) -> Tool:
    words = f"The JSON Schema of its arguments: {tool.parameters or _NO_PARAMETERS}"
    return replace(_saying(tool, words), parameters=_NO_PARAMETERS)


def _saying(tool: Tool, words: str) -> Tool:
    return replace(tool, description=f"{tool.description}\n{words}".lstrip())


def _unseen(tools: Sequence[Tool], show: RenderTools) -> list[set[_Branch]]:
    """For each tool, the branches of its schema that the template does not show whole."""
    owners: list[tuple[int, _Branch]] = []

    def number(owner: tuple[int, _Branch]) -> str:
        owners.append(owner)
        return f"seen{len(owners) - 1}here"

    def numbered(owner: tuple[int, _Branch], schema: Schema, label: str = "") -> Schema:
        label = label or number(owner)
        others = {key: it for key, it in schema.items() if key not in ("items", "properties")}
        copy = _with_subschemas(others, partial(numbered, owner)) | {"description": label}
        copy |= {"enum": [number(owner)]} if "enum" in schema else {}
        copy |= {key: number(owner) for key in ("const", "$ref") if key in schema}
        # gpt-oss's template prints no inner descriptions. Where there is none to lose, it is enough
        # that it prints the array, or the property's name.
        if "items" in schema:
            of_items = partial(numbered, owner, label=label * _lacks_description(schema["items"]))
            copy |= _with_subschemas({"items": schema["items"]}, of_items)
        if "properties" in schema:
            copy["properties"] = dict(field(owner, *it) for it in schema["properties"].items())
        return copy

    def field(owner: tuple[int, _Branch], name: str, schema: Schema) -> tuple[str, Schema]:
        copy = numbered(owner, schema)
        is_keyword = name in (*_KINDS, "nullable")  # Gemma 4's templates skip such a property
        return name + copy["description"] * (_lacks_description(schema) and not is_keyword), copy

    def numbered_root(index: int, schema: Schema) -> Schema:
        copy = {}
        for key, value in schema.items():
            if key == "properties":
                copy[key] = {name: numbered((index, (key, name)), it) for name, it in value.items()}
            else:
                copy |= _with_subschemas({key: value}, partial(numbered, (index, (key, ""))))
        return copy

    text = show([_with_schema(it, partial(numbered_root, at)) for at, it in enumerate(tools)])
    seen = set(map(int, _NUMBER.findall(text or "")))
    unseen: list[set[_Branch]] = [set() for _ in tools]
    for at, (index, branch) in enumerate(owners):
        if at not in seen:
            unseen[index].add(branch)
    return unseen


def _lacks_description(schema: Any) -> bool:
    return isinstance(schema, dict) and not schema.get("description")


def _with_the_rest_in_words(tool: Tool, unseen: set[_Branch]) -> Tool:
    if not unseen:
        return tool
    schema = json.loads(tool.parameters)
    arguments = schema.get("properties", {})
    lost = {name: it for name, it in arguments.items() if ("properties", name) in unseen}
    rest = {"properties": lost} if lost else {}
    rest |= {key: value for key, value in schema.items() if (key, "") in unseen}
    return _saying(tool, f"Its arguments also follow this JSON Schema: {_as_text(rest)}")


def _flat(root: Schema) -> Schema:
    """Inline `$ref`s, and write "this or null" as `nullable`, as Gemma 4 was trained."""
    room = _MAX_GROWTH * len(_as_text(root))

    def flat(inside: tuple[str, ...], depth: int, schema: Schema) -> Schema:
        nonlocal room
        schema = _without_unions(schema)
        reference = schema.get("$ref")
        may_grow = room > 0 and depth < _MAX_INLINED_DEPTH and reference not in inside
        if may_grow and isinstance(reference, str) and (target := _target(root, reference)):
            room -= len(_as_text(target))
            if joined := _joined(schema, "$ref", _tidy(target)):
                return flat((*inside, reference), depth + 1, joined)
        return _with_subschemas(schema, partial(flat, inside, depth + 1))

    schema = flat(("#",), 0, {key: it for key, it in root.items() if key not in _DEFINITIONS})
    is_referred_to = '"$ref"' in _as_text(schema)
    return schema | {key: root[key] for key in _DEFINITIONS if key in root and is_referred_to}


def _target(root: Schema, reference: str) -> Schema | None:
    start, *steps = reference.split("/")
    target: Any = root if start == "#" else None
    for step in steps:
        key = step.replace("~1", "/").replace("~0", "~")
        target = target.get(key) if isinstance(target, dict) else None
    return target if isinstance(target, dict) else None


def _without_unions(schema: Schema) -> Schema:
    """Replace a union that has one member, or one and null, with that member."""
    kinds = schema.get("type")
    if isinstance(kinds, list) and len(real := [it for it in kinds if it != "null"]) == 1:
        schema = schema | {"type": real[0]} | ({"nullable": True} if real != kinds else {})
    for keyword in ("anyOf", "oneOf", "allOf"):
        if isinstance(members := schema.get(keyword), list):
            real = [member for member in members if member != {"type": "null"}]
            is_single = len(real) == 1 and isinstance(real[0], dict)
            if is_single and (joined := _joined(schema, keyword, real[0])):
                return _without_unions(joined | ({"nullable": True} if real != members else {}))
    return schema


def _joined(schema: Schema, keyword: str, inner: Schema) -> Schema | None:
    """Merge `inner` into `schema` in place of `keyword`. None if the two disagree on a rule."""
    outer = {key: value for key, value in schema.items() if key != keyword}
    if any(outer[key] != inner[key] for key in (outer.keys() & inner.keys()) - _ANNOTATIONS):
        return None
    texts = dict.fromkeys(filter(None, (outer.get("description"), inner.get("description"))))
    return inner | outer | ({"description": "\n".join(texts)} if texts else {})
