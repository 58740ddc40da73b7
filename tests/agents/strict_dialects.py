"""Small templates that refuse, drop or move parts of a history, as the published ones do."""

from tests.agents.dialects import DIALECTS, Dialect

_TAGS = (
    "<tool_call>",
    "</tool_call>",
    "<think>",
    "</think>",
    "<tool_response>",
    "</tool_response>",
)
# Keeps thoughts since the last question, cuts an answer at </think>, and wants one system message.
_QWEN = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>{% endif %}"
    "{% set last = namespace(question=-1) %}{% for m in messages %}"
    "{% if m.role == 'user' and not (m.content.startswith('<tool_response>')"
    " and m.content.endswith('</tool_response>')) %}{% set last.question = loop.index %}{% endif %}"
    "{{ raise_exception('a late system message') if m.role == 'system' and not loop.first }}"
    "{% endfor %}{{ raise_exception('no question') if last.question < 0 }}"
    "{% for m in messages %}<|im_start|>{% if m.role == 'tool' %}"
    "user\n<tool_response>{{ m.content }}</tool_response>{% elif m.role == 'assistant' %}"
    "{% set pieces = m.content.split('</think>') %}"
    "{% set thought = m.reasoning_content or (pieces[0].split('<think>')[-1] if pieces[1:]) %}"
    "assistant\n{{ '<think>' ~ thought ~ '</think>' if loop.index > last.question }}"
    "{{ pieces[-1] }}{% for c in m.tool_calls %}<tool_call>\n"
    '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}\n'
    "</tool_call>{% endfor %}{% else %}{{ m.role }}\n{{ m.content }}{% endif %}<|im_end|>"
    "{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)
# Declares a few keywords of a schema. A result goes into the model's turn, and its text after that.
_GEMMA = (
    "{% macro put(v) %}{% if v is string %}<|\"|>{{ v }}<|\"|>{% elif v is mapping %}{{ '{' }}"
    "{% for k, it in v | dictsort %}{{ k }}:{{ put(it) }},{% endfor %}}"
    "{% elif v is sequence %}[{% for it in v %}{{ put(it) }},{% endfor %}]"
    "{% else %}{{ v }}{% endif %}{% endmacro %}"
    "{% macro declare(s) %}{{ '{' }}{{ 'description:' + s.description + ',' if s.description }}"
    "{{ 'nullable:true,' if s.nullable }}{{ put(s.enum) if s.enum and s.type == 'string' }}"
    "{{ put(s['items']) if s.type == 'array' }}{% if s.type == 'object' %}"
    "{% for k, it in s.properties | default({}) | dictsort if k != 'type' %}"
    "{{ k }}:{{ declare(it) }},{% endfor %}{{ s.required | default([]) | join(',') }}{% endif %}"
    "type:{{ s.type | upper }}}{% endmacro %}"
    "{% for t in tools or [] %}<|tool>{{ t.function.name }} {{ t.function.description }}"
    "{{ declare(t.function.parameters) }}{% endfor %}{% set turn = namespace(open=false) %}"
    "{% for m in messages %}{% if m.role != 'tool' %}{% set own = m.role == 'assistant' %}"
    "{% set before = messages[:loop.index0] | rejectattr('role', 'eq', 'tool') | list %}"
    "{% if not (own and before and before[-1].role == 'assistant') %}"
    "<|turn>{{ 'model' if own else m.role }}\n{% endif %}"
    "{{ '<|channel>thought\n' + m.reasoning + '<channel|>' if m.reasoning }}"
    "{% for c in m.tool_calls %}<|tool_call>call:{{ c.function.name + put(c.function.arguments) }}"
    "<tool_call|>{% endfor %}{% set turn.open = m.tool_calls is defined %}"
    "{% for r in messages[loop.index:] if turn.open %}{% if r.role != 'tool' %}{% break %}"
    "{% endif %}<|tool_response>{{ r.name + put(r.content) }}{% endfor %}"
    "{% set text = m.content.split('<channel|>')[-1].split('<|channel>')[0] %}"
    "{{ text if own else m.content }}{{ '<turn|>' if m.content or not turn.open }}"
    "{% endif %}{% endfor %}{{ '<|turn>model\n' if add_generation_prompt and not turn.open }}"
)
# Declares tools as TypeScript, without inner descriptions. Prints one call of a message, takes the
# text beside it for reasoning, and keeps reasoning only until the next answer.
_GPT_OSS = (
    "{% macro kind(s) %}{% if s.type == 'array' %}{{ kind(s['items']) if s['items'] }}[]"
    "{% elif s.type == 'object' %}({% for k, it in (s.properties or {}).items() %}"
    "{{ k }}: {{ kind(it) }}, {% endfor %}){% elif s.type == 'string' and s.enum %}"
    "{{ s.enum | join(' | ') }}{% else %}{{ s.type or 'any' }}{% endif %}"
    "{{ ' | null' if s.nullable and s.type in ('array', 'string') and not s.enum }}{% endmacro %}"
    "<|start|>system<|message|>Today is {{ strftime_now('%Y-%m-%d') }}.\n"
    "Reasoning: {{ reasoning_effort | default('medium') }}<|end|>"
    "{% set rules = messages[0].content if messages[0].role == 'system' else '' %}"
    "{% if rules or tools %}<|start|>developer<|message|>{{ rules + '\n' }}"
    "{% for f in (tools or []) | map(attribute='function') %}"
    "{{ '// ' + f.description }}\ntype {{ f.name }} = ("
    "{% for k, it in ((f.parameters and f.parameters.properties) or {}).items() %}"
    "{{ '// ' + it.description + '\n' if it.description }}{{ k }}: {{ kind(it) }}"
    "{{ ' = ' + it.default if it.enum and 'default' in it }},\n{% endfor %})\n{% endfor %}<|end|>"
    "{% endif %}{% set called = namespace(name=none) %}{% for m in messages %}"
    "{% if m.role == 'user' %}{{ '<|start|>user<|message|>' + m.content }}<|end|>"
    "{% elif m.role == 'tool' %}{{ '<|start|>functions.' + called.name }} to=assistant"
    "<|channel|>commentary<|message|>{{ m.content | tojson }}<|end|>"
    "{% elif m.role == 'assistant' %}{% set later = messages[loop.index:] %}"
    "{{ raise_exception('a header') if '<|channel|>final' in m.content + (m.thinking or '') }}"
    "{{ raise_exception('both') if m.tool_calls and m.content and m.thinking }}"
    "{% set thought = m.thinking or (m.content if m.tool_calls) %}"
    "{% set answers = later | selectattr('role', 'eq', 'assistant') | rejectattr('tool_calls') %}"
    "{% if thought and (not answers | list if m.tool_calls"
    " else not later and not add_generation_prompt) %}"
    "<|start|>assistant<|channel|>analysis<|message|>{{ thought }}<|end|>{% endif %}"
    "{% set called.name = m.tool_calls[0].function.name if m.tool_calls else none %}"
    "{% if m.tool_calls %}<|start|>assistant to=functions.{{ called.name }}"
    "<|channel|>commentary json<|message|>{{ m.tool_calls[0].function.arguments | tojson }}<|call|>"
    "{% else %}{{ '<|start|>assistant<|channel|>final<|message|>' + m.content }}"
    "{{ '<|end|>' if later or add_generation_prompt else '<|return|>' }}{% endif %}{% endif %}"
    "{% endfor %}{{ '<|start|>assistant' if add_generation_prompt }}"
)
_HARMONY_NAMES = ("start", "end", "channel", "message", "constrain", "return", "call")
_TAKING_TURNS = (
    "{% for m in messages if m.role in ('user', 'assistant') and not m.tool_calls %}"
    "{{ raise_exception('take turns') if m.role != loop.cycle('user', 'assistant') }}"
    "{{ raise_exception('an empty message') if not m.content }}{% endfor %}"
)
_TURNS = (
    "{% for m in turns %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
    "<|im_start|>assistant\n"
)
_NO_SYSTEM = (
    "{{ raise_exception('no system') if messages | selectattr('role', 'eq', 'system') | list }}"
)
_SYSTEM_FIRST = (
    "{% set turns = messages | selectattr('role', 'eq', 'system') | list"
    " + messages | rejectattr('role', 'eq', 'system') | list %}"
)
_LATE_DROPPED = (
    "{% set turns = messages[:1] + messages[1:] | rejectattr('role', 'eq', 'system') | list %}"
)
# Takes the first message for a question, whatever it is.
_FIRST_WITH_TOOLS = (
    "{% if tools %}{% set at = 1 if messages[0].role == 'system' else 0 %}"
    "{% set messages = messages[:at] + [{'role': 'user', 'content': messages[at].content}]"
    " + messages[at + 1:] %}{% endif %}"
)
_GEMMA4, _LLAMA3, _MINISTRAL, _PHI4 = map(DIALECTS.get, ("gemma4", "llama3", "ministral", "phi4"))

STRICT = {
    "qwen3": Dialect("hermes", _QWEN, words=(*_TAGS, "<b>")),
    "qwen3.5": Dialect("hermes", _QWEN + "{{ '<think>\n' if add_generation_prompt }}", words=_TAGS),
    "gemma4": _GEMMA4._replace(template=_GEMMA, specials=(*_GEMMA4.specials, "<|tool_response>")),
    "ministral": _MINISTRAL._replace(template=_TAKING_TURNS + _MINISTRAL.template),
    "llama3": _LLAMA3._replace(template=_FIRST_WITH_TOOLS + _LLAMA3.template),
    # Its vocabulary joins a dot to the word after it.
    "gpt-oss": Dialect(
        "harmony", _GPT_OSS, tuple(f"<|{it}|>" for it in _HARMONY_NAMES), (".get", "=functions")
    ),
    # Its files declare none of its markers special.
    "phi4": _PHI4._replace(specials=(), words=_PHI4.specials),
    "no system": Dialect(
        "plain", _NO_SYSTEM + _TAKING_TURNS + "{% set turns = messages %}" + _TURNS, words=_TAGS[:2]
    ),
    "system first": Dialect("plain", _SYSTEM_FIRST + _TURNS, words=_TAGS[4:], sentencepiece=True),
    "system dropped": Dialect("plain", _LATE_DROPPED + _TURNS),
}
