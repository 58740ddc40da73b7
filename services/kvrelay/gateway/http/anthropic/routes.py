"""The routes of Anthropic's API."""

from typing import NamedTuple

from fastapi import FastAPI, Request, Response

from kvrelay.core import request as core
from kvrelay.core.encoder_config import Task
from kvrelay.gateway.account import current_account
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
        gateway, (asked, form) = await self._generating(request, MessagesBody, _parsed)
        current_account().counts_generated = form.max_tokens > 0
        (asked,) = await self._pdfs.read_in(gateway, [asked], request.receive)
        receipt = gateway.receipt_for([asked])
        # Some clients take the prompt's size from a stream's first event alone.
        size = len(await gateway.tokenize(asked.input, receipt=receipt)) if form.streamed else 0
        reply = MessageReply(gateway.model_name, asked.sampling.seed, *form, size, receipt)
        return Exchange(gateway, [asked], receipt, reply, error_response)

    async def count_tokens(self, request: Request) -> Response:
        target, chat = await self._bodies.read(request, CountBody, CountBody.chat)
        gateway = self._models.choose(target, Task.GENERATE)
        chat = await self._pdfs.read(gateway, chat, request.receive)
        return json_response({"input_tokens": await self._count_tokens(gateway, request, chat)})


class _ReplyForm(NamedTuple):
    max_tokens: int
    streamed: bool
    hides_thought: bool


def _parsed(body: MessagesBody) -> tuple[core.Request, _ReplyForm]:
    hides_thought = body.thinking.display == "omitted"
    return body.request(), _ReplyForm(body.max_tokens, body.stream, hides_thought)
