"""How many more weights a step reads as it gets more rows, on a mixture of experts.

A step reads each expert that any of its rows chooses, once. If each row chooses k of n at random,
r rows choose n (1 - (1 - k / n)^r) between them. That is steep for the first rows, and then flat.
Neighbouring tokens agree more often than that, so only some of a later row's choices count as new.
"""

from collections import Counter

from kvrelay.core.config import TextConfig

_NOVELTY = 0.6  # fitted to the times of granite-3.1-1b-a400m on English text


class ExpertReads:
    def __init__(self, text: TextConfig) -> None:
        self._one_row = sum(text.layer_weights) + text.vocab_size * text.hidden_size
        # The weights that one row leaves unread, by the chance that another row does so too.
        self._unread: Counter[float] = Counter()
        for it in text.experts.values():
            weights = 3 * text.hidden_size * it.size * (it.count - it.chosen)
            self._unread[1 - _NOVELTY * it.chosen / it.count] += weights

    @property
    def vary(self) -> bool:
        """Whether two steps with as many rows can read different amounts."""
        return self._unread.total() > 0

    def growth(self, rows: int, more: int) -> float:
        """What `more` rows add to the weights that `rows` read, as a share. 0 for a dense model."""
        return self._weights(rows + more) / self._weights(rows) - 1

    def _weights(self, rows: int) -> float:
        found = (weights * (1 - missed ** (rows - 1)) for missed, weights in self._unread.items())
        return self._one_row + sum(found)
