"""The routes of OpenAI's API."""

from collections.abc import Callable
from functools import partial

from fastapi import FastAPI, Request, Response

from kvrelay.gateway.http.exchange import Exchange
from kvrelay.gateway.http.openai.chat import ChatBody, ChatChoiceWriter
from kvrelay.gateway.http.openai.completions import CompletionBody, CompletionChoiceWriter
from kvrelay.gateway.http.openai.replies import ChoiceWriter, OpenAiReply, ParsedBody
from kvrelay.gateway.http.routes import ApiRoutes

Body = ChatBody | CompletionBody


class OpenAiRoutes(ApiRoutes):
    def add_to(self, app: FastAPI) -> None:
        app.post("/v1/chat/completions")(self.chat)
        app.post("/v1/completions")(self.completions)

    async def chat(self, request: Request) -> Response:
        return await self._generate(request, ChatBody)

    async def completions(self, request: Request) -> Response:
        return await self._generate(request, CompletionBody)

    async def _generate(self, request: Request, kind: type[Body]) -> Response:
        gateway, parsed = await self._generating(request, kind, _parsed)
        requests = await self._pdfs.read_in(gateway, parsed.requests, request.receive)
        receipt = gateway.receipt_for(requests)
        reply = OpenAiReply(parsed._replace(requests=requests), gateway.model_name, receipt)
        return Exchange(gateway, requests, receipt, reply, prompt_logprobs=parsed.prompt_logprobs)


def _parsed(body: Body) -> ParsedBody:
    writer: Callable[[], ChoiceWriter] = CompletionChoiceWriter
    if isinstance(body, ChatBody):
        writer = partial(ChatChoiceWriter, body.free_text_tools())
    include_usage = body.stream_options.include_usage
    return ParsedBody(body.requests(), body.stream, include_usage, body.prompt_logprobs, writer)
