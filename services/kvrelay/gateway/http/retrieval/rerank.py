"""The body and the reply of /v1/rerank, which take in Cohere's two versions, Jina's and vLLM's."""

import uuid
from typing import Annotated, Any, ClassVar

from pydantic import AliasChoices, Field

from kvrelay.core import limits
from kvrelay.core.encoding import RerankRequest, ranking
from kvrelay.core.errors import shorten
from kvrelay.gateway.encoding import Encoded
from kvrelay.gateway.http.encoding import Json, json_bytes
from kvrelay.gateway.http.errors import BadFieldError
from kvrelay.gateway.http.fields import OffValues
from kvrelay.gateway.http.retrieval.fields import EncodingFields, usage


class RerankBody(EncodingFields):
    off_values: ClassVar[OffValues] = {"max_chunks_per_doc": (1,), "return_embeddings": (False,)}

    query: str
    documents: Annotated[list[Any], Field(max_length=limits.MAX_RERANK_DOCUMENTS)]
    top_n: int | None = Field(None, validation_alias=AliasChoices("top_n", "top_k"))
    rank_fields: list[str] = Field(["text"], min_length=1, max_length=64)
    return_documents: bool = False
    max_tokens_per_doc: int | None = Field(None, ge=1)

    def request(self) -> RerankRequest:
        return RerankRequest(
            self.query,
            [self._text(index, each) for index, each in enumerate(self.documents)],
            self.truncates(by_default=True),
            self.max_tokens_per_doc,
            self.top_n or None,  # vLLM's clients send 0 for all
            self.max_tokens(),
        )

    def reply(self, head: Json, encoded: Encoded) -> bytes:
        scores = encoded.vectors[:, 0]
        results: list[Json] = []
        for index in ranking(scores)[: self.top_n or None]:
            results.append({"index": index, "relevance_score": float(scores[index])})
            if self.return_documents:
                results[-1]["document"] = _strings_of(self.documents[index])
        body = {"id": f"rerank-{uuid.uuid4().hex}", **head, "results": results}
        body_end = {"truncated": encoded.truncated, "usage": usage(encoded)}
        return json_bytes({**body, **body_end}, yielding=self.return_documents)

    def _text(self, index: int, document: Any) -> str:
        """An object's text is that of its `rank_fields`, a line each."""
        if isinstance(document, str):
            return document
        path, names = f"documents[{index}]", list(dict.fromkeys(self.rank_fields))
        if not isinstance(document, dict):
            raise BadFieldError(path, f"{path} must be a string or an object")
        for name in names:
            if not isinstance(document.get(name), str):
                raise BadFieldError(
                    path, f"{path} has no string {shorten(name)}; name its text in rank_fields"
                )
        return "\n".join(document[name] for name in names)


def _strings_of(document: str | Json) -> Json:
    if isinstance(document, str):
        return {"text": document}
    return {name: value for name, value in document.items() if isinstance(value, str)}
