"""What embeddings and rerankings are judged against: sentence-transformers, in float32.

Its answers are kept in benchmarks/results/references. To have them computed again, delete that.
"""

import hashlib
import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

_KEPT = Path(__file__).with_name("results") / "references"
_BATCH = 8


class Pipeline:
    """How the model turns texts into tokens, and those into one vector."""

    def __init__(self, model: str) -> None:
        loaded = _load("SentenceTransformer", model)
        self._tokenizer = loaded.tokenizer
        self.max_tokens: int = loaded.max_seq_length
        self.padding: int = loaded.tokenizer.pad_token_id
        self.pooling: str = loaded[1].pooling_mode

    def tokens(self, texts: list[str]) -> list[list[int]]:
        """With the special tokens, and cut to the model's length."""
        return self._tokenizer(texts, truncation=True, max_length=self.max_tokens)["input_ids"]


def expected_vectors(model: str, texts: list[str]) -> np.ndarray:
    def encode() -> np.ndarray:
        return _load("SentenceTransformer", model).encode(texts, batch_size=_BATCH)

    return _kept(model, texts, encode)


def expected_scores(model: str, query: str, documents: list[str]) -> np.ndarray:
    pairs = [(query, document) for document in documents]
    return _kept(
        model, pairs, lambda: _load("CrossEncoder", model).predict(pairs, batch_size=_BATCH)
    )


@lru_cache(maxsize=1)
def _load(kind: str, model: str) -> Any:
    # Imported late, since it takes seconds and an answer that was kept does without it.
    import sentence_transformers

    options = {"dtype": "float32"}
    return getattr(sentence_transformers, kind)(model, device="cpu", model_kwargs=options)


def _kept(model: str, inputs: object, compute: Callable[[], np.ndarray]) -> np.ndarray:
    # A folder's name says nothing about what it holds now.
    changed = sorted(file.stat().st_mtime_ns for file in Path(model).rglob("*"))
    key = json.dumps([model, changed, version("sentence-transformers"), inputs])
    file = _KEPT / f"{Path(model).name}-{hashlib.sha256(key.encode()).hexdigest()[:16]}.npy"
    if not file.exists():
        _KEPT.mkdir(parents=True, exist_ok=True)
        np.save(draft := file.with_suffix(f".{os.getpid()}.npy"), compute())
        draft.replace(file)
    return np.load(file)


@dataclass(frozen=True)
class Agreement:
    least: float
    mean: float

    @classmethod
    def of(cls, values: np.ndarray) -> "Agreement":
        return cls(float(values.min()), float(values.mean()))

    def __str__(self) -> str:
        return f"{self.least:.5f} / {self.mean:.5f}"


def cosines(vectors: np.ndarray, expected: np.ndarray) -> np.ndarray:
    return (unit(vectors) * unit(expected)).sum(axis=1)


def unit(vectors: np.ndarray) -> np.ndarray:
    precise = vectors.astype(np.float64)
    return precise / np.linalg.norm(precise, axis=1, keepdims=True)
