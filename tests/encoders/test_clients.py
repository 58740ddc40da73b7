"""`embed` and `rerank` of both Python clients, against real servers."""

import doctest
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from transformers import AutoTokenizer

from kvrelay.client import AsyncClient, Client, InvalidRequestError
from kvrelay.client.batches import split
from kvrelay.core import limits
from kvrelay.v1 import inference_pb2 as pb
from tests.support.cluster import PATIENCE

TEXTS = ["the cat sat", "a dog", "what is the time", "one two three four"]
LONG = "the cat sat " * 200


@pytest.fixture
def embedder(embedder_server):
    with Client(embedder_server.address, timeout=PATIENCE) as client:
        yield client


@pytest.fixture
def reranker(reranker_server):
    with Client(reranker_server.address, timeout=PATIENCE) as client:
        yield client


def test_model_info_says_what_the_model_is_for(embedder, reranker):
    infos = embedder.model_info(), reranker.model_info()
    assert [(info.task, info.dimensions) for info in infos] == [("embed", 64), ("rerank", 0)]


def test_embed_takes_one_text_any_iterable_and_no_texts(embedder):
    vectors = embedder.embed(TEXTS).vectors
    assert np.shape(vectors) == (4, 64)
    assert embedder.embed(TEXTS[1]).vectors == [vectors[1]]
    assert embedder.embed(iter(TEXTS)).vectors == embedder.embed(np.array(TEXTS)).vectors == vectors
    assert embedder.embed([]).vectors == []
    assert np.shape(embedder.embed(TEXTS, dimensions=8).vectors) == (4, 8)


def test_embed_takes_token_ids(embedder, encoder_of):
    ids = AutoTokenizer.from_pretrained(encoder_of("bert"))(TEXTS)["input_ids"]
    assert embedder.embed(ids) == embedder.embed(TEXTS)
    assert embedder.embed(np.array(ids[0])) == embedder.embed(TEXTS[0])
    with pytest.raises(InvalidRequestError, match=f"text {limits.MAX_EMBED_TEXTS} "):
        embedder.embed([ids[0]] * limits.MAX_EMBED_TEXTS + [ids[0][1:]])


def test_a_list_past_the_limit_is_split_and_keeps_the_callers_indices(embedder):
    repeats = limits.MAX_EMBED_TEXTS // len(TEXTS) + 1
    texts, few = [*TEXTS * repeats, LONG], embedder.embed(TEXTS)
    last = len(texts) - 1
    many = embedder.embed(texts, truncate=True)
    assert many.vectors[:last] == few.vectors * repeats
    assert many.truncated == (last,)
    assert many.usage.prompt_tokens == few.usage.prompt_tokens * repeats + 256
    with pytest.raises(InvalidRequestError, match=rf"^text {last} has \d+ tokens.* 256"):
        embedder.embed(texts)


def test_a_split_ranking_is_the_whole_one(reranker, monkeypatch):
    documents = [*TEXTS, *TEXTS, LONG]
    whole = reranker.rerank("a cat", documents)
    assert sorted(each.index for each in whole.results) == list(range(9))
    assert whole.truncated == (8,)
    # Passing the real limit would take 10,000 documents.
    threes = [slice(0, 3), slice(3, 6), slice(6, 9)]
    monkeypatch.setattr("kvrelay.client.clients.split", lambda *_: threes)
    assert reranker.rerank("a cat", documents) == whole
    assert reranker.rerank("a cat", documents, top_n=2) == replace(whole, results=whole.results[:2])
    assert reranker.rerank("a cat", documents, top_n=99) == whole
    with pytest.raises(InvalidRequestError, match=r"^document 8\b"):
        reranker.rerank("a cat", documents, truncate=False)
    assert 3 in reranker.rerank("a cat", documents, max_tokens_per_document=2).truncated


@pytest.mark.parametrize(
    ("limit", "sizes"),
    [
        ({"max_rerank_documents": 3}, [3, 2]),
        ({"max_encoded_tokens": 2 * 256}, [2, 2, 1]),
        ({"max_encoded_characters": 4 * 110}, [4, 1]),
        ({"max_request_bytes": 500}, [2, 2, 1]),
        ({"max_request_bytes": 50}, [1] * 5),
    ],
)
def test_batches_stay_within_each_limit(reranker, limit, sizes):
    info = reranker.model_info()
    assert limit.keys() <= info.limits.keys()
    batches = split(["é" * 100] * 5, pb.RerankRequest(query="q" * 10), replace(info, limits=limit))
    assert [batch.stop - batch.start for batch in batches] == sizes


async def test_the_async_client_gives_the_same(
    embedder_server, reranker_server, embedder, reranker
):
    async with AsyncClient(embedder_server.address, timeout=PATIENCE) as client:
        options = {"input_type": "query", "truncate": True, "dimensions": 8}
        assert await client.embed([*TEXTS, LONG], **options) == embedder.embed(
            [*TEXTS, LONG], **options
        )
    async with AsyncClient(reranker_server.address, timeout=PATIENCE) as client:
        options = {"top_n": 2, "max_tokens_per_document": 2}
        assert await client.rerank("a", TEXTS, **options) == reranker.rerank("a", TEXTS, **options)


@pytest.mark.parametrize(
    ("texts", "options", "message"),
    [
        (["a", None], {}, "text 1 must be a string"),
        (["a", "\ud83d"], {}, "text 1 is not valid Unicode"),
        ([[1, 2], "a"], {}, "text 1 is str"),
        (b"a", {}, "not bytes"),
        (["a"], {"dimensions": -1}, "dimensions"),
        (["a"], {"dimensions": 65}, "dimensions"),
    ],
)
def test_a_refusal_names_its_cause(embedder, texts, options, message):
    with pytest.raises(InvalidRequestError, match=message):
        embedder.embed(texts, **options)


def test_the_example_in_the_docs(embedder_server, reranker_server):
    page = (Path(__file__).parents[2] / "docs/client.md").read_text()
    (code,) = re.findall(r"^```pycon\n(.*?)^```", page, re.S | re.M)
    code = code.replace("127.0.0.1:50061", embedder_server.address)
    code = code.replace("127.0.0.1:50062", reranker_server.address)
    example = doctest.DocTestParser().get_doctest(code, {}, "client.md", None, 0)
    assert doctest.DocTestRunner().run(example).failed == 0
