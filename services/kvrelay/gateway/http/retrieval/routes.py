"""The routes that embed and rerank."""

from functools import partial
from typing import Literal

from fastapi import FastAPI, Request, Response

from kvrelay.core.encoder_config import Task
from kvrelay.gateway.http.exchange import until_hang_up
from kvrelay.gateway.http.retrieval.embeddings import EmbeddingsBody
from kvrelay.gateway.http.retrieval.fields import EncodingFields
from kvrelay.gateway.http.retrieval.rerank import RerankBody
from kvrelay.gateway.http.routes import ApiRoutes


class RetrievalRoutes(ApiRoutes):
    def add_to(self, app: FastAPI) -> None:
        app.add_route("/v1/embeddings", self.embeddings, ["POST"])
        for path in "/v1/rerank", "/v2/rerank", "/rerank":
            app.add_route(path, self.rerank, ["POST"])

    async def embeddings(self, request: Request) -> Response:
        return await self._encode(request, Task.EMBED, EmbeddingsBody)

    async def rerank(self, request: Request) -> Response:
        return await self._encode(request, Task.RERANK, RerankBody)

    async def _encode(
        self, request: Request, task: Literal[Task.EMBED, Task.RERANK], kind: type[EncodingFields]
    ) -> Response:
        self._models.require_task(task)
        target, body = await self._bodies.read(request, kind, _itself)

        async def encode() -> bytes:
            gateway = await self._models.use(target, task)
            head = {"model": gateway.model_name, "system_fingerprint": gateway.system_fingerprint}
            return await gateway.encode(body.request(), partial(body.reply, head))

        reply = await until_hang_up(encode(), request.receive)
        return Response(reply, media_type="application/json")


def _itself(body: EncodingFields) -> EncodingFields:
    return body
