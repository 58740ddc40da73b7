"""Chat formats for tokenizer files that come with no template, as Meta's do."""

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


def standard_template(settings: TokenizerSettings) -> str | None:
    """The format of the family that the tokenizer belongs to, if that can be told."""
    if {"<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"} <= settings.specials.keys():
        return _LLAMA3
    if {"<s>", "</s>"} <= settings.specials.keys() and settings.space_prefix != "never":
        return _LLAMA2
    return None
