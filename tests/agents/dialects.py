"""A small template and tokenizer for each way of writing calls, with its family's traits."""

from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from tokenizers import AddedToken, Tokenizer, processors
from transformers import PreTrainedTokenizerFast

from kvrelay.prompt.assets import write_assets
from kvrelay.prompt.prompter import Prompter
from tests.prompt.text_families import write_json
from tests.support.tiny_tokenizers import CHATML, llama2_tokenizer, llama3_tokenizer

_TOOLS = "{% if tools %}<|im_start|>system\n{% for t in tools %}{{ t | tojson }}\n{% endfor %}"
_RESULT = "{% elif m.role == 'tool' %}<|im_start|>user\n<tool_response>{{ m.content }}<|im_end|>\n"
# A thought is kept only since the last question.
_THOUGHT = (
    "{% if m.reasoning_content and messages[loop.index:] | selectattr('role', 'eq', 'user')"
    " | list == [] %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
    "{{ m.content.split('</think>')[-1] }}"
)
_TURNS = (
    "<|im_end|>\n{%% endif %%}{%% for m in messages %%}{%% if m.role == 'assistant' %%}"
    "<|im_start|>assistant\n%s{%% for c in m.tool_calls %%}%s{%% endfor %%}<|im_end|>\n%s"
    "{%% else %%}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{%% endif %%}{%% endfor %%}"
    "{%% if add_generation_prompt %%}<|im_start|>assistant\n%s{%% endif %%}"
)
HERMES = _TOOLS + _TURNS % (
    _THOUGHT,
    '<tool_call>\n{"name": "{{ c.function.name }}", "arguments": '
    "{{ c.function.arguments | tojson }}}\n</tool_call>",
    _RESULT,
    "{{ '<think>\n\n</think>\n\n' if enable_thinking is false }}",
)
XML = _TOOLS + _TURNS % (
    _THOUGHT,
    "<tool_call>\n<function={{ c.function.name }}>\n{% for k, v in c.function.arguments | items %}"
    "<parameter={{ k }}>\n{{ v | tojson if v is mapping else v }}\n</parameter>\n{% endfor %}"
    "</function>\n</tool_call>",
    _RESULT,
    "{{ '<think>\n\n</think>\n\n' if enable_thinking is false else '<think>\n' }}",
)
# Has an empty line between two calls, and prints all but strings as JSON.
LFM3 = XML.replace("<tool_call>\n<f", "{{ '\n\n' if not loop.first }}<tool_call>\n<f").replace(
    "v is mapping", "v is not string"
)
# Prints no calls, and does not name their markers.
LFM2 = (
    "{{ bos_token }}{% if tools %}<|im_start|>system\nList of tools: {{ tools | tojson }}"
    "<|im_end|>\n{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)
# Reads a thought as `thinking`, and prints values as Python does.
LFM2_5 = LFM2.replace(
    "{{ m.content }}",
    "{{ '<think>' + m.thinking + '</think>' if m.thinking }}{{ m.content }}"
    "{% for c in m.tool_calls %}{{ '<|tool_call_start|>[' if loop.first else ', ' }}"
    "{{ c.function.name }}({% for k, v in c.function.arguments | items %}"
    "{{ k }}={{ ([v] | string)[1:-1] }}{{ ', ' if not loop.last }}{% endfor %})"
    "{{ ']<|tool_call_end|>' if loop.last }}{% endfor %}",
)
# Prints its tools as Python would, and prints no calls.
SMOLLM3 = (
    _TOOLS.replace("tojson", "string")
    + "Call in <tool_call>. Think in <think>."
    + _TURNS % ("{{ m.content }}", "", _RESULT, "")
).replace("{% for c in m.tool_calls %}{% endfor %}", "")
LLAMA3 = (
    "{{ bos_token }}{% for t in tools or [] %}{{ t | tojson(indent=2) }}\n{% endfor %}"
    "{% for m in messages %}<|start_header_id|>{{ 'ipython' if m.role == 'tool' else m.role }}"
    "<|end_header_id|>{% if m.tool_calls and m.tool_calls | length > 1 %}"
    "{{ raise_exception('one call') }}{% elif m.tool_calls %}{% set f = m.tool_calls[0].function %}"
    '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}'
    "{% else %}{{ m.content | tojson if m.role == 'tool' else m.content | trim }}{% endif %}"
    "<|eot_id|>{% endfor %}<|start_header_id|>assistant<|end_header_id|>"
)
_MISTRAL = (
    "{{ bos_token }}{%% if tools %%}[AVAILABLE_TOOLS]{{ tools | tojson }}{%% endif %%}"
    "{%% for m in messages %%}{%% if m.role == 'tool' %%}{%% if m.tool_call_id | length != 9 %%}"
    "{{ raise_exception('bad id') }}{%% endif %%}[TOOL_RESULTS]{{ m.tool_call_id + m.content }}"
    "{%% elif m.role == 'assistant' %%}%s{{ eos_token }}"
    "{%% elif m.role == 'user' or loop.first %%}[INST]{{ m.content }}[/INST]"
    "{%% else %%}{{ raise_exception('a late system message') }}{%% endif %%}{%% endfor %%}"
)
MISTRAL = _MISTRAL % (
    "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
    "{{ '[THINK]' + p.thinking + '[/THINK]' if p.type == 'thinking' else p.text }}{% endfor %}"
    "{% endif %}{% for c in m.tool_calls %}"
    "[TOOL_CALLS]{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}{% endfor %}"
)
MISTRAL_LIST = _MISTRAL % (
    "{{ '[TOOL_CALLS]' + m.tool_calls | map(attribute='function') | list | tojson"
    " if m.tool_calls else m.content }}"
)
PHI = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}"
    "{{ '<|tool|>' + m.tools + '<|/tool|>' if m.tools }}<|end|>{% endfor %}<|assistant|>"
)
GRANITE3 = (
    "{{ 'Use <|tool_call|>: ' + tools | tojson if tools }}"
    "{% for m in messages %}<|im_start|>{{ m.role }} {{ m.content }}<|im_end|>{% endfor %}"
)
# Sorts keys, and finds a result's name by its id.
GEMMA4 = (
    "{% macro put(v) %}{% if v is string %}<|\"|>{{ v }}<|\"|>{% elif v is mapping %}{{ '{' }}"
    "{% for k, it in v | dictsort %}{{ k }}:{{ put(it) }}{{ ',' if not loop.last }}{% endfor %}}"
    "{% elif v is sequence %}[{% for it in v %}{{ put(it) }}{{ ',' if not loop.last }}"
    "{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
    "{% for t in tools or [] %}<|tool>{{ put(t.function) }}{% endfor %}{% for m in messages %}"
    "<|turn>{{ m.role }}\n{{ '<|channel>thought\n' + m.reasoning + '<channel|>' if m.reasoning }}"
    "{% for c in m.tool_calls %}<|tool_call>call:{{ c.function.name + put(c.function.arguments) }}"
    "<tool_call|>{% endfor %}{{ m.content }}<turn|>{% endfor %}<|turn>model\n"
)

_CHATML = ("<|im_start|>", "<|im_end|>")
_QWEN_WORDS = ("<tool_call>", "</tool_call>", "<think>", "</think>")
_MISTRAL_NAMES = ("[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[TOOL_CALLS]", "[TOOL_RESULTS]")
_PHI_NAMES = ("<|system|>", "<|user|>", "<|assistant|>", "<|tool|>", "<|/tool|>", "<|end|>")
_GEMMA_NAMES = ("<|turn>", "<turn|>", "<|tool>", "<|tool_call>", "<tool_call|>", '<|"|>')
_LFM_NAMES = ("<|tool_call_start|>", "<|tool_call_end|>")
# Real vocabularies have tokens that run over the end of a marker.
_OVERRUNS = (">\n", ">\n\n", '>{"', ">x", '": "', '":"', "\n\nx")


class Dialect(NamedTuple):
    format: str
    template: str
    specials: tuple[str, ...] = _CHATML
    words: tuple[str, ...] = ()
    sentencepiece: bool = False


DIALECTS = {
    "qwen3": Dialect("hermes", HERMES, words=_QWEN_WORDS),
    "spelled out": Dialect("hermes", HERMES, words=_OVERRUNS),
    "smollm3": Dialect("hermes", SMOLLM3, (*_CHATML, "<tools>"), _QWEN_WORDS),
    "qwen3.5": Dialect("qwen-xml", XML, words=_QWEN_WORDS),
    "llama3": Dialect("llama3", LLAMA3, words=_OVERRUNS),
    "ministral": Dialect("mistral", MISTRAL, (*_MISTRAL_NAMES, "[ARGS]", "[THINK]", "[/THINK]")),
    "nemo": Dialect("mistral-list", MISTRAL_LIST, _MISTRAL_NAMES),
    "phi4": Dialect("phi", PHI, (*_PHI_NAMES, "<|tool_call|>", "<|/tool_call|>")),
    "granite3": Dialect("granite3", GRANITE3, (*_CHATML, "<|tool_call|>")),
    "gemma4": Dialect("gemma4", GEMMA4, (*_GEMMA_NAMES, "<|channel>", "<channel|>", "<|image|>")),
    "lfm2": Dialect("lfm2", LFM2, (*_CHATML, *_LFM_NAMES)),
    "no tools": Dialect("plain", CHATML, sentencepiece=True),
}
# These differ too little from one above to go through all of its tests.
VARIANTS = {
    "lfm2.5": Dialect("lfm2", LFM2_5, words=(*_LFM_NAMES, "<think>", "</think>", "='", "')]")),
    "lfm3": Dialect("lfm3", LFM3, words=_QWEN_WORDS),
}
ALL_DIALECTS = DIALECTS | VARIANTS


class Speaker(NamedTuple):
    prompter: Prompter
    reference: PreTrainedTokenizerFast


@cache
def speaker(dialect: str | Dialect) -> Speaker:
    _, template, specials, words, sentencepiece = ALL_DIALECTS.get(dialect, dialect)
    names = {"bos_token": "<|begin_of_text|>", "eos_token": "<|end_of_text|>"}
    tokenizer = Tokenizer.from_str(_base(sentencepiece))
    tokenizer.post_processor = processors.Sequence([])
    tokenizer.add_special_tokens([*names.values(), *specials])
    tokenizer.add_tokens([AddedToken(word, normalized=False) for word in words])
    with TemporaryDirectory() as name:
        source = Path(name)
        tokenizer.save(str(source / "tokenizer.json"))
        write_json(
            source,
            config={"model_type": "qwen3"},
            tokenizer_config=names,
            chat_template={"chat_template": template},
        )
        write_assets(source, source / "prompt")
        prompter = Prompter(source / "prompt", context=10**5, vocab_size=tokenizer.get_vocab_size())
    reference = PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=template, **names)
    return Speaker(prompter, reference)


@cache
def _base(sentencepiece):
    if not sentencepiece:
        return llama3_tokenizer(vision=False).backend_tokenizer.to_str()
    with TemporaryDirectory() as folder:
        return llama2_tokenizer(Path(folder), vision=False).backend_tokenizer.to_str()
