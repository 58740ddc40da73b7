"""Embedders and rerankers, in the caller's process."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike, fspath
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from kvrelay.core.bundle import BackendName
from kvrelay.core.encoder_config import Task
from kvrelay.core.encoding import (
    BATCH_TOKENS,
    EmbedRequest,
    RerankRequest,
    Vectors,
    ranking,
    require_positive,
)
from kvrelay.core.resources import usable_cores
from kvrelay.hub.bundle_cache import resolve_bundle
from kvrelay.hub.options import ExportOptions
from kvrelay.prompt.encoder_prompter import EncoderPrompter, Prepared
from kvrelay.runner.opening import choice


@dataclass(frozen=True)
class Embeddings:
    """`vectors` has a row for each text. `truncated` has the index of each text that was cut."""

    vectors: Vectors
    truncated: list[int]
    prompt_tokens: int


@dataclass(frozen=True)
class Scores:
    """`scores` follow the documents' order. `truncated` has the index of each pair that was cut."""

    scores: NDArray[np.float32]
    truncated: list[int]
    prompt_tokens: int

    @property
    def ranking(self) -> list[int]:
        """The documents' indices, the best first."""
        return ranking(self.scores)


class _EncoderRunner:
    _task: ClassVar[Task]

    def __init__(
        self,
        model_path: str | PathLike[str],
        threads: int | None = None,
        *,
        backend: str | None = None,
        max_seq_length: int | None = None,
        revision: str | None = None,
    ) -> None:
        """`model_path` is a bundle, a Hugging Face id or a folder."""
        require_positive(threads=threads)
        options = ExportOptions(max_seq_length=max_seq_length, revision=revision)
        name = choice("backend", BackendName, backend)
        bundle = resolve_bundle(fspath(model_path), name, options)
        bundle.config.task.require(self._task)
        bundle.verify()
        from kvrelay.backends.loading import load_backend  # late, since these load torch
        from kvrelay.models.encoders.encoder import Encoder

        threads = threads or usable_cores()
        self._prompter = EncoderPrompter(bundle.config, bundle.prompt_folder)
        self._encoder = Encoder(bundle, load_backend(bundle, threads), threads)
        self._lock = threading.Lock()

    @property
    def max_tokens(self) -> int:
        """The most tokens in a text or a pair, with the model's special ones."""
        return self._prompter.context

    def _run(self, request: EmbedRequest | RerankRequest) -> tuple[Vectors, Prepared]:
        prepared, results = self._prompter.prepare(request), []
        for batch in prepared.sequences.split(BATCH_TOKENS):
            with self._lock:
                results.append(self._encoder.encode([batch]))
        return self._prompter.finish(np.concatenate(results), request), prepared


class Embedder(_EncoderRunner):
    """Gives each text a vector, with the same bits as a cluster would. Threads can share it."""

    _task = Task.EMBED

    @property
    def dimensions(self) -> int:
        return self._prompter.config.dimensions

    def embed(
        self,
        texts: Sequence[str],
        input_type: str | None = None,
        truncate: bool = False,
        dimensions: int | None = None,
    ) -> Embeddings:
        """Any number of texts. `input_type` is "query", "document" or another prompt's name."""
        request = EmbedRequest(_listed(texts), (), input_type, truncate, dimensions, is_local=True)
        if not request.texts:
            return Embeddings(np.empty((0, dimensions or self.dimensions), np.float32), [], 0)
        vectors, prepared = self._run(request)
        return Embeddings(vectors, prepared.truncated, prepared.prompt_tokens)


class Reranker(_EncoderRunner):
    """Scores documents against a query, with the same bits as a cluster would."""

    _task = Task.RERANK

    def rerank(
        self,
        query: str,
        documents: Sequence[str],
        truncate: bool = True,
        max_tokens_per_document: int | None = None,
    ) -> Scores:
        request = RerankRequest(
            query, _listed(documents), truncate, max_tokens_per_document, is_local=True
        )
        if not request.documents:
            return Scores(np.empty(0, np.float32), [], 0)
        scores, prepared = self._run(request)
        return Scores(scores[:, 0], prepared.truncated, prepared.prompt_tokens)


def _listed(texts: Sequence[str]) -> list[str]:
    """One string is one text, and not a text for each of its characters."""
    return [texts] if isinstance(texts, str) else list(texts)
