"""The routes of the Responses API."""

from functools import partial

from fastapi import FastAPI, Request, Response

from kvrelay.core.errors import InvalidRequestError
from kvrelay.gateway.gateway import Gateway
from kvrelay.gateway.http.bodies import Bodies
from kvrelay.gateway.http.errors import json_response
from kvrelay.gateway.http.exchange import Exchange
from kvrelay.gateway.http.hang_ups import until_hang_up
from kvrelay.gateway.http.pdfs import Pdfs
from kvrelay.gateway.http.responses.body import Parsed
from kvrelay.gateway.http.responses.parsing import Pointers, parse
from kvrelay.gateway.http.responses.reply import ResponseReply
from kvrelay.gateway.http.responses.stored import StoredResponses


class ResponsesRoutes:
    def __init__(self, gateway: Gateway, bodies: Bodies, pdfs: Pdfs) -> None:
        self._gateway = gateway
        self._bodies = bodies
        self._pdfs = pdfs
        self._stored = StoredResponses(gateway)

    def add_to(self, app: FastAPI) -> None:
        app.post("/v1/responses")(self.create)
        app.post("/v1/responses/input_tokens")(self.input_tokens)
        app.post("/v1/responses/compact", include_in_schema=False)(self.compact)
        app.get("/v1/responses/{rest:path}")(self.retrieve)
        app.delete("/v1/responses/{rest:path}")(self.delete)
        app.post("/v1/responses/{name}/cancel")(self.cancel)

    async def create(self, request: Request) -> Response:
        parsed = await self._read(request)
        reply = ResponseReply(parsed, self._gateway.model_name, self._stored)
        held_bytes = sum(map(len, parsed.conversation or ()))
        return Exchange(self._gateway, [parsed.request], reply, held_bytes=held_bytes)

    async def input_tokens(self, request: Request) -> Response:
        chat = (await self._read(request)).request.input
        tokenizing = self._gateway.tokenize(chat, any_length=True)
        count = len(await until_hang_up(tokenizing, request.receive))
        return json_response({"object": "response.input_tokens", "input_tokens": count})

    async def retrieve(self, request: Request, rest: str) -> Response:
        if rest.endswith("/input_items"):
            raise InvalidRequestError("listing a response's input_items is not supported")
        if request.query_params.get("stream", "").lower() == "true":
            raise InvalidRequestError("a stored response cannot be streamed; leave out stream")
        return Response(await self._stored.response(rest), media_type="application/json")

    async def delete(self, rest: str) -> Response:
        await self._stored.delete(rest)
        return json_response({"id": rest, "object": "response.deleted", "deleted": True})

    async def compact(self) -> Response:
        raise InvalidRequestError(
            "/v1/responses/compact is not supported; ask for a summary in an ordinary response"
        )

    async def cancel(self) -> Response:
        raise InvalidRequestError(
            "no response runs in the background, so none can be cancelled; close its connection"
        )

    async def _read(self, request: Request) -> Parsed:
        async with self._bodies.hold(request) as raw:
            parsed = await self._bodies.parse(len(raw), partial(parse, raw))
            if isinstance(pointers := parsed, Pointers):
                with self._gateway.admission.place(self._stored.size_of(pointers)):
                    fetched = await self._stored.fetch(pointers)
                    referred = (fetched.items[id] for id in pointers.item_ids)
                    size = sum(map(len, (raw, *fetched.conversation, *referred)))
                    parsed = await self._bodies.parse(size, partial(parse, raw, fetched))
        assert isinstance(parsed, Parsed)
        (asked,) = await self._pdfs.read_in([parsed.request], request.receive)
        return parsed._replace(request=asked)
