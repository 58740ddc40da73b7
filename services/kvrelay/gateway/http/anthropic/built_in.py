"""The tools that Anthropic defines and the client runs, each as a description and a schema.

Anthropic's models were trained on them, so a request gives only the type. Others must be told.
"""

from collections.abc import Mapping

from kvrelay.gateway.http.json_text import Json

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
