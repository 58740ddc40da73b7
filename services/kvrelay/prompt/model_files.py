"""Reads the small configuration files of a Hugging Face folder."""

import json
from pathlib import Path
from typing import Any

from kvrelay.core.errors import ModelError


def read_json(path: Path) -> dict[str, Any]:
    """The file's object, or an empty one if there is no such file."""
    if not path.is_file():
        return {}
    try:
        fields = json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise ModelError(f"{path} cannot be read: {error}") from error
    if not isinstance(fields, dict):
        raise ModelError(f"{path} does not hold a JSON object")
    return fields


def read_chat_template(folder: Path) -> str | None:
    """The template from the newest of the places where transformers has kept it."""
    if (path := folder / "chat_template.jinja").is_file():
        return path.read_text(encoding="utf-8-sig")
    for name in ("chat_template.json", "processor_config.json", "tokenizer_config.json"):
        template = read_json(folder / name).get("chat_template")
        if isinstance(template, list):
            template = {entry["name"]: entry["template"] for entry in template}
        if isinstance(template, dict):
            template = template.get("default")
        if template:
            return str(template)
    return None


def read_token_names(folder: Path) -> dict[str, str]:
    """The names of `bos_token`, `eos_token` and the like."""
    fields = read_json(folder / "special_tokens_map.json")
    fields |= read_json(folder / "tokenizer_config.json")
    names = {
        role: token.get("content") if isinstance(token, dict) else token
        for role, token in fields.items()
        if role.endswith("_token")
    }
    return {role: name for role, name in names.items() if isinstance(name, str)}
