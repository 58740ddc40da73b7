"""The routes of the Responses API."""

from functools import partial

from fastapi import FastAPI, Request, Response

from kvrelay.core.errors import InvalidRequestError
from kvrelay.gateway.gateway import Gateway
from kvrelay.gateway.http.exchange import Exchange
from kvrelay.gateway.http.responses.body import Parsed, ResponseBody
from kvrelay.gateway.http.responses.items import NOT_STORED
from kvrelay.gateway.http.responses.reply import ResponseReply
from kvrelay.gateway.http.uploads import Uploads
from kvrelay.gateway.parsing import Parsers


class ResponsesRoutes:
    def __init__(self, gateway: Gateway, uploads: Uploads) -> None:
        self._gateway = gateway
        self._uploads = uploads
        self._parsers = Parsers(__name__, warm=False)

    def add_to(self, app: FastAPI) -> None:
        app.post("/v1/responses")(self.create)
        app.api_route("/v1/responses/{rest:path}", methods=["GET", "DELETE"])(self.stored)
        app.post("/v1/responses/{name}/cancel")(self.stored)

    async def create(self, request: Request) -> Response:
        async with self._uploads.read(request) as raw:
            parsed = await self._parsers.parse(len(raw), partial(_parse, raw))
        reply = ResponseReply(parsed, self._gateway.model_name)
        return Exchange(self._gateway, [parsed.request], reply)

    async def stored(self) -> Response:
        raise InvalidRequestError(f"a response cannot be read, deleted or cancelled: {NOT_STORED}")


def _parse(raw: bytearray) -> Parsed:
    return ResponseBody.from_json(raw).parsed()
