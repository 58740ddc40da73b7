"""Embed and Rerank over gRPC and HTTP. Each reply must have the bits of the model in process."""

import base64
import re

import grpc
import httpx
import numpy as np
import openai
import pytest

from kvrelay.client import InvalidRequestError
from kvrelay.core import limits
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1.inference_pb2_grpc import InferenceServiceStub
from tests.gateway.conftest import bench  # noqa: F401
from tests.support.cluster import PATIENCE
from tests.support.openai_sdk import open_sdk
from tests.support.tiny_encoders import words

QUERY = "which planet is largest"
TEXTS = ["The quick brown fox.", "", words(40), "你好，世界", "cat"]
TOO_LONG = words(298)
RERANK_PATHS = ["/v1/rerank", "/v2/rerank", "/rerank"]
GENERATING = {
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hello"}]},
    "/v1/completions": {"prompt": "Hello"},
    "/v1/responses": {"input": "Hello"},
    "/v1/messages": {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 4},
}


class Caller:
    """A server's gRPC stub, its HTTP routes, and the official OpenAI client."""

    def __init__(self, server):
        options = [("grpc.enable_http_proxy", 0), ("grpc.max_send_message_length", -1)]
        self._channel = grpc.insecure_channel(server.address, options)
        self.stub = InferenceServiceStub(self._channel)
        self.http = httpx.Client(
            base_url=server.url, trust_env=False, verify=False, timeout=PATIENCE
        )
        self.sdk = open_sdk(server.gateway)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for each in self._channel, self.http, self.sdk:
            each.close()

    def embed(self, **fields):
        return self.stub.Embed(pb.EmbedRequest(**fields), PATIENCE)

    def rerank(self, **fields):
        return self.stub.Rerank(pb.RerankRequest(**fields), PATIENCE)

    def create(self, texts, **fields):
        return self.sdk.embeddings.create(model="any", input=texts, **fields)

    def post(self, path, **body):
        response = self.http.post(path, json={"model": "any"} | body)
        assert response.status_code == 200, response.text
        return response.json()

    def refusal(self, path, **body):
        response = self.http.post(path, json={"model": "any"} | body)
        assert response.status_code == 400, response.text
        return response.json()["error"]["message"]


@pytest.fixture(scope="module")
def embedding(embedder_server):
    with Caller(embedder_server) as caller:
        yield caller


@pytest.fixture(scope="module")
def reranking(reranker_server):
    with Caller(reranker_server) as caller:
        yield caller


@pytest.fixture(scope="module")
def embedder(runner_of):
    return runner_of("bert")


@pytest.fixture(scope="module")
def reranker(runner_of):
    return runner_of("bert_reranker")


@pytest.fixture(scope="module")
def ids_of(encoder_of):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(encoder_of("bert")).encode


def assert_same(rows, expected):
    np.testing.assert_array_equal(np.array(rows, np.float32), expected, strict=True)


def values(reply):
    return [list(each.values) for each in reply.embeddings]


def data(reply):
    assert [each.index for each in reply.data] == list(range(len(reply.data)))
    return [each.embedding for each in reply.data]


def best_first(scores):
    return sorted(enumerate(np.float32(scores)), key=lambda pair: -pair[1])


def results(reply):
    return [(each["index"], np.float32(each["relevance_score"])) for each in reply["results"]]


def grpc_refusal(call, **fields):
    with pytest.raises(grpc.RpcError) as caught:
        call(**fields)
    assert caught.value.code() is grpc.StatusCode.INVALID_ARGUMENT, caught.value.details()
    return caught.value.details()


def test_model_info_gives_the_task_and_the_limits(embedding, reranking):
    infos = [
        caller.stub.GetModelInfo(pb.GetModelInfoRequest(), PATIENCE)
        for caller in (embedding, reranking)
    ]
    facts = [(info.task, info.dimensions, info.context_length) for info in infos]
    assert facts == [("embed", 64, 256), ("rerank", 0, 256)]
    assert infos[0].limits["max_embed_texts"] == limits.MAX_EMBED_TEXTS
    assert [model.id for model in embedding.sdk.models.list()] == [infos[0].model]


def test_grpc_embeds_texts_and_token_ids(embedding, embedder, ids_of):
    expected = embedder.embed(TEXTS)
    token_ids = [pb.TokenIds(ids=ids_of(text)) for text in TEXTS]
    for reply in embedding.embed(texts=TEXTS), embedding.embed(token_ids=token_ids):
        assert_same(values(reply), expected.vectors)
        assert reply.usage.prompt_tokens == expected.prompt_tokens
        assert not any(each.truncated for each in reply.embeddings)


def test_tokenizing_gives_the_ids_to_embed_at_any_length(embedding, ids_of):
    for text in "The cat sat.", "cat " * 300:
        expected = ids_of(text)
        assert embedding.stub.Tokenize(pb.TokenizeRequest(text=text)).token_ids == expected
        reply = {"count": len(expected), "max_model_len": 256, "tokens": expected}
        assert embedding.post("/tokenize", prompt=text) == reply


def test_grpc_cuts_texts_and_vectors_when_asked(embedding, embedder):
    texts = ["cat", TOO_LONG]
    message = grpc_refusal(embedding.embed, texts=texts)
    assert message.startswith("text 1 has 300 tokens, and the model takes 256")
    reply = embedding.embed(texts=texts, truncate=True, dimensions=8, input_type="query")
    assert_same(values(reply), embedder.embed(texts, truncate=True, dimensions=8).vectors)
    assert [each.truncated for each in reply.embeddings] == [False, True]


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({}, "text"),
        ({"texts": ["cat"], "token_ids": [{"ids": [2, 9, 3]}]}, "both"),
        ({"texts": ["cat"], "dimensions": 0}, "dimensions"),
        ({"texts": ["cat"], "input_type": "poem"}, "poem"),
        ({"token_ids": [{"ids": [2, 9, 3]}, {"ids": []}]}, "text 1"),
        ({"token_ids": [{"ids": [2, 512, 3]}]}, "512"),
        ({"texts": ["a"] * (limits.MAX_EMBED_TEXTS + 1)}, str(limits.MAX_EMBED_TEXTS)),
    ],
)
def test_grpc_refuses_a_wrong_request_to_embed(embedding, fields, named):
    assert named in grpc_refusal(embedding.embed, **fields).replace(",", "")


def test_too_many_characters_are_refused_and_a_query_counts_for_each_document(embedding, reranking):
    text = " " * (limits.MAX_ENCODED_CHARACTERS // 100)
    for message in [
        grpc_refusal(embedding.embed, texts=[text] * 101, truncate=True),
        grpc_refusal(reranking.rerank, query=text, documents=["cat"] * 101),
    ]:
        assert str(limits.MAX_ENCODED_CHARACTERS) in message.replace(",", "")


def test_grpc_ranks_the_best_first_and_keeps_the_order_of_equals(reranking, reranker):
    documents = [*TEXTS, TOO_LONG, *TEXTS]
    expected = reranker.rerank(QUERY, documents)
    for top_n in None, 1, 100:
        reply = reranking.rerank(query=QUERY, documents=documents, top_n=top_n)
        ranked = [(each.index, each.score) for each in reply.results]
        assert ranked == best_first(expected.scores)[:top_n]
        assert (list(reply.truncated), reply.usage.prompt_tokens) == ([5], expected.prompt_tokens)


def test_grpc_cuts_documents_as_asked(reranking, reranker):
    reply = reranking.rerank(query=QUERY, documents=TEXTS, max_tokens_per_document=5)
    expected = reranker.rerank(QUERY, TEXTS, max_tokens_per_document=5)
    assert [(each.index, each.score) for each in reply.results] == best_first(expected.scores)
    assert list(reply.truncated) == [2]


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"documents": []}, "document"),
        ({"top_n": 0}, "top_n"),
        ({"max_tokens_per_document": 0}, "max_tokens_per_doc"),
        ({"documents": ["cat", TOO_LONG], "truncate": False}, "document 1 "),
        (
            {"documents": ["a"] * (limits.MAX_RERANK_DOCUMENTS + 1)},
            str(limits.MAX_RERANK_DOCUMENTS),
        ),
    ],
)
def test_grpc_refuses_a_wrong_request_to_rerank(reranking, fields, named):
    fields = {"query": QUERY, "documents": TEXTS} | fields
    assert named in grpc_refusal(reranking.rerank, **fields).replace(",", "")


@pytest.mark.parametrize("encoding", [openai.omit, "float"], ids=["default", "float"])
def test_the_openai_client_embeds_each_form_of_input(embedding, embedder, ids_of, encoding):
    for sent, texts in [
        (TEXTS[0], TEXTS[:1]),
        (TEXTS, TEXTS),
        (ids_of(TEXTS[0]), TEXTS[:1]),
        ([ids_of(text) for text in TEXTS], TEXTS),
    ]:
        reply, expected = embedding.create(sent, encoding_format=encoding), embedder.embed(texts)
        assert_same(data(reply), expected.vectors)
        assert reply.usage.prompt_tokens == reply.usage.total_tokens == expected.prompt_tokens


def test_a_reply_has_openais_shape(embedding, embedder):
    expected = embedder.embed(TEXTS, dimensions=8).vectors
    reply = embedding.post("/v1/embeddings", input=TEXTS, dimensions=8, user="someone")
    parsed = openai.types.CreateEmbeddingResponse.model_validate(reply)
    assert_same(data(parsed), expected)
    reply = embedding.post("/v1/embeddings", input=TEXTS, dimensions=8, encoding_format="base64")
    packed = [base64.b64decode(each["embedding"]) for each in reply["data"]]
    assert packed == [row.astype("<f4").tobytes() for row in expected]


def test_a_replys_system_fingerprint_is_steady_and_tells_models_apart(embedding, reranking):
    first, again = (embedding.post("/v1/embeddings", input=text) for text in ("cat", "dog"))
    ranked = reranking.post("/v1/rerank", query="cat", documents=["dog"])

    assert (
        first["system_fingerprint"] == again["system_fingerprint"] != ranked["system_fingerprint"]
    )


def test_http_cuts_a_text_only_when_asked_and_says_so(embedding, embedder, ids_of):
    texts = ["cat", TOO_LONG]
    with pytest.raises(
        openai.BadRequestError, match="text 1 has 300 tokens, and the model takes 256"
    ):
        embedding.create(texts)
    for sent, extra, kept in [
        (texts, {"truncate": True, "input_type": "document"}, 254),
        (texts, {"truncate_prompt_tokens": -1}, 254),
        (texts, {"truncate_prompt_tokens": 12}, 10),
        ([ids_of(text) for text in texts], {"truncate": True}, 254),
    ]:
        reply = embedding.create(sent, extra_body=extra)
        assert_same(data(reply), embedder.embed(["cat", words(kept)]).vectors)
        assert [getattr(each, "truncated", False) for each in reply.data] == [False, True]
        assert reply.usage.prompt_tokens == 3 + kept + 2


@pytest.mark.parametrize(
    "ids",
    [[[15, 300, 11]], [15, 300], [[9906, 1917]], [[2, 15, 3], [2, 15]], [[15, 3]]],
    ids=["lists", "flat", "past-the-vocabulary", "no-end", "no-start"],
)
def test_ids_from_another_tokenizer_get_the_setting_that_langchain_needs(embedding, ids):
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
        embedding.create(ids)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"input": None}, "input"),
        ({"input": []}, "input|text"),
        ({"input": ["cat", [2, 3]]}, "input"),
        ({"input": {"text": "cat"}}, "input"),
        ({"input": [2, 1.5, 3]}, "input"),
        ({"input": [2, -1, 3]}, "input|-1"),
        ({"input": [2, 2**40, 3]}, f"input|{2**40}"),
        ({"input": ["a"] * (limits.MAX_EMBED_TEXTS + 1)}, "2,?048"),
        ({"dimensions": 65}, "dimensions"),
        ({"encoding_format": "int8"}, "encoding_format"),
        ({"input_type": "poem"}, "poem"),
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
        ({"colour": "red"}, "colour"),
    ],
)
def test_http_refuses_a_wrong_request_to_embed(embedding, fields, named):
    assert re.search(named, embedding.refusal("/v1/embeddings", **{"input": "cat"} | fields))


@pytest.mark.parametrize("path", RERANK_PATHS)
def test_each_rerank_route_takes_strings_and_objects(reranking, reranker, path):
    texts = [*TEXTS, TOO_LONG]
    expected = reranker.rerank(QUERY, texts)
    for documents in texts, [{"text": text} for text in texts]:
        reply = reranking.post(path, query=QUERY, documents=documents)
        assert results(reply) == best_first(expected.scores)
        assert reply["truncated"] == [5]
        assert reply["usage"]["total_tokens"] == expected.prompt_tokens


def test_http_returns_the_best_documents_whole_though_it_cut_them(reranking, reranker):
    body = {"query": QUERY, "documents": TEXTS, "top_n": 4, "max_tokens_per_doc": 5}
    expected = best_first(reranker.rerank(QUERY, TEXTS, max_tokens_per_document=5).scores)[:4]
    reply = reranking.post("/v1/rerank", **body, return_documents=True)
    assert (results(reply), reply["truncated"]) == (expected, [2])
    documents = [each["document"] for each in reply["results"]]
    assert documents == [{"text": TEXTS[index]} for index, _ in expected]
    reply = reranking.post("/v1/rerank", **body, return_documents=False)
    assert [each.get("document") for each in reply["results"]] == [None] * 4


def test_http_takes_the_other_spellings_that_clients_send(reranking, reranker):
    expected = best_first(reranker.rerank(QUERY, [f"cat\n{text}" for text in TEXTS]).scores)
    documents = [{"body": text, "title": "cat", "author": "dog"} for text in TEXTS]
    body = {"query": QUERY, "documents": documents, "rank_fields": ["title", "body"]}
    assert results(reranking.post("/v1/rerank", **body, top_n=0)) == expected
    assert results(reranking.post("/v1/rerank", **body, top_k=2)) == expected[:2]


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"query": None}, "query"),
        ({"documents": []}, "document"),
        ({"documents": ["cat", 7]}, "document"),
        ({"documents": [{"title": "cat"}]}, "text"),
        ({"top_n": -1}, "top_n"),
        ({"max_tokens_per_doc": -2}, "max_tokens_per_doc"),
        ({"documents": ["cat", TOO_LONG], "truncate": False}, "document 1 "),
        ({"colour": "red"}, "colour"),
    ],
)
def test_http_refuses_a_wrong_request_to_rerank(reranking, fields, named):
    assert named in reranking.refusal("/v1/rerank", **{"query": QUERY, "documents": TEXTS} | fields)


def test_an_encoder_names_its_route_to_a_call_of_another_kind(embedding, reranking):
    def generate(stub):
        return list(stub.Generate(pb.GenerateRequest(text="Hello"), PATIENCE))

    for caller, route, method in (
        (embedding, "/v1/embeddings", "Embed"),
        (reranking, "/v1/rerank", "Rerank"),
    ):
        for path, body in GENERATING.items():
            assert route in caller.refusal(path, **body)
        assert method in grpc_refusal(generate, stub=caller.stub)
    for path in RERANK_PATHS:
        assert "/v1/embeddings" in embedding.refusal(path, query=QUERY, documents=TEXTS)
    assert "/v1/rerank" in reranking.refusal("/v1/embeddings", input=TEXTS)
    assert "Embed" in grpc_refusal(embedding.rerank, query=QUERY, documents=TEXTS)
    assert "Rerank" in grpc_refusal(reranking.embed, texts=TEXTS)


async def test_a_chat_model_names_its_route_to_a_call_for_an_encoder(bench):  # noqa: F811
    await bench.start(plan={"http_port": 0})
    for call in bench.client.embed(["cat"]), bench.client.rerank(QUERY, ["cat"]):
        with pytest.raises(InvalidRequestError, match="Generate"):
            await call
    url = f"http://127.0.0.1:{bench.http_port}"
    async with httpx.AsyncClient(base_url=url, trust_env=False, verify=False) as http:
        for path, body in [
            ("/v1/embeddings", {"input": "cat"}),
            ("/v1/rerank", {"query": QUERY, "documents": TEXTS}),
        ]:
            response = await http.post(path, json={"model": "any"} | body, timeout=PATIENCE)
            assert response.status_code == 400
            assert "/v1/chat/completions" in response.json()["error"]["message"]
