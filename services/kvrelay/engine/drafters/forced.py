"""Guesses the tokens that a grammar leaves little choice about."""

from collections.abc import Iterator

from kvrelay.engine.drafters.drafter import Guess
from kvrelay.engine.sequence import Sequence

_PRIOR = 0.97
_LAST_PRIOR = 0.85  # the model may write it as one token with the free text that follows


class ForcedDrafter:
    """The tokens were found when the last one was chosen, since grammars work on other threads."""

    def guesses(self, sequence: Sequence) -> Iterator[Guess]:
        for number, token in enumerate(sequence.forced, 1):
            yield Guess(token, _LAST_PRIOR if number == len(sequence.forced) else _PRIOR)
