"""The public gRPC service of an embedder or a reranker."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

from kvrelay.core import limits
from kvrelay.core.encoding import EmbedRequest, RerankRequest, ranking
from kvrelay.core.errors import InvalidRequestError
from kvrelay.core.validation import check_limit
from kvrelay.gateway.encoding import Encoded, EncodingGateway
from kvrelay.gateway.grpc.messages import parse_message, parse_tokenize
from kvrelay.gateway.grpc.servicer import InferenceServicer
from kvrelay.gateway.keys import ApiKeys
from kvrelay.gateway.offload import Parsers
from kvrelay.rpc.calls import CallTracker, Context
from kvrelay.rpc.public_messages import refuse_unknown_fields, token_ids_from_proto
from kvrelay.v1 import inference_pb2 as pb

R = TypeVar("R", EmbedRequest, RerankRequest)
T = TypeVar("T")


class EncodingServicer(InferenceServicer[EncodingGateway]):
    def __init__(self, gateway: EncodingGateway, calls: CallTracker, keys: ApiKeys) -> None:
        super().__init__(gateway, calls, keys, Parsers(__name__, warm=False))
        if gateway.bundle.config.task is EmbedRequest.task:
            self._model_info.dimensions = gateway.prompter.config.dimensions

    async def Embed(self, _: object, context: Context) -> pb.EmbedResponse:
        return await self._encode(context, "Embed", _parse_embed, _embed_response)

    async def Rerank(self, _: object, context: Context) -> pb.RerankResponse:
        return await self._encode(context, "Rerank", _parse_rerank, _rerank_response)

    async def Tokenize(self, _: object, context: Context) -> pb.TokenizeResponse:
        async with self._unary(context, "Tokenize"):
            with self._gateway.metrics.counting_failure():
                if not isinstance(text := await self._read(parse_tokenize, context), str):
                    raise InvalidRequestError("this model has no chats; give text to tokenize")
                return pb.TokenizeResponse(token_ids=await self._gateway.tokenize(text))

    async def _encode(
        self,
        context: Context,
        method: str,
        parse: Callable[[bytes], R],
        reply: Callable[[R, Encoded], T],
    ) -> T:
        async with self._unary(context, method):
            with self._gateway.metrics.counting_failure():
                request = await self._read(parse, context)
                timeout = context.time_remaining()
                return await self._gateway.encode(request, partial(reply, request), timeout)


def _parse_embed(data: bytes) -> EmbedRequest:
    message = parse_message(pb.EmbedRequest, data)
    count = len(message.texts) + len(message.token_ids)
    check_limit("the request", count, "texts", limits.MAX_EMBED_TEXTS)
    tokens = sum(len(each.ids) for each in message.token_ids)
    check_limit("the request", tokens, "tokens", limits.MAX_ENCODED_TOKENS)
    refuse_unknown_fields(message)
    return EmbedRequest(
        list(message.texts),
        [token_ids_from_proto(each.ids) for each in message.token_ids],
        message.input_type,
        message.truncate,
        message.dimensions if message.HasField("dimensions") else None,
    )


def _parse_rerank(data: bytes) -> RerankRequest:
    message = parse_message(pb.RerankRequest, data)
    check_limit("the request", len(message.documents), "documents", limits.MAX_RERANK_DOCUMENTS)
    refuse_unknown_fields(message)
    return RerankRequest(
        message.query,
        list(message.documents),
        message.truncate or not message.HasField("truncate"),
        message.max_tokens_per_document if message.HasField("max_tokens_per_document") else None,
        message.top_n if message.HasField("top_n") else None,
    )


def _embed_response(request: EmbedRequest, encoded: Encoded) -> pb.EmbedResponse:
    response = pb.EmbedResponse(usage=pb.Usage(prompt_tokens=encoded.prompt_tokens))
    for vector in encoded.vectors:
        response.embeddings.add(values=vector.tolist())
    for index in encoded.truncated:
        response.embeddings[index].truncated = True
    return response


def _rerank_response(request: RerankRequest, encoded: Encoded) -> pb.RerankResponse:
    scores = encoded.vectors[:, 0]
    best = ranking(scores)[: request.top_n]
    return pb.RerankResponse(
        results=[pb.RankedDocument(index=index, score=scores[index]) for index in best],
        truncated=encoded.truncated,
        usage=pb.Usage(prompt_tokens=encoded.prompt_tokens),
    )
