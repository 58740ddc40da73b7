"""A real embedder and a real reranker against sentence-transformers' float32."""

import numpy as np
import pytest

from benchmarks.embedding_texts import varied_texts
from kvrelay.runner import Embedder, Reranker
from tests.support.tiny_encoders import assert_close

pytestmark = pytest.mark.slow

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"


def ranks(scores):
    return np.argsort(np.argsort(scores))


def test_an_embedder_matches_in_float32_and_stays_close_in_int8(exported):
    from sentence_transformers import SentenceTransformer

    texts, reference = varied_texts(60), SentenceTransformer(EMBEDDER, device="cpu")
    expected = reference.encode(texts, batch_size=4)
    lengths = np.array([len(ids) for ids in reference.tokenizer(texts)["input_ids"]])

    eager = Embedder(exported(EMBEDDER, "eager").path).embed(texts[:20], truncate=True)
    assert_close(eager.vectors, expected[:20])

    embedder = Embedder(exported(EMBEDDER).path)
    int8 = embedder.embed(texts, truncate=True)
    assert (int8.vectors * expected).sum(axis=1).min() >= 0.998
    np.testing.assert_allclose(np.linalg.norm(int8.vectors, axis=1), 1, atol=1e-5)
    assert list(int8.truncated) == np.flatnonzero(lengths > 256).tolist() != []
    assert int8.prompt_tokens == lengths.clip(max=256).sum()
    alone = [embedder.embed([text], truncate=True).vectors for text in texts[:10]]
    assert np.concatenate(alone).tobytes() == int8.vectors[:10].tobytes()


def test_single_words_survive_a_model_with_huge_channels(exported):
    """With 8-bit activations, or with no calibration, some of these fall below 0.998."""
    from sentence_transformers import SentenceTransformer

    model, texts = "FacebookAI/xlm-roberta-base", [it for it in varied_texts() if it.isalpha()]
    expected = SentenceTransformer(model, device="cpu").encode(texts, normalize_embeddings=True)
    vectors = Embedder(exported(model).path).embed(texts).vectors
    assert ((vectors * expected).sum(axis=1) / np.linalg.norm(vectors, axis=1)).min() >= 0.998


def test_a_reranker_matches_in_float32_and_keeps_the_order_in_int8(exported):
    from sentence_transformers import CrossEncoder

    query = "why does metal feel colder than wood"
    answer = "Metal conducts heat away from the hand faster than wood does, so it feels colder."
    documents = [answer, *varied_texts(49)]
    pairs = [(query, document) for document in documents]
    expected = CrossEncoder(RERANKER, device="cpu").predict(pairs, batch_size=4)

    eager = Reranker(exported(RERANKER, "eager").path).rerank(query, documents[:12])
    np.testing.assert_allclose(eager.scores, expected[:12], atol=1e-3)

    scores = Reranker(exported(RERANKER).path).rerank(query, documents).scores
    assert np.argmax(scores) == 0
    assert np.corrcoef(ranks(scores), ranks(expected))[0, 1] >= 0.99
    np.testing.assert_allclose(scores, expected, atol=0.25)
