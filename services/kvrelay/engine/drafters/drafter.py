"""What every way of guessing has in common."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

from kvrelay.engine.sequence import Sequence


class Guess(NamedTuple):
    """`prior` is how often such a guess is right, given that those before it are.

    A drafter uses only a few values, since each is corrected apart by what an answer shows.
    """

    token: int
    prior: float


class Drafter(Protocol):
    """For one answer, whose tokens only ever grow."""

    def guesses(self, sequence: Sequence) -> Iterator[Guess]:
        """The tokens that may come next, in order. The caller takes as many as it can use."""
