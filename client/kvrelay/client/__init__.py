"""The Python client for a kvrelay gateway. It needs only grpcio and protobuf.

with Client("127.0.0.1:50051") as client:
    print(client.generate("What is in this picture?", images=["cat.jpg"]).text)
"""

from kvrelay.client.aio import AsyncClient, AsyncStream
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
    OverloadedError,
    ServerError,
    UnavailableError,
)
from kvrelay.client.prompts import Image, Message
from kvrelay.client.requests import GenerateOptions
from kvrelay.client.sync import Client, Stream
from kvrelay.client.tools import Tool, ToolCall, ToolCallDelta, ToolChoice

__all__ = [
    "Answer",
    "AsyncClient",
    "AsyncStream",
    "AuthenticationError",
    "CancelledError",
    "Client",
    "ClientError",
    "DeadlineExceededError",
    "Delta",
    "GenerateOptions",
    "Image",
    "InvalidRequestError",
    "Message",
    "ModelInfo",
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
