"""A gateway whose template knows of reasoning, and a scripted worker's turn as text."""

from kvrelay.prompt.prompter import Prompter

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: "
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}\n{% endfor %}{% if add_generation_prompt %}assistant:\n{% endif %}"
)
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
THOUGHT = "<think>Look it up.</think>"
CALLS = "\n".join(
    f'<tool_call>\n{{"name": "weather", "arguments": {{"city": "{city}"}}}}\n</tool_call>'
    for city in ("Köln", "Oslo")
)


async def start_thinker(bench, **options):
    bench.prompter = Prompter.from_bundle(bench.bundle, chat_template=TEMPLATE)
    await bench.start(**options)


def say(bench, text):
    """Have the worker answer with `text` and end its turn. Returns the tokens."""
    tokenizer = bench.prompter.tokenizer
    bench.decode[0].says = [*tokenizer.encode_exactly(text), min(tokenizer.eos_ids)]
    return bench.decode[0].says


def prompt_of(bench):
    """The text of the last prompt that the worker got."""
    ids = bench.decode[0].requests[-1].prompt.token_ids
    return bench.prompter.tokenizer.decode(ids)
