"""What the bodies and the replies of both APIs have."""

from abc import ABC, abstractmethod
from typing import ClassVar

from kvrelay.core.encoding import EmbedRequest, RerankRequest
from kvrelay.gateway.encoding import Encoded
from kvrelay.gateway.http.encoding import Json
from kvrelay.gateway.http.errors import BadFieldError
from kvrelay.gateway.http.fields import Body


class EncodingFields(Body, ABC):
    ignored_fields: ClassVar[frozenset[str]] = frozenset({"user"})

    truncate: bool | None = None
    truncate_prompt_tokens: int | None = None  # vLLM's, where -1 is the model's own length

    @abstractmethod
    def request(self) -> EmbedRequest | RerankRequest: ...

    @abstractmethod
    def reply(self, head: Json, encoded: Encoded) -> bytes:
        """`head` has the fields that name the model."""

    def truncates(self, *, by_default: bool) -> bool:
        if self.truncate_prompt_tokens is None:
            return by_default if self.truncate is None else self.truncate
        if self.truncate is False:
            raise BadFieldError("truncate", "truncate and truncate_prompt_tokens disagree")
        return True

    def max_tokens(self) -> int | None:
        if (most := self.truncate_prompt_tokens) is None or most == -1:
            return None
        if most < 1:
            name = "truncate_prompt_tokens"
            raise BadFieldError(name, f"{name} must be 1 or more, or -1 for the model's length")
        return most


def usage(encoded: Encoded) -> Json:
    return dict.fromkeys(("prompt_tokens", "total_tokens"), encoded.prompt_tokens)
