"""Embeds a stream of records in batches. Every record before a faulty one still gets its vector."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Protocol

from kvrelay.cli.embedding.inputs import Record, name_of
from kvrelay.core.errors import InvalidRequestError

if TYPE_CHECKING:
    import numpy as np

# Enough to keep several workers busy. Memory holds one batch, however long the input is.
_BATCH_TEXTS = 512
_BATCH_BYTES = 1 << 18


class Vectors(Protocol):
    """What the client's and the in-process embedder's results have in common."""

    @property
    def vectors(self) -> "Sequence[Sequence[float]] | np.ndarray": ...

    @property
    def truncated(self) -> Sequence[int]: ...


Embed = Callable[[list[str]], Vectors]


def embed_in_batches(
    records: Iterable[Record], embed: Embed
) -> Iterator[tuple[list[Record], Vectors]]:
    for batch in _batches(records):
        yield from _embed_up_to_a_fault(batch, embed)


def _batches(records: Iterable[Record]) -> Iterator[list[Record]]:
    batch: list[Record] = []
    size, fault = 0, None
    try:
        for record in records:
            batch.append(record)
            size += record.size
            if len(batch) == _BATCH_TEXTS or size >= _BATCH_BYTES:
                yield batch
                batch, size = [], 0
    except InvalidRequestError as error:
        fault = error
    if batch:
        yield batch
    if fault:
        raise fault


def _embed_up_to_a_fault(
    batch: list[Record], embed: Embed
) -> Iterator[tuple[list[Record], Vectors]]:
    try:
        result = embed([record.text for record in batch])
    except ValueError as error:  # a refusal, from the client or from the embedder
        from kvrelay.client.batches import blamed_item

        if not (blamed := blamed_item(error)):
            raise
        _, index, fault = blamed
        if index:
            yield from _embed_up_to_a_fault(batch[:index], embed)
        record, fault = batch[index], fault.replace("set truncate to true", "give --truncate")
        raise InvalidRequestError(name_of(record.source, record.line) + fault) from error
    yield batch, result
