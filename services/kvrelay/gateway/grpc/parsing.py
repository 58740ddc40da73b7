"""From the bytes of a public call to what the gateway takes. A child process may do this."""

from collections.abc import Mapping
from typing import TypeVar

from google.protobuf.message import DecodeError, Message

from kvrelay.core.errors import InvalidRequestError
from kvrelay.core.request import Chat, Request
from kvrelay.core.tools import ToolChoice
from kvrelay.rpc.public_messages import input_from_proto, request_from_proto, token_ids_from_proto
from kvrelay.rpc.strict import refuse_unknown_fields
from kvrelay.v1 import inference_pb2 as pb

M = TypeVar("M", bound=Message)


def parse_generate(data: bytes, metadata: Mapping[str, str | bytes]) -> Request:
    return request_from_proto(_message(pb.GenerateRequest, data), metadata)


def parse_tokenize(data: bytes) -> Chat | str | tuple[int, ...]:
    return input_from_proto(_message(pb.TokenizeRequest, data))


def parse_detokenize(data: bytes) -> tuple[tuple[int, ...], bool]:
    """The token ids, and whether to skip the special ones."""
    message = _message(pb.DetokenizeRequest, data)
    refuse_unknown_fields(message)
    return token_ids_from_proto(message.token_ids), message.skip_special_tokens


def parse_score(data: bytes) -> tuple[Request, int]:
    """A request for no tokens, and the position from which its prompt is scored."""
    message = _message(pb.ScoreRequest, data)
    request = Request(
        input_from_proto(message),
        max_tokens=0,
        logprobs=message.top_logprobs,
        cache_salt=message.cache_salt,
        tool_choice=ToolChoice("none"),  # so no tool's grammar is compiled
    )
    return request, message.start


def _message(kind: type[M], data: bytes) -> M:
    try:
        return kind.FromString(data)
    except DecodeError:
        raise InvalidRequestError(
            f"the request is not a well-formed {kind.__name__}, or holds text that is not UTF-8"
        ) from None
