"""Splits any number of texts into requests that a gateway takes. It does no I/O."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from kvrelay.client.answers import ModelInfo
from kvrelay.client.errors import ClientError
from kvrelay.v1 import inference_pb2 as pb

_FRAMING_BYTES = 6  # the most that a field's tag and length take
# As in "text 17 has ..." and "the token ids of text 17 ...", but not in a value that is quoted.
_NAMES_AN_ITEM = re.compile(r"([a-z ]*\b(?:text|document)) (\d+)\b(.*)", re.DOTALL)


def split(
    items: Sequence[str | pb.TokenIds],
    shared: pb.EmbedRequest | pb.RerankRequest,
    model: ModelInfo,
) -> Iterator[slice]:
    """Runs of `items` that stay within the model's limits when each is added to `shared`.

    An item that is over a limit by itself goes alone, so that the gateway says what is wrong.
    """

    def limit(name: str) -> float:
        return model.limits.get(name, math.inf)

    if isinstance(shared, pb.RerankRequest):
        most_items, query = limit("max_rerank_documents"), shared.query
    else:
        most_items, query = limit("max_embed_texts"), ""
    # Only the gateway can count tokens, but it reads no more of a text than the model takes.
    longest = max(model.context_length, model.bundle_context_length, 1)
    most_items = min(most_items, limit("max_encoded_tokens") / longest)
    most_characters = limit("max_encoded_characters")
    most_bytes = limit("max_request_bytes") - shared.ByteSize()

    start = characters = size = 0
    for index, item in enumerate(items):
        if isinstance(item, str):
            own_characters, own_size = len(query) + len(item), len(item.encode()) + _FRAMING_BYTES
        else:
            own_characters, own_size = 0, item.ByteSize() + _FRAMING_BYTES
        characters, size = characters + own_characters, size + own_size
        count = index + 1 - start
        if count > 1 and (count > most_items or characters > most_characters or size > most_bytes):
            yield slice(start, index)
            start, characters, size = index, own_characters, own_size
    yield slice(start, len(items))


def blamed_item(error: Exception) -> tuple[str, int, str] | None:
    """A message such as "text 17 is too long", as what precedes its index, that, and the rest."""
    match = _NAMES_AN_ITEM.match(str(error))
    return (match[1], int(match[2]), match[3]) if match else None


@contextmanager
def counting_from(start: int) -> Iterator[None]:
    """Give an error the caller's index for a text, since the gateway counts within one request."""
    try:
        yield
    except ClientError as error:
        if blamed := blamed_item(error):
            subject, index, rest = blamed
            error.args = (f"{subject} {start + index}{rest}",)
        raise
