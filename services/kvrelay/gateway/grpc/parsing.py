"""From the bytes of a public call to what the gateway takes. A child process may do this."""

from collections.abc import Mapping
from typing import TypeVar

from google.protobuf.message import DecodeError, Message

from kvrelay.core.errors import InvalidRequestError
from kvrelay.core.request import Chat, Request
from kvrelay.rpc.public_messages import input_from_proto, request_from_proto
from kvrelay.v1 import inference_pb2 as pb

M = TypeVar("M", bound=Message)


def parse_generate(data: bytes, metadata: Mapping[str, str | bytes]) -> Request:
    return request_from_proto(_message(pb.GenerateRequest, data), metadata)


def parse_tokenize(data: bytes) -> Chat | str | tuple[int, ...]:
    return input_from_proto(_message(pb.TokenizeRequest, data))


def _message(kind: type[M], data: bytes) -> M:
    try:
        return kind.FromString(data)
    except DecodeError:
        raise InvalidRequestError(
            f"the request is not a well-formed {kind.__name__}, or holds text that is not UTF-8"
        ) from None
