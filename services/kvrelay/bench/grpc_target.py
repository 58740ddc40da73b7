"""A kvrelay gateway, over gRPC."""

import time

from kvrelay.bench.timing import RequestFailedError, Timing
from kvrelay.bench.workloads import Query
from kvrelay.client import AsyncClient, ClientError, Image


class GrpcTarget:
    def __init__(self, client: AsyncClient) -> None:
        self._client = client

    async def stream(self, query: Query, timing: Timing) -> None:
        try:
            async with self._client.stream(
                query.prompt,
                raw=isinstance(query.prompt, str) and not query.chat,
                images=Image(query.image, query.detail) if query.image else None,
                max_tokens=query.max_tokens,
                temperature=0,
                ignore_eos=query.ignore_eos,
                logit_bias=query.logit_bias or None,
            ) as stream:
                async for delta in stream:
                    timing.tokens += [time.perf_counter()] * len(delta.token_ids)
                stats = stream.answer.stats
        except ClientError as error:
            raise RequestFailedError(str(error)) from error
        timing.prompt_tokens = stats.prompt_tokens
        timing.cached_tokens = stats.cached_tokens
        timing.generated_tokens = stats.generated_tokens
