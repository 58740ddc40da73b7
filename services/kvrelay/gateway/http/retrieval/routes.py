"""The routes of an embedder or a reranker."""

from functools import partial
from typing import ClassVar

from fastapi import FastAPI, Request, Response
from pydantic import AliasChoices, Field

from kvrelay.core.encoder_config import Task
from kvrelay.gateway.encoding import EncodingGateway
from kvrelay.gateway.http.encoding import json_response
from kvrelay.gateway.http.exchange import until_hang_up
from kvrelay.gateway.http.fields import Fields, OffValues
from kvrelay.gateway.http.retrieval.embeddings import EmbeddingsBody
from kvrelay.gateway.http.retrieval.fields import EncodingFields
from kvrelay.gateway.http.retrieval.rerank import RerankBody
from kvrelay.gateway.http.routes import BodyReader

RETRIEVAL_PATHS: dict[Task, tuple[str, ...]] = {
    Task.EMBED: ("/v1/embeddings",),
    Task.RERANK: ("/v1/rerank", "/v2/rerank", "/rerank"),
}


class TokenizeBody(Fields):
    """vLLM's `prompt`, or llama.cpp's `content`."""

    ignored_fields: ClassVar[frozenset[str]] = frozenset({"model"})
    off_values: ClassVar[OffValues] = dict.fromkeys(("add_special_tokens", "add_special"), (True,))

    prompt: str = Field(validation_alias=AliasChoices("prompt", "content"))


def add_retrieval_routes(app: FastAPI, gateway: EncodingGateway, bodies: BodyReader) -> None:
    task = gateway.bundle.config.task
    kind: type[EncodingFields] = EmbeddingsBody if task is Task.EMBED else RerankBody

    async def encode(request: Request) -> Response:
        body = await bodies.read(request, kind.from_json)
        work = gateway.encode(body.request(), partial(body.reply, gateway.model_name))
        return Response(await until_hang_up(work, request.receive), media_type="application/json")

    async def tokenize(request: Request) -> Response:
        body = await bodies.read(request, TokenizeBody.from_json)
        ids = await until_hang_up(gateway.tokenize(body.prompt), request.receive)
        return json_response({"count": len(ids), "max_model_len": gateway.context, "tokens": ids})

    for path in RETRIEVAL_PATHS[task]:
        app.add_route(path, encode, ["POST"])
    app.add_route("/tokenize", tokenize, ["POST"])
