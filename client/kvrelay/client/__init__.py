"""The Python client for a kvrelay gateway. It needs only grpcio and protobuf.

with Client("127.0.0.1:50051") as client:
    print(client.generate("What is in this picture?", images=["cat.jpg"]).text)
"""

from kvrelay.client.aio import AsyncClient
from kvrelay.client.aio_context import AsyncContext
from kvrelay.client.aio_stream import AsyncStream
from kvrelay.client.answers import (
    Answer,
    Delta,
    ModelInfo,
    PositionLogprobs,
    Scores,
    Stats,
    TokenLogprob,
    Worker,
)
from kvrelay.client.errors import (
    AuthenticationError,
    CancelledError,
    ClientError,
    DeadlineExceededError,
    InvalidRequestError,
    NotFoundError,
    OverloadedError,
    ServerError,
    UnavailableError,
)
from kvrelay.client.prompts import Image, Message
from kvrelay.client.requests import GenerateOptions
from kvrelay.client.sync import Client
from kvrelay.client.sync_context import Context
from kvrelay.client.sync_stream import Stream
from kvrelay.client.tools import Tool, ToolCall, ToolCallDelta, ToolChoice

__all__ = [
    "Answer",
    "AsyncClient",
    "AsyncContext",
    "AsyncStream",
    "AuthenticationError",
    "CancelledError",
    "Client",
    "ClientError",
    "Context",
    "DeadlineExceededError",
    "Delta",
    "GenerateOptions",
    "Image",
    "InvalidRequestError",
    "Message",
    "ModelInfo",
    "NotFoundError",
    "OverloadedError",
    "PositionLogprobs",
    "Scores",
    "ServerError",
    "Stats",
    "Stream",
    "TokenLogprob",
    "Tool",
    "ToolCall",
    "ToolCallDelta",
    "ToolChoice",
    "UnavailableError",
    "Worker",
]
