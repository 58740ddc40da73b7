"""Anthropic's API gives what gRPC does, on real workers."""

import base64

from kvrelay.client import Image, Message, Tool, ToolChoice
from kvrelay.core.limits import MIB
from tests.support import pictures
from tests.support.anthropic_sdk import ask, open_anthropic

SCHEMA = {
    "type": "object",
    "properties": {"digit": {"enum": list(range(10))}},
    "required": ["digit"],
    "additionalProperties": False,
}


async def test_a_forced_call_about_a_large_picture(cluster):
    file = pictures.encoded(pictures.quadrants()) + bytes(MIB)  # so that a child parses the body
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(file).decode()}
    content = [{"type": "image", "source": source}, {"type": "text", "text": "Which?"}]
    options = {"seed": 4, "temperature": 1.5}
    expected = cluster.client.generate(
        [Message("user", [Image(file), "Which?"])],
        tools=[Tool("pick", "", SCHEMA)],
        tool_choice=ToolChoice.named("pick"),
        **options,
    )
    async with open_anthropic(cluster.gateway) as sdk:
        message = await ask(
            sdk,
            True,
            messages=[{"role": "user", "content": content}],
            tools=[{"name": "pick", "input_schema": SCHEMA}],
            tool_choice={"type": "tool", "name": "pick"},
            max_tokens=200,
            extra_body=options,
        )
    (block,), (call,), usage = message.content, expected.tool_calls, message.usage
    assert (block.id, block.input, message.stop_reason) == (call.id, call.input, "tool_use")
    assert usage.cache_read_input_tokens > 0
    assert usage.input_tokens + usage.cache_read_input_tokens == expected.stats.prompt_tokens
