"""How far kvrelay's embeddings and rerankings are from those of sentence-transformers in float32.

An embedding model gets 500 varied texts. The figures are each vector's cosine with the reference,
and the share of each text's ten nearest neighbours that both sides find. A reranker gets ten
queries with 50 of those texts each, and the figure is the Spearman correlation of their scores.
"""

import argparse
import random

import numpy as np
import transformers

from benchmarks.embedding_reference import (
    Agreement,
    cosines,
    expected_scores,
    expected_vectors,
    unit,
)
from benchmarks.embedding_texts import varied_texts
from kvrelay.runner import Embedder, Reranker

_NEIGHBOURS = 10
_DOCUMENTS = 50
# The texts answer these, so each query has documents that matter and documents that do not.
_QUERIES = (
    "why is the Atacama Desert so dry",
    "why does metal feel colder than wood",
    "how do I break out of a loop in Python",
    "what is a descriptor",
    "how are command line arguments parsed",
    "formatting a string with a width and a precision",
    "how does sleep affect memory",
    "what happens when an exception is raised in a with statement",
    "a speech that thanks the family",
    "calculate the median of a list of numbers",
)


def neighbour_overlap(vectors: np.ndarray, expected: np.ndarray) -> float:
    pairs = zip(_neighbours(vectors), _neighbours(expected), strict=True)
    return float(np.mean([len({*ours} & {*theirs}) for ours, theirs in pairs])) / _NEIGHBOURS


def spearman(scores: np.ndarray, expected: np.ndarray) -> float:
    return float(np.corrcoef(_ranks(scores), _ranks(expected))[0, 1])


def embedding_quality(model: str, texts: list[str]) -> str:
    expected = expected_vectors(model, texts)
    ours = Embedder(model).embed(texts, truncate=True)
    each = cosines(ours.vectors, expected)
    return (
        f"least / mean cosine {Agreement.of(each)}, "
        f"{_NEIGHBOURS} nearest neighbours shared {neighbour_overlap(ours.vectors, expected):.1%}, "
        f"{len(ours.truncated)} texts cut, worst text {each.argmin()} {texts[each.argmin()]!r:.40}"
    )


def reranking_quality(model: str, texts: list[str]) -> str:
    ours, correlations = Reranker(model), []
    for query in _QUERIES:
        documents = _candidates(query, texts)
        expected = expected_scores(model, query, documents)
        correlations.append(spearman(np.asarray(ours.rerank(query, documents).scores), expected))
    return f"least / mean Spearman correlation {Agreement.of(np.array(correlations))}"


def _candidates(query: str, texts: list[str]) -> list[str]:
    """Half as a search by words would find them, and half by chance."""
    words = {word for word in query.lower().split() if len(word) > 3}
    ranked = sorted(texts, key=lambda text: -len(words.intersection(text.lower().split())))
    found = _DOCUMENTS // 2
    return ranked[:found] + random.Random(query).sample(ranked[found:], _DOCUMENTS - found)


def _neighbours(vectors: np.ndarray) -> np.ndarray:
    similarities = unit(vectors) @ unit(vectors).T
    np.fill_diagonal(similarities, -np.inf)
    return np.argsort(-similarities, axis=1, kind="stable")[:, :_NEIGHBOURS]


def _ranks(scores: np.ndarray) -> np.ndarray:
    """Equal scores share the mean of their ranks."""
    ordered = np.sort(scores)
    return (
        np.searchsorted(ordered, scores, "left") + np.searchsorted(ordered, scores, "right")
    ) / 2


def _reranks(model: str) -> bool:
    architectures = transformers.AutoConfig.from_pretrained(model).architectures or ()
    return any(name.endswith("ForSequenceClassification") for name in architectures)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", help="Hugging Face ids or folders, of either kind")
    texts = varied_texts()
    for model in parser.parse_args().models:
        quality = reranking_quality if _reranks(model) else embedding_quality
        print(f"{model}: {quality(model, texts)}", flush=True)


if __name__ == "__main__":
    main()
