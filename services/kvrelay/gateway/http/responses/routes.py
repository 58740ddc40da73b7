"""The routes of the Responses API."""

from functools import cached_property, partial

from fastapi import FastAPI, Request, Response

from kvrelay.core.encoder_config import Task
from kvrelay.core.errors import InvalidRequestError
from kvrelay.gateway.http.encoding import json_response
from kvrelay.gateway.http.exchange import Exchange, until_hang_up
from kvrelay.gateway.http.responses.body import ParsedResponseBody, References, parse
from kvrelay.gateway.http.responses.replies import ResponseReply
from kvrelay.gateway.http.responses.stored import StoredResponses
from kvrelay.gateway.http.routes import ApiRoutes


class ResponsesRoutes(ApiRoutes):
    @cached_property
    def _stored(self) -> StoredResponses:
        return StoredResponses(self._front)

    def add_to(self, app: FastAPI) -> None:
        app.post("/v1/responses")(self.create)
        app.post("/v1/responses/input_tokens")(self.input_tokens)
        app.post("/v1/responses/compact", include_in_schema=False)(self.compact)
        app.get("/v1/responses/{rest:path}")(self.retrieve)
        app.delete("/v1/responses/{rest:path}")(self.delete)
        app.post("/v1/responses/{name}/cancel")(self.cancel)

    async def create(self, request: Request) -> Response:
        parsed = await self._read(request)
        using = self._models.use(parsed.target, Task.GENERATE)
        gateway = await until_hang_up(using, request.receive)
        (asked,) = await self._pdfs.read_in(gateway, [parsed.request], request.receive)
        parsed, receipt = parsed._replace(request=asked), gateway.receipt_for([asked])
        reply = ResponseReply(parsed, gateway.model_name, self._stored, receipt)
        held_bytes = sum(map(len, parsed.conversation or ()))
        return Exchange(gateway, [asked], receipt, reply, held_bytes=held_bytes)

    async def input_tokens(self, request: Request) -> Response:
        parsed = await self._read(request)
        gateway = self._models.choose(parsed.target, Task.GENERATE)
        (asked,) = await self._pdfs.read_in(gateway, [parsed.request], request.receive)
        count = await self._count_tokens(gateway, request, asked.input)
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

    async def _read(self, request: Request) -> ParsedResponseBody:
        self._models.require_task(Task.GENERATE)
        async with self._bodies.uploads.read(request) as raw:
            parsed = await self._bodies.parsers.parse(len(raw), partial(parse, raw))
            if isinstance(references := parsed, References):
                with self._front.admission.place(self._stored.size_of(references)):
                    fetched = await self._stored.fetch(references)
                    referred = (fetched.items[id] for id in references.item_ids)
                    size = sum(map(len, (raw, *fetched.conversation, *referred)))
                    parsed = await self._bodies.parsers.parse(size, partial(parse, raw, fetched))
        assert isinstance(parsed, ParsedResponseBody)
        return parsed
