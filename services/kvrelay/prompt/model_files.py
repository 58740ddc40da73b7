"""Reads the small configuration files of a Hugging Face folder."""

from pathlib import Path

from kvrelay.core.config_files import read_json


def read_chat_template(folder: Path) -> str | None:
    """The template from the newest of the places where transformers has kept it."""
    if (path := folder / "chat_template.jinja").is_file():
        return path.read_text(encoding="utf-8-sig")
    for name in ("chat_template.json", "processor_config.json", "tokenizer_config.json"):
        template = read_json(folder / name, optional=True).get("chat_template")
        if isinstance(template, list):
            template = {entry["name"]: entry["template"] for entry in template}
        if isinstance(template, dict):
            template = template.get("default")
        if template:
            return str(template)
    return None


def read_token_names(folder: Path) -> dict[str, str]:
    """The names of `bos_token`, `eos_token` and the like."""
    fields = read_json(folder / "special_tokens_map.json", optional=True)
    fields |= read_json(folder / "tokenizer_config.json", optional=True)
    names = {
        role: token.get("content") if isinstance(token, dict) else token
        for role, token in fields.items()
        if role.endswith("_token")
    }
    return {role: name for role, name in names.items() if isinstance(name, str)}
