"""The routes of Anthropic's API."""

from dataclasses import replace
from functools import partial

from fastapi import FastAPI, Request, Response

from kvrelay.core import request as core
from kvrelay.gateway.http.anthropic.body import CountBody, MessagesBody
from kvrelay.gateway.http.anthropic.replies import MessageReply, error_response
from kvrelay.gateway.http.encoding import json_response
from kvrelay.gateway.http.exchange import Exchange
from kvrelay.gateway.http.routes import ApiRoutes


def is_anthropic(path: str) -> bool:
    return f"{path}/".startswith("/v1/messages/")


class AnthropicRoutes(ApiRoutes):
    def add_to(self, app: FastAPI) -> None:
        app.post("/v1/messages")(self.messages)
        app.post("/v1/messages/count_tokens")(self.count_tokens)

    async def messages(self, request: Request) -> Response:
        asked, reply = await self._bodies.read(request, partial(_parse, self._gateway.model_name))
        (asked,) = await self._pdfs.read_in([asked], request.receive)
        if reply.streamed:
            # Some clients take the prompt's size from a stream's first event alone.
            reply = replace(reply, prompt_tokens=len(await self._gateway.tokenize(asked.input)))
        return Exchange(self._gateway, [asked], reply, error_response)

    async def count_tokens(self, request: Request) -> Response:
        chat = await self._pdfs.read(await self._bodies.read(request, _parse_chat), request.receive)
        count = await self._count_tokens(request, chat)
        return json_response({"input_tokens": count})


def _parse(model: str, raw: bytearray) -> tuple[core.Request, MessageReply]:
    body = MessagesBody.from_json(raw)
    request, hides_thought = body.request(), body.thinking.display == "omitted"
    reply = MessageReply(model, request.sampling.seed, body.max_tokens, body.stream, hides_thought)
    return request, reply


def _parse_chat(raw: bytearray) -> core.Chat:
    return CountBody.from_json(raw).chat()
