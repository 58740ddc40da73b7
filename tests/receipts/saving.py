"""Requests of every kind for a tiny model, and the means to save and verify their answers."""

import base64
import json
from contextlib import asynccontextmanager
from datetime import UTC, datetime

import httpx

from kvrelay.cli.batch.lines import Place
from kvrelay.cli.verify.verifier import open_verifier
from kvrelay.engine.engine import Engine
from kvrelay.engine.settings import EngineSettings
from kvrelay.gateway.models.listing import Naming
from tests.support.pictures import encoded, noise

CHAT, COMPLETIONS, RESPONSES, MESSAGES = URLS = (
    *("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"),
)
# It prints the date, takes images, and opens a thought if it is asked to.
TEMPLATE = (
    "Today is {{ strftime_now('%d %B %Y') }}.\n{% for m in messages %}{{ m.role }}: "
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}{% endif %}\n{% endfor %}"
    "assistant:\n{{ '<think>' if enable_thinking }}"
)
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Köln", "Oslo", "Lima"]}, "days": {"enum": [1, 2, 3]}},
    "required": ["city", "days"],
    "additionalProperties": False,
}
KINDS = "plain", "tools", "schema", "reasoning", "stop", "image"


def body_of(url, kind="plain", number=0, **more):
    """It sets no seed and no sampling option."""
    text, tokens = f"Tell me story number {number}.", 150 if kind in ("tools", "schema") else 24
    picture = base64.b64encode(encoded(noise(40, 30, number))).decode() if kind == "image" else ""
    data_url, tool = f"data:image/png;base64,{picture}", {"name": "weather", "parameters": SCHEMA}
    if url == MESSAGES:
        source = {"type": "base64", "media_type": "image/png", "data": picture}
        parts = [{"type": "image", "source": source}, {"type": "text", "text": text}]
        body = {"max_tokens": tokens, "messages": [_user(parts if picture else text)]}
        choice = {"type": "tool", "name": "weather"}
        options = {
            "tools": {
                "tools": [{"name": "weather", "input_schema": SCHEMA}],
                "tool_choice": choice,
            },
            "schema": {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}},
            "reasoning": {"thinking": {"type": "enabled", "budget_tokens": 8}},
            "stop": {"stop_sequences": ["e", "th"]},
        }
        return body | options.get(kind, {}) | more
    options = {
        "schema": {
            "json_schema": SCHEMA,
            **({} if url == COMPLETIONS else {"reasoning_budget": 4}),
        },
        "reasoning": {"reasoning_effort": "low", "reasoning_budget": 8},
        "stop": {"stop": ["e", "th"]},
    }
    calling = {
        "tool_choice": "required",
        "parallel_tool_calls": False,
        "reasoning": {"effort": "none"},
    }
    if url == RESPONSES:
        parts = [
            {"type": "input_image", "image_url": data_url},
            {"type": "input_text", "text": text},
        ]
        body = {"max_output_tokens": tokens, "input": [_user(parts if picture else text)]}
        options["tools"] = {"tools": [{"type": "function", **tool}], **calling}
    elif url == CHAT:
        parts = [
            {"type": "image_url", "image_url": {"url": data_url}},
            {"type": "text", "text": text},
        ]
        body = {"max_tokens": tokens, "messages": [_user(parts if picture else text)]}
        options["tools"] = {"tools": [{"type": "function", "function": tool}], **calling}
    else:
        body = {"max_tokens": tokens, "prompt": text}
        options |= {
            "tools": {"prompt": [text, "Hello"], "n": 2, "max_tokens": 12},
            "reasoning": {"echo": True, "logprobs": 2},
            "image": {"prompt": [101, 102, 103 + number], "prompt_logprobs": 1},
        }
    return body | options.get(kind, {}) | more


def _user(content):
    return {"role": "user", "content": content}


async def start(stack, family="llama", **options):
    stack.naming = Naming("", chat_template=TEMPLATE, sampling_overrides={"temperature": 0.8})
    await stack.start(family, "executorch", threads=1, **options)


async def other_gateway(stack, **naming):
    """The HTTP client of a second gateway in front of the same workers, with other settings."""
    stack.naming = Naming("", **{"chat_template": TEMPLATE} | naming)
    bench = await stack.gateway(http_port=0)
    url = f"http://127.0.0.1:{bench.http_port}"
    client = httpx.AsyncClient(base_url=url, trust_env=False, verify=False, timeout=120)
    return bench, await stack._exits.enter_async_context(client)


def set_clock(monkeypatch, *date):
    class Clock(datetime):
        @classmethod
        def now(cls, zone):
            return datetime(*date, tzinfo=UTC)

    for module in "kvrelay.prompt.prompter", "kvrelay.prompt.chat.variables":
        monkeypatch.setattr(f"{module}.datetime", Clock)


async def saved(stack, url, body):
    return {"request": body, "response": await stack.post(url, **body)}


@asynccontextmanager
async def verifying(bundle, template=TEMPLATE, **settings):
    """Yields a function from lines to their results. It has the `engine` and the `verifier`."""
    engine = Engine.load(bundle, EngineSettings(threads=1, **settings))
    async with open_verifier(engine, template) as verifier:

        async def verify(*lines):
            raw = (it if isinstance(it, bytes) else json.dumps(it).encode() for it in lines)
            numbered = [(Place(number, 0, 0), each) for number, each in enumerate(raw)]
            return [result async for _, result in verifier.check_all(numbered)]

        verify.engine, verify.verifier = engine, verifier
        yield verify
    assert engine.status().blocks_in_use == 0
