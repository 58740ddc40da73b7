"""How long a step takes with each number of drafted rows, as measured on the steps that ran.

No formula would do: with one kernel a second row costs as much as eight, and with another the
first four cost the same. Threads, the CPU and the depth of attention move it too. A formula gives
only the hope for a number of rows that has not been timed, which counts their extra experts.
"""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from statistics import median_low

from kvrelay.engine.speculation.expert_reads import ExpertReads

MAX_ROWS = 32  # in a step with drafts. By then a row costs its full price with any kernel
_SAMPLES = 5
_STALE_STEPS = 256
# The cost of a row that has not been tried, apart from its experts, in steps without drafts. Low,
# so that it gets tried.
_HOPED_FOR_ROW = 0.03
# Such tries may take this many steps' time more than was hoped, and then this share of each step.
_FIRST_TRIES, _LATER_TRIES = 16, 0.01
_MOST_DEBT = 3  # so that a busy spell stops the tries for a few hundred steps at most
_SHALLOW = 512  # positions, below which attention adds little to a step


class Timing:
    """The least of the last few measurements, since other work can only add to one.

    Where the rows choose experts, the least is that of a lucky choice, so it takes the median.
    """

    def __init__(self, reads: ExpertReads) -> None:
        self._typical: Callable[[Iterable[float]], float] = median_low if reads.vary else min
        self.seconds: float | None = None  # until there are two: a first call is often slow
        self._samples: deque[float] = deque(maxlen=_SAMPLES)
        self._is_fresh = False

    def add(self, seconds: float) -> None:
        self._samples.append(seconds)
        self._is_fresh = True
        if len(self._samples) > 1:
            self.seconds = self._typical(self._samples)

    def age(self) -> None:
        """Forget what was not measured since the last call. It may have been a busy moment."""
        if not self._is_fresh:
            self.seconds = None
            self._samples.clear()
        self._is_fresh = False


class StepCosts:
    """The times of steps with one number of answers, at about one depth."""

    def __init__(self, reads: ExpertReads, answers: int) -> None:
        self._timings: defaultdict[int, Timing] = defaultdict(lambda: Timing(reads))
        # What each number of drafted rows is hoped to add, in steps without drafts.
        self._hoped = [
            reads.growth(answers, rows) + _HOPED_FOR_ROW * rows for rows in range(MAX_ROWS + 1)
        ]
        self._steps = 0
        self._credit: float = _FIRST_TRIES

    @property
    def is_known(self) -> bool:
        """Whether a step with no draft has been timed, to compare others with."""
        return self._timings[0].seconds is not None

    def add(self, drafted: int, seconds: float) -> None:
        if (plain := self._timings[0].seconds) and self._timings[drafted].seconds is None:
            self._credit -= max(seconds - self.seconds(drafted)[-1], 0) / plain
        self._credit = min(max(self._credit, -_MOST_DEBT) + _LATER_TRIES, _FIRST_TRIES)
        self._timings[drafted].add(seconds)
        self._steps += 1
        if self._steps % _STALE_STEPS == 0:
            for timing in self._timings.values():
                timing.age()

    def seconds(self, most: int) -> list[float]:
        """A step's time with 0 to `most` drafted rows. More rows never take less time."""
        known = {rows: it.seconds for rows, it in self._timings.items() if it.seconds is not None}
        costs, plain, hoped, may_try = [known[0]], known[0], self._hoped, self._credit > 0
        for rows in sorted(known)[1:]:
            # Between two times that are known, the rise has the shape of the hope.
            below, last = costs[-1], len(costs) - 1
            slope = (known[rows] - below) / (hoped[rows] - hoped[last])
            slope = (min(slope, plain) + slope) / 2 if may_try else slope
            costs += [below + slope * (hoped[it] - hoped[last]) for it in range(last + 1, rows)]
            costs.append(known[rows])
        below, last = costs[-1], len(costs) - 1
        for rows in range(last + 1, most + 1):
            costs.append(below + plain * (hoped[rows] - hoped[last] if may_try else rows - last))
        for rows in range(len(costs) - 2, 0, -1):
            costs[rows] = min(costs[rows], costs[rows + 1])
        return [max(cost, costs[0]) for cost in costs[: most + 1]]


class CostsBySituation(dict[tuple[int, int], StepCosts]):
    """Keyed by `situation`, and made on first use."""

    def __init__(self, reads: ExpertReads) -> None:
        self._reads = reads

    def __missing__(self, key: tuple[int, int]) -> StepCosts:
        return self.setdefault(key, StepCosts(self._reads, answers=key[0]))


def situation(answers: int, positions: int) -> tuple[int, int]:
    """A key for steps whose times can be compared. `positions` is the sum over the answers."""
    return answers, int(2 * math.log2(1 + positions / _SHALLOW))
