"""The Python client."""

from kvrelay.client.answers import Answer, Delta, PositionLogprobs, Stats, TokenLogprob
from kvrelay.client.errors import ClientError

__all__ = ["Answer", "ClientError", "Delta", "PositionLogprobs", "Stats", "TokenLogprob"]
