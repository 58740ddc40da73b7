"""Chooses the drafts for a step: those that give the most tokens for its time.

A row's logits do not depend on its batch, and sampling noise depends only on seed and position.
So a draft's rows are sampled as usual, and kept while they agree with it: no token can change.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, islice
from weakref import WeakKeyDictionary

from kvrelay.core.config import TextConfig
from kvrelay.engine.batching import SchedulerOutput
from kvrelay.engine.cache.manager import CacheManager
from kvrelay.engine.sequence import Draft, Sequence
from kvrelay.engine.speculation.draft_model import DraftModel, ModelDrafter
from kvrelay.engine.speculation.drafters import (
    Drafter,
    ForcedDrafter,
    Guess,
    NgramDrafter,
    PredictionDrafter,
)
from kvrelay.engine.speculation.expert_reads import ExpertReads
from kvrelay.engine.speculation.step_costs import MAX_ROWS, CostsBySituation, StepCosts, situation

_PRIOR_WEIGHT = 4  # in guesses
_MEMORY = 0.95  # of a guess's weight, with each later one


class AcceptanceRate:
    """The chance that a guess is right: a prior, moved by the latest hits and misses."""

    def __init__(self, prior: float) -> None:
        self.value = self._prior = prior
        self._hits = self._tries = 0.0

    def add(self, hits: float, tries: float = 1.0) -> None:
        """With no tries, it only drifts back towards the prior."""
        self._hits = self._hits * _MEMORY + hits
        self._tries = self._tries * _MEMORY + tries
        self.value = (self._hits + _PRIOR_WEIGHT * self._prior) / (self._tries + _PRIOR_WEIGHT)


class AcceptanceTracker:
    """How often one drafter has been right in one answer.

    Its guesses are compared with the tokens that followed, whether or not a step had room for
    them. So a drafter that misses costs no rows, and is noticed as soon as it is right again.
    `tokens` are its latest guesses, and `chances` those of being right up to and with each.
    """

    def __init__(self, drafter: Drafter, prior: float = 0.5) -> None:
        self.drafter = drafter
        self.overall = AcceptanceRate(prior)
        self.tokens: list[int] = []
        self.chances: list[float] = []
        self._rates: dict[float, AcceptanceRate] = {}
        self._used: list[AcceptanceRate] = []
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
            rate = self._rates[guess.prior] = AcceptanceRate(guess.prior)
        self.chances.append(rate.value * self.chances[-1] if self.chances else rate.value)
        self.tokens.append(guess.token)
        self._used.append(rate)
        return self.chances[-1]


_LEAST_CHANCE = 0.15
_LEAST_GAIN = 1.04  # less is within the error of the estimates
_MODEL_PRIOR = 0.75  # high, since a draft model shows how good it is only by being run
_MODEL_FORECAST = 8  # guesses
_MODEL_STALE_STEPS = 1024


@dataclass
class _Trackers:
    """One answer's drafters. The `free` ones guess in every step, and the model if it pays."""

    free: list[AcceptanceTracker]
    model: AcceptanceTracker | None


class Speculator:
    def __init__(
        self, text: TextConfig, cache: CacheManager, context: int, model: DraftModel | None
    ) -> None:
        self.costs = CostsBySituation(ExpertReads(text))
        self._cache = cache
        self._context = context
        self._model = model
        self._trackers: WeakKeyDictionary[Sequence, _Trackers] = WeakKeyDictionary()
        self._running: StepCosts | None = None  # to which this step's time belongs
        self._drafted = 0
        self._steps = 0

    def drafters(self, sequence: Sequence) -> list[Drafter]:
        """The drafters that cost next to nothing. Of two that promise as much, the first wins."""
        job = sequence.job
        predicted: list[Drafter] = [PredictionDrafter(sequence)] if job.prediction else []
        forced: list[Drafter] = [ForcedDrafter()] if job.rules else []
        return [*predicted, *forced, NgramDrafter()]

    def draft(self, plan: SchedulerOutput) -> list[Sequence]:
        """Give drafts to some of the plan's answers, and return those. `measure` comes next."""
        answers, self._running, self._drafted = plan.sample, None, 0
        room = min(plan.spare_rows, MAX_ROWS - len(answers))
        if room <= 0:
            return []
        self._running = self.costs[
            situation(len(answers), sum(s.num_computed_tokens for s in answers))
        ]
        if not self._running.is_known:
            return []
        limits = {s: limit for s in answers if (limit := min(room, self._most_for(s))) > 0}
        best = {s: it for s, limit in limits.items() if (it := self._guess_freely(s, limit))}
        if not best and self._model is None:
            return []
        budget = _Budget(len(answers), self._running.seconds(room))
        if self._model and len(answers) <= len(self._model.slots):
            self._guess_by_model(self._model, limits, best, budget)
        self._assign(best, budget)
        return [sequence for sequence in best if sequence.draft.tokens]

    def measure(self, seconds: float) -> None:
        if self._running:
            self._running.add(self._drafted, seconds)

    def _most_for(self, sequence: Sequence) -> int:
        """The longest draft that an answer can use. A step gives one token more than its draft."""
        if sequence.grammars and sequence.has_slow_masks:  # it would hold the one thread for long
            return 0
        left = sequence.job.max_tokens - sequence.generated
        return min(left, self._context - sequence.length, sequence.until_rope_switch) - 1

    def _guess_freely(self, sequence: Sequence, limit: int) -> AcceptanceTracker | None:
        """Run the free drafters, and return the most promising, if any is likely enough."""
        if (trackers := self._trackers.get(sequence)) is None:
            model = (
                AcceptanceTracker(ModelDrafter(self._model), _MODEL_PRIOR) if self._model else None
            )
            free = list(map(AcceptanceTracker, self.drafters(sequence)))
            trackers = self._trackers[sequence] = _Trackers(free, model)
        best, most = None, _LEAST_CHANCE
        for tracker in trackers.free:
            for guess in islice(tracker.begin(sequence), limit):
                if tracker.add(guess) < _LEAST_CHANCE:
                    break
            if (promise := sum(tracker.chances)) > most:
                best, most = tracker, promise
        return best

    def _guess_by_model(
        self,
        model: DraftModel,
        limits: dict[Sequence, int],
        best: dict[Sequence, AcceptanceTracker],
        budget: "_Budget",
    ) -> None:
        """Each guess takes time, and is made only if it promises to win that back."""
        self._steps += 1
        if self._steps % _MODEL_STALE_STEPS == 0:
            model.timing.age()
        for sequence, limit in limits.items():
            tracker = self._trackers[sequence].model
            assert tracker is not None
            others = [each for s, it in best.items() if s is not sequence for each in it.chances]
            rival = best[sequence].chances if sequence in best else []
            guesses, seconds = tracker.begin(sequence), model.timing.seconds or 0.0
            second_row = seconds * model.reads.growth(1, 1)
            while budget.gains_by_more(tracker, limit, seconds, second_row, rival, others):
                if (guess := next(guesses, None)) is None:
                    break
                tracker.add(guess)
                budget.spent += seconds
            if not tracker.tokens:
                tracker.overall.add(0, tries=0)  # so that one which has missed is tried again
            elif sum(tracker.chances) > sum(rival):
                best[sequence] = tracker

    def _assign(self, best: dict[Sequence, AcceptanceTracker], budget: "_Budget") -> None:
        rows = [(chance, s) for s, tracker in best.items() for chance in tracker.chances]
        rows.sort(key=lambda row: -row[0])
        _, count = budget.best([chance for chance, _ in rows])
        chosen = [sequence for _, sequence in rows[:count]]
        for sequence, tracker in best.items():
            if size := self._cache.allocate_lookahead(sequence, chosen.count(sequence)):
                predicted = isinstance(tracker.drafter, PredictionDrafter)
                sequence.draft = Draft(tuple(tracker.tokens[:size]), predicted)
                self._drafted += size


@dataclass
class _Budget:
    """`seconds` is the step's time by its drafted rows, and `spent` what drafting has taken."""

    answers: int
    seconds: list[float]
    spent: float = 0.0

    def best(self, chances: list[float], more: float = 0.0) -> tuple[float, int]:
        """The most tokens a second that some of these rows give, and how many rows that takes."""
        tokens = accumulate(sorted(chances, reverse=True), initial=float(self.answers))
        spent = self.spent + more
        rates = [each / (cost + spent) for each, cost in zip(tokens, self.seconds, strict=False)]
        rates[0] *= _LEAST_GAIN
        return (rate := max(rates)), rates.index(rate)

    def gains_by_more(
        self,
        tracker: AcceptanceTracker,
        limit: int,
        seconds: float,
        second_row: float,
        rival: list[float],
        others: list[float],
    ) -> bool:
        """Whether further guesses, of `seconds` each, should beat the draft that there is.

        If a draft is right to its end, the draft model's next pass has the last guess as a second
        row. On a mixture of experts, that takes `second_row` seconds more.
        """
        own = max(tracker.chances, rival, key=sum)
        to_beat, _ = self.best(others + own, second_row * sum(tracker.chances[-1:]))
        chances = tracker.chances.copy()
        for count in range(1, min(limit - len(chances), _MODEL_FORECAST) + 1):
            chances.append(tracker.overall.value * (chances[-1] if chances else 1.0))
            if self.best(others + chances, count * seconds + second_row * chances[-1])[0] > to_beat:
                return True
        return False
