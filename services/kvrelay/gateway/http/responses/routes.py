"""The routes of the Responses API."""

from fastapi import FastAPI, Request, Response

from kvrelay.core.errors import InvalidRequestError
from kvrelay.gateway.gateway import Gateway
from kvrelay.gateway.http.bodies import Bodies
from kvrelay.gateway.http.errors import json_response
from kvrelay.gateway.http.exchange import Exchange
from kvrelay.gateway.http.hang_ups import until_hang_up
from kvrelay.gateway.http.responses.body import Parsed, ResponseBody
from kvrelay.gateway.http.responses.items import NOT_STORED
from kvrelay.gateway.http.responses.reply import ResponseReply


class ResponsesRoutes:
    def __init__(self, gateway: Gateway, bodies: Bodies) -> None:
        self._gateway = gateway
        self._bodies = bodies

    def add_to(self, app: FastAPI) -> None:
        app.post("/v1/responses")(self.create)
        app.post("/v1/responses/input_tokens")(self.input_tokens)
        app.post("/v1/responses/compact", include_in_schema=False)(self.compact)
        app.api_route("/v1/responses/{rest:path}", methods=["GET", "DELETE"])(self.stored)
        app.post("/v1/responses/{name}/cancel")(self.stored)

    async def create(self, request: Request) -> Response:
        parsed = await self._bodies.read(request, _parse)
        reply = ResponseReply(parsed, self._gateway.model_name)
        return Exchange(self._gateway, [parsed.request], reply)

    async def input_tokens(self, request: Request) -> Response:
        parsed = await self._bodies.read(request, _parse)
        tokenizing = self._gateway.tokenize(parsed.request.input, any_length=True)
        count = len(await until_hang_up(tokenizing, request.receive))
        return json_response({"object": "response.input_tokens", "input_tokens": count})

    async def compact(self) -> Response:
        raise InvalidRequestError(
            "/v1/responses/compact is not supported; ask for a summary in an ordinary response"
        )

    async def stored(self) -> Response:
        raise InvalidRequestError(f"a response cannot be read, deleted or cancelled: {NOT_STORED}")


def _parse(raw: bytearray) -> Parsed:
    return ResponseBody.from_json(raw).parsed()
