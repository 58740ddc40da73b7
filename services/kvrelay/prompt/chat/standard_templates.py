"""Chat formats for tokenizer files that come with no template, as Meta's and Mistral's do."""

from kvrelay.prompt.folder import TokenizerSettings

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


def standard_template(settings: TokenizerSettings, tekken_version: str | None = None) -> str | None:
    """The format of the family that the tokenizer belongs to, if that can be told."""
    if tekken_version:
        return _TEKKEN_VERSIONS.get(tekken_version)
    if {"<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"} <= settings.specials.keys():
        return _LLAMA3
    if {"<s>", "</s>"} <= settings.specials.keys() and settings.space_prefix != "never":
        return _LLAMA2
    return None
