"""A gateway whose template knows of reasoning, and a scripted worker's turn as text."""

import httpx
import openai

from kvrelay.gateway.models.listing import Naming
from tests.support.anthropic_sdk import open_anthropic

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


async def start_thinker(bench, template=TEMPLATE, **options):
    bench.naming = Naming("", chat_template=template)
    await bench.start(**options)


async def start_agents(bench, plan=(), **options):
    """Also makes `http`, `openai` and `anthropic`, which send the key "a"."""
    await start_thinker(bench, plan={"http_port": 0, **dict(plan)}, **options)
    for worker in bench.decode:
        worker.says = say(bench, "Fine.")
    url, enter = f"http://127.0.0.1:{bench.http_port}", bench._stack.enter_async_context
    direct = {"trust_env": False, "verify": False, "timeout": 120}
    bench.http = await enter(httpx.AsyncClient(base_url=url, headers={"x-api-key": "a"}, **direct))
    http_client = openai.DefaultAsyncHttpxClient(**direct)
    bench.openai = await enter(
        openai.AsyncOpenAI(
            base_url=f"{url}/v1", api_key="a", max_retries=0, http_client=http_client
        )
    )
    bench.anthropic = await enter(open_anthropic(bench, api_key="a"))


def say(bench, text):
    """Have the worker answer with `text` and end its turn. Returns the tokens."""
    tokenizer = bench.prompter.tokenizer
    bench.decode[0].says = [*tokenizer.encode_exactly(text), min(tokenizer.eos_ids)]
    return bench.decode[0].says


def prompt_of(bench):
    """The text of the last prompt that the worker got."""
    ids = bench.decode[0].requests[-1].prompt.token_ids
    return bench.prompter.tokenizer.decode(ids)
