"""The body and the reply of OpenAI's /v1/embeddings."""

import base64
from typing import Annotated, Any, ClassVar, Literal

from pydantic import PlainValidator
from pydantic_core import to_json

from kvrelay.core import limits
from kvrelay.core.encoding import EmbedRequest
from kvrelay.core.validation import check_limit
from kvrelay.gateway.encoding import Encoded
from kvrelay.gateway.http.encoding import Json
from kvrelay.gateway.http.fields import OffValues
from kvrelay.gateway.http.retrieval.fields import EncodingFields, usage


def _inputs(given: Any) -> list[Any]:
    """A list of strings, or of lists of token ids. One of either may come alone."""
    is_one = not isinstance(given, list) or (given and type(given[0]) is int)
    inputs = [given] if is_one else given
    check_limit("the request", len(inputs), "texts", limits.MAX_EMBED_TEXTS)
    if not (
        all(isinstance(each, str) for each in inputs)
        or all(isinstance(it, list) and {*map(type, it)} <= {int} for it in inputs)
    ):
        raise ValueError("input must be a string, a list of token ids, or a list of either kind")
    return inputs


class EmbeddingsBody(EncodingFields):
    off_values: ClassVar[OffValues] = {"add_special_tokens": (True,)}

    input: Annotated[list[Any], PlainValidator(_inputs)]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    input_type: str | None = None

    def request(self) -> EmbedRequest:
        is_text = all(isinstance(each, str) for each in self.input)
        return EmbedRequest(
            self.input if is_text else (),
            () if is_text else self.input,
            self.input_type,
            self.truncates(by_default=False),
            self.dimensions,
            self.max_tokens(),
        )

    def reply(self, head: Json, encoded: Encoded) -> bytes:
        """Written a vector at a time, so that other threads get the GIL in between."""
        items, truncated = [], set(encoded.truncated)
        for index, vector in enumerate(encoded.vectors):
            if self.encoding_format == "base64":
                values = b'"%b"' % base64.b64encode(vector.tobytes())
            else:
                values = to_json(vector.tolist())
            more = b',"truncated":true' * (index in truncated)
            items.append(
                b'{"object":"embedding","index":%d,"embedding":%b%b}' % (index, values, more)
            )
        rest = to_json({**head, "usage": usage(encoded)})
        return b'{"object":"list","data":[%b],%b' % (b",".join(items), rest[1:])
