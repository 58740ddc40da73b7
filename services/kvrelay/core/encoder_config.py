"""What makes a model an embedder or a reranker: how its last hidden states become one vector.

The field names are part of the bundle format, as those of `layers.py` are.
"""

from dataclasses import dataclass
from enum import StrEnum
from typing import Literal

from kvrelay.core.errors import InvalidRequestError


class Task(StrEnum):
    GENERATE = "generate"
    EMBED = "embed"
    RERANK = "rerank"

    def require(self, wanted: "Task") -> None:
        """Refuse a call that is for another kind of model, and name those for this kind."""
        if self is not wanted:
            why = ", since it has no modules.json and no classifier" * (self is Task.GENERATE)
            raise InvalidRequestError(
                f"this model {_DOES[self]}, and is not {_KINDS[wanted]}{why}; use {_CALLS[self]}"
            )


_DOES = {
    Task.GENERATE: "generates text",
    Task.EMBED: "embeds texts",
    Task.RERANK: "reranks documents",
}
_KINDS = {
    Task.GENERATE: "one that generates text",
    Task.EMBED: "an embedding model",
    Task.RERANK: "a reranker",
}
_CALLS = {
    Task.GENERATE: "/v1/chat/completions, gRPC's Generate or Python's TextLLMRunner",
    Task.EMBED: "/v1/embeddings, gRPC's Embed, kvrelay embed or Python's Embedder",
    Task.RERANK: "/v1/rerank, gRPC's Rerank or Python's Reranker",
}


class Pooling(StrEnum):
    """By sentence-transformers' names, in the order in which its older files join several."""

    CLS = "cls"
    MAX = "max"
    MEAN = "mean"
    MEAN_SQRT_LEN = "mean_sqrt_len_tokens"
    WEIGHTED_MEAN = "weightedmean"
    LAST_TOKEN = "lasttoken"


@dataclass(frozen=True)
class HeadStep:
    """One step after pooling. The bundle's tables have any `weight`, `bias` and `skip` of it.

    A dense step gives activation(weight @ x + bias), plus skip @ x if it `skips`.
    """

    kind: Literal["dense", "layer_norm", "normalize"]
    activation: str = "identity"
    skips: bool = False
    eps: float = 1e-5


@dataclass(frozen=True)
class EncoderConfig:
    """The results of `pooling` are joined, and go through `head`. A score has 1 dimension.

    Unless it `pools_prompt`, pooling leaves out the tokens of a prompt such as "query: ".
    """

    task: Task
    pooling: tuple[Pooling, ...]
    head: tuple[HeadStep, ...]
    dimensions: int
    pools_prompt: bool = True

    @property
    def normalizes(self) -> bool:
        return bool(self.head) and self.head[-1].kind == "normalize"
