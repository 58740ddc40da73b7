"""The official Anthropic client, pointed at a local gateway."""

import anthropic

from tests.support.cluster import PATIENCE


def open_anthropic(gateway, **credentials):
    """It neither retries nor reads proxy variables, and holds each response to its own types."""
    return anthropic.AsyncAnthropic(
        base_url=f"http://127.0.0.1:{gateway.http_port}",
        **credentials or {"api_key": "unused"},
        max_retries=0,
        timeout=PATIENCE,
        http_client=anthropic.DefaultAsyncHttpxClient(trust_env=False, verify=False),
        _strict_response_validation=True,
    )


async def ask(sdk, streamed, **fields):
    """The message, as the client gets it whole or builds it from a stream."""
    if not streamed:
        return await sdk.messages.create(model="any", **fields)
    async with sdk.messages.stream(model="any", **fields) as stream:
        return await stream.get_final_message()
