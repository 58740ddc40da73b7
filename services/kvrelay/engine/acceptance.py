"""How often one drafter's guesses have been right in one answer."""

from collections.abc import Iterator

from kvrelay.engine.drafters.drafter import Drafter, Guess
from kvrelay.engine.sequence import Sequence

_PRIOR_WEIGHT = 4  # in guesses
_MEMORY = 0.95  # of a guess's weight, with each later one


class Rate:
    """A prior, moved by the latest hits and misses."""

    def __init__(self, prior: float) -> None:
        self.value = self._prior = prior
        self._hits = self._tries = 0.0

    def add(self, hits: float, tries: float = 1.0) -> None:
        """With no tries, it only drifts back towards the prior."""
        self._hits = self._hits * _MEMORY + hits
        self._tries = self._tries * _MEMORY + tries
        self.value = (self._hits + _PRIOR_WEIGHT * self._prior) / (self._tries + _PRIOR_WEIGHT)


class Record:
    """Guesses are held to the tokens that followed, whether or not a step had room for them.

    So a drafter that misses costs no rows, and yet is noticed as soon as it is right again.
    `tokens` are its latest guesses, and `chances` those of being right up to and with each.
    """

    def __init__(self, drafter: Drafter, hope: float = 0.5) -> None:
        self.drafter = drafter
        self.overall = Rate(hope)
        self.tokens: list[int] = []
        self.chances: list[float] = []
        self._rates: dict[float, Rate] = {}
        self._used: list[Rate] = []
        self._start = 0

    def begin(self, sequence: Sequence) -> Iterator[Guess]:
        """Learn from the last guesses, and start on new ones, which are to be `add`ed."""
        if self.tokens:
            came = sequence.token_ids[self._start : self._start + len(self.tokens)]
            for token, guessed, rate in zip(came, self.tokens, self._used, strict=False):
                rate.add(token == guessed)
                self.overall.add(token == guessed)
                if token != guessed:
                    break
            self.tokens, self.chances, self._used = [], [], []
        self._start = sequence.length
        return self.drafter.guesses(sequence)

    def add(self, guess: Guess) -> float:
        """Returns the chance that it and all before it are right."""
        if (rate := self._rates.get(guess.prior)) is None:
            rate = self._rates[guess.prior] = Rate(guess.prior)
        self.chances.append(rate.value * self.chances[-1] if self.chances else rate.value)
        self.tokens.append(guess.token)
        self._used.append(rate)
        return self.chances[-1]
