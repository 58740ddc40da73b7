"""Writes a bundle's prompt folder: its vocabulary and settings.json. Does not use transformers.

A tokenizer file that comes alone, as Meta's and Mistral's do, gets its family's chat template.
"""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from kvrelay.core.errors import ModelError
from kvrelay.core.files import read_json, write_file
from kvrelay.core.prompt_settings import (
    VOCABULARY_FILES,
    ImageSettings,
    PromptSettings,
    TokenizerSettings,
)
from kvrelay.prompt.chat.template import as_id_list, chat_settings, turn_ends
from kvrelay.tokenizer.files import (
    apply_metadata,
    read_added_tokens,
    read_chat_template,
    read_token_names,
    read_tokenizer_file,
)
from kvrelay.tokenizer.tokenizer import Tokenizer

TOKENIZER_NAMES = ("tokenizer.json", "tokenizer.model", "tokenizer.bin", "tekken.json")

# For a tokenizer that comes with no configuration.
_USUAL_BOS = ("<|begin_of_text|>", "<s>")
_USUAL_EOS = ("<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "</s>", "<|im_end|>", "<|endoftext|>")
# These write nonsense without a BOS. Gemma 4 -it's tokenizer adds none, since its template does.
_NEEDS_BOS = (
    "gemma3",
    "gemma3_text",
    "gemma4",
    "gemma4_text",
    "gemma4_unified",
    "gemma4_unified_text",
)

_LLAMA3 = (
    "{{ bos_token }}{% for message in messages %}"
    "<|start_header_id|>{{ message.role }}<|end_header_id|>\n\n{{ message.content | trim }}"
    "<|eot_id|>{% endfor %}<|start_header_id|>assistant<|end_header_id|>\n\n{{ '' }}"
)
# The system text has no turn of its own: it opens the first question.
_LLAMA2 = (
    "{% set has_system = messages[0].role == 'system' %}"
    "{% for message in (messages[1:] if has_system else messages) %}"
    "{% if message.role != loop.cycle('user', 'assistant') %}"
    "{{ raise_exception('after any system message, user and assistant must take turns') }}"
    "{% elif message.role == 'assistant' %} {{ message.content | trim }} {{ eos_token }}"
    "{% else %}{% set system = '<<SYS>>\n' + messages[0].content + '\n<</SYS>>\n\n'"
    " if has_system and loop.first else '' %}"
    "{{ bos_token }}[INST] {{ (system + message.content) | trim }} [/INST]"
    "{% endif %}{% endfor %}"
)
# Mistral joins neighbouring questions or answers, and takes the spaces off a finished answer.
_TEKKEN_TURNS = (
    "{{ bos_token }}{% set held = namespace(texts=[]) %}"
    "{% set last = messages | selectattr('role', 'eq', 'user') | list | last %}"
    "{% for message in messages %}{% if message.role == 'system' %}"
    "{% if system is none %}[SYSTEM_PROMPT]{{ message.content }}[/SYSTEM_PROMPT]{% endif %}"
    "{% else %}{% set held.texts = held.texts + [message.content] %}"
    "{% if loop.last or loop.nextitem.role != message.role %}"
    "{% set text = held.texts | select | join('\\n\\n') %}{% set held.texts = [] %}"
    "{% if message.role == 'user' %}"
    "[INST]{{ system + '\\n\\n' if system and message is sameas last }}{{ text }}[/INST]"
    "{% else %}{{ text if loop.last else text.rstrip(' ') }}{{ eos_token }}"
    "{% endif %}{% endif %}{% endif %}{% endfor %}"
)
# The system text has no turn of its own: it opens the last question.
_TEKKEN_3 = (
    "{% set system = messages | selectattr('role', 'eq', 'system') | map(attribute='content')"
    " | select | join('\\n\\n') %}" + _TEKKEN_TURNS
)
_TEKKEN_7 = "{% set system = none %}" + _TEKKEN_TURNS
# Later versions put settings of the model in the prompt.
_TEKKEN_VERSIONS = {"v3": _TEKKEN_3, "v7": _TEKKEN_7, "v11": _TEKKEN_7, "v13": _TEKKEN_7}


def write_assets(
    source: Path,
    out: Path,
    *,
    tokenizer: Path | None = None,
    metadata: Mapping[str, Any] | None = None,
    images: ImageSettings | None = None,
) -> None:
    """Write the prompt folder `out`. The same input always gives the same bytes.

    `source` is a Hugging Face folder, or a checkpoint or its folder. `tokenizer` replaces the one
    found there. A checkpoint takes its chat template from beside the tokenizer, if there is one.
    `images` are the image settings of a vision model.
    """
    folder = source if source.is_dir() else source.parent
    path = tokenizer or _find_tokenizer(folder)
    is_hugging_face = source.is_dir() and (source / "config.json").is_file()
    if path.is_dir():
        path = _find_tokenizer(path)
    if not is_hugging_face:
        folder = path.parent
    tokenizer_config = read_json(folder / "tokenizer_config.json", optional=True)
    config = read_json(source / "config.json") if is_hugging_face else {}
    added = read_added_tokens(folder)
    file, vocabulary = read_tokenizer_file(path, tokenizer_config, added)
    settings = file.settings
    if images:
        settings = _with_image_token(settings, images, folder)
    names = read_token_names(folder)
    settings = with_needed_bos(_with_bos_and_eos(settings, names, folder), config.get("model_type"))
    template = read_chat_template(folder)
    # A configured tokenizer with no template belongs to a base model, which has no chat format.
    if template is None and not tokenizer_config:
        template = _standard_template(settings, file.tekken_version)
    chat = chat_settings(template, settings, images, names) if template else None
    # This also compiles the template, so a broken one fails the export and not the first request.
    ends = turn_ends(Tokenizer(vocabulary, settings), config, chat)
    settings = replace(settings, eos_ids=tuple(dict.fromkeys((*settings.eos_ids, *ends))))
    settings = apply_metadata(settings, metadata or {})
    chat = chat_settings(template, settings, images, names) if template else None

    out.mkdir(parents=True, exist_ok=True)
    write_file(out / VOCABULARY_FILES[settings.format], file.data)
    PromptSettings(settings, chat, images).write(out)


def with_needed_bos(settings: TokenizerSettings, model_type: str | None) -> TokenizerSettings:
    """Give raw prompts a BOS in models that need one. A chat gets its BOS from the template."""
    is_needed = model_type in _NEEDS_BOS and settings.bos_id is not None
    return replace(settings, bos_count=1) if is_needed else settings


def _find_tokenizer(folder: Path) -> Path:
    for name in TOKENIZER_NAMES:
        if (folder / name).is_file():
            return folder / name
    raise ModelError(
        f"{folder} has none of {', '.join(TOKENIZER_NAMES)}; name the file with --tokenizer"
    )


def _with_image_token(
    settings: TokenizerSettings, images: ImageSettings, folder: Path
) -> TokenizerSettings:
    config = read_json(folder / "config.json", optional=True)
    configured = config.get("image_token_id", config.get("image_token_index"))
    token_id = settings.specials.get(images.token) if configured is None else configured
    if token_id is None:
        raise ModelError(f"{folder} does not say which id the image token {images.token} has")
    return replace(settings, specials=settings.specials | {images.token: token_id})


def _with_bos_and_eos(
    settings: TokenizerSettings, names: dict[str, str], folder: Path
) -> TokenizerSettings:
    def ids_of(*tokens: str | None) -> list[int]:
        return [settings.specials[token] for token in tokens if token in settings.specials]

    generation = read_json(folder / "generation_config.json", optional=True)
    generation = generation or read_json(folder / "config.json", optional=True)
    eos = ids_of(names.get("eos_token")) + as_id_list(generation.get("eos_token_id"))
    eos = eos or [*settings.eos_ids, *ids_of(*_USUAL_EOS)]
    bos = settings.bos_id
    if bos is None:
        bos = next(iter(ids_of(names.get("bos_token"), *_USUAL_BOS)), None)
    return replace(settings, bos_id=bos, eos_ids=tuple(dict.fromkeys(eos)))


def _standard_template(settings: TokenizerSettings, tekken_version: str | None) -> str | None:
    """The chat template of the tokenizer's family (Tekken, Llama 3 or Llama 2), or None."""
    if tekken_version:
        return _TEKKEN_VERSIONS.get(tekken_version)
    if {"<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"} <= settings.specials.keys():
        return _LLAMA3
    if {"<s>", "</s>"} <= settings.specials.keys() and settings.space_prefix != "never":
        return _LLAMA2
    return None
