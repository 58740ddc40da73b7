"""Chooses each token as a function of the logits, the settings and the tokens so far.

No generator state is kept: the noise for a position is a hash of the seed, the choice index and
the position. So another worker that is given the same tokens continues in the same way.
"""

import hashlib
import struct
import time
from collections import Counter

import numpy as np
from numpy.typing import NDArray

from kvrelay.core.errors import ComputeError, InvalidRequestError
from kvrelay.core.job import Job, Logprobs
from kvrelay.core.sampling import Sampling
from kvrelay.grammar.logits_processor import GuidedLogitsProcessor
from kvrelay.kernels.elementary import log
from kvrelay.kernels.floats import RUN, softmax_weights

Row = NDArray[np.float32]
_BELOW_ONE = 1 - 2**-53
# A client that resumes an answer can send any tokens.
_MISFIT = "the answer so far does not fit its constraint or tools"


class Sampler:
    """For one job. It replays `job.generated` to rebuild penalties and the grammar's state."""

    def __init__(
        self, job: Job, vocab_size: int, processor: GuidedLogitsProcessor | None = None
    ) -> None:
        self.seconds = 0.0  # spent in `sample`
        self._settings = job.sampling
        self._processor = processor
        self._vocab_size = vocab_size
        self._stop_ids = [token for token in job.stop_token_ids if token < vocab_size]
        self._prompt = job.prompt.token_ids
        self._answer: list[int] = []
        self._seen = {token for token in job.prompt.token_ids if token < vocab_size}
        self._counts: Counter[int] = Counter()
        try:
            for token in job.generated:
                self._record(token)
        except (InvalidRequestError, AssertionError) as error:
            raise InvalidRequestError(f"{_MISFIT}: {error}") from error

    @property
    def finished(self) -> bool:
        """Whether the last token was a stop token, or the grammar allows nothing more."""
        return self._processor.ended if self._processor else self._answer[-1] in self._stop_ids

    def sample(self, logits: Row) -> int:
        """Choose the next token. `logits` is left as it is."""
        started = time.perf_counter()
        if not np.isfinite(logits.max()):
            raise ComputeError("the model's logits are not finite numbers")
        adjusted = self._adjusted(logits, self._processor)
        if self._processor and adjusted.max() == -np.inf:
            raise InvalidRequestError(f"{_MISFIT}: no token can follow it")
        token = self._pick(adjusted, ahead=0)
        self._record(token)
        self.seconds += time.perf_counter() - started
        return token

    def guess(self, logits: Row, ahead: int) -> tuple[int, float]:
        """What other logits would give after `ahead` more tokens, and its probability in them.

        Nothing moves on, and no grammar is asked.
        """
        logits = self._adjusted(logits, None)
        token = self._pick(logits, ahead)
        weights, totals = softmax_weights(logits)
        return token, float(weights[token] / totals[-1])

    def forced(self) -> tuple[int, ...]:
        """The tokens that the grammar all but forces next."""
        return self._processor.forced() if self._processor else ()

    def _pick(self, logits: Row, ahead: int) -> int:
        if self._settings.temperature == 0 or self._settings.top_p == 0:
            return int(logits.argmax())
        position = len(self._prompt) + len(self._answer) + ahead
        return draw(logits, self._settings, noise(self._settings, position))

    def _record(self, token: int) -> None:
        self._answer.append(token)
        self._seen.add(token)
        self._counts[token] += 1
        if self._processor:
            self._processor.advance(token)

    def _adjusted(self, logits: Row, processor: GuidedLogitsProcessor | None) -> Row:
        settings = self._settings
        logits = logits.copy()
        tokens, uses = self._penalized()
        if (penalty := settings.repetition_penalty) != 1:
            seen = np.fromiter(tokens, np.intp)
            logits[seen] = np.where(
                logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty
            )
        if settings.presence_penalty or settings.frequency_penalty:
            counts = np.fromiter(uses.values(), np.float32)
            penalties = settings.presence_penalty + settings.frequency_penalty * counts
            logits[np.fromiter(uses, np.intp)] -= penalties
        for token, bias in settings.logit_bias.items():
            logits[token] += bias
        if processor:
            processor.mask(logits)
        if len(self._answer) < settings.min_tokens:
            self._forbid_stopping(logits)
        return logits

    def _penalized(self) -> tuple[set[int], Counter[int]]:
        """Within the penalties' window: every token, and how often the answer has used each."""
        if not (window := self._settings.penalty_window):
            return self._seen, self._counts
        answer = self._answer[-window:]
        prompt = self._prompt[max(0, len(self._prompt) + len(answer) - window) :]
        return {token for token in (*prompt, *answer) if token < self._vocab_size}, Counter(answer)

    def _forbid_stopping(self, logits: Row) -> None:
        stops = logits[self._stop_ids]
        logits[self._stop_ids] = -np.inf
        if logits.max() == -np.inf:  # the constraint allows nothing else, and it comes first
            logits[self._stop_ids] = stops


def noise(settings: Sampling, position: int) -> float:
    """Uniform in [0, 1)."""
    key = struct.pack("<QIQ", settings.seed or 0, settings.choice_index, position)
    return (int.from_bytes(hashlib.blake2b(key, digest_size=8).digest(), "little") >> 11) / 2**53


def draw(logits: Row, settings: Sampling, uniform: float) -> int:
    """Apply temperature, top-k, top-p and min-p in that order, and pick by `uniform`."""
    # The bounds keep both the factor and its product with -inf meaningful in float32.
    sharpness = min(max(1 / settings.temperature, 1e-30), 1e30)
    weights, totals = softmax_weights(logits, sharpness)  # the likeliest weighs 1
    tokens = likeliest(logits, settings.top_k) if 0 < settings.top_k < len(logits) else None
    if settings.top_p < 1:
        tokens = _nucleus(logits, weights, totals[-1], tokens, settings.top_p)
    if settings.min_p:
        is_kept = (weights if tokens is None else weights[tokens]) >= settings.min_p
        tokens = np.flatnonzero(is_kept) if tokens is None else tokens[is_kept]
    if tokens is not None:
        return int(tokens[_place(weights[tokens], uniform)])
    # A running total of the whole vocabulary would take longer than all the rest.
    run = int(totals.searchsorted(target := uniform * totals[-1], side="right"))
    before = totals[run - 1] if run else 0.0
    share = min((target - before) / (totals[run] - before), _BELOW_ONE)
    return run * RUN + _place(weights[run * RUN : (run + 1) * RUN], share)


def _place(weights: Row, share: float) -> int:
    """The index of the weight with which their running total passes this share of their sum."""
    totals = weights.cumsum(dtype=np.float64)
    return int(totals.searchsorted(share * totals[-1], side="right"))


def likeliest(logits: Row, count: int) -> NDArray[np.intp]:
    """The best tokens in order. A tie takes the lowest id."""
    threshold = np.partition(logits, -count)[-count]
    return _ranked(logits, np.flatnonzero(logits >= threshold))[:count]


def _ranked(logits: Row, tokens: NDArray[np.intp]) -> NDArray[np.intp]:
    return tokens[np.argsort(-logits[tokens], kind="stable")]


def _nucleus(
    logits: Row, weights: Row, total: float, ranked: NDArray[np.intp] | None, top_p: float
) -> NDArray[np.intp]:
    if ranked is not None:
        total = weights[ranked].cumsum(dtype=np.float64)[-1]
    else:
        # Tokens this light cannot add up to 1 - top_p, so most of the vocabulary is never sorted.
        ranked = _ranked(logits, np.flatnonzero(weights >= (1 - top_p) * total / len(weights)))
    return ranked[: weights[ranked].cumsum(dtype=np.float64).searchsorted(top_p * total) + 1]


def logprobs_of(logits: Row, token: int, alternatives: int) -> Logprobs:
    values = logits - logits.max() - np.float32(log(softmax_weights(logits)[1][-1]))
    top = likeliest(logits, min(alternatives, len(logits))) if alternatives else ()
    return Logprobs(float(values[token]), tuple((int(each), float(values[each])) for each in top))
