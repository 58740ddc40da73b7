"""The official OpenAI client, pointed at a local gateway."""

import ssl

import openai

from tests.support import agent_task
from tests.support.cluster import PATIENCE


def open_sdk(gateway, api_key="unused", ca_cert=None):
    """It neither retries nor reads proxy variables, so a test sees what the gateway sent."""
    verify = ssl.create_default_context(cafile=ca_cert) if ca_cert else False
    return openai.OpenAI(
        base_url=f"{'https' if ca_cert else 'http'}://127.0.0.1:{gateway.http_port}/v1",
        api_key=api_key,
        max_retries=0,
        timeout=PATIENCE,
        http_client=openai.DefaultHttpxClient(trust_env=False, verify=verify),
    )


def chat_turn(sdk, messages, streamed, **fields):
    """One greedy completion, with the tools of `agent_task`."""
    tools = [{"type": "function", "function": each} for each in agent_task.FUNCTIONS]
    ask = {
        "model": "any",
        "temperature": 0,
        "messages": messages,
        "tools": tools,
        "max_tokens": 100,
        **fields,
    }
    if not streamed:
        return sdk.chat.completions.create(**ask)
    usage = {"include_usage": True}
    with sdk.chat.completions.stream(**ask, stream_options=usage) as stream:
        return stream.get_final_completion()
