"""Keeps a request that may be killing workers away from the last one.

From outside, a worker that a request killed looks like one that was killed. So a suspect is not
refused: it is tried where one more death costs least, and its first token clears it.
"""

import time

from kvrelay.core.errors import StuckError, UnavailableError
from kvrelay.gateway.attempt import AttemptError
from kvrelay.gateway.fleet.pools import Fleet
from kvrelay.gateway.fleet.remote_worker import RemoteWorker
from kvrelay.v1.inference_pb2 import WORKER_ROLE_DECODE

# One crash says little about a request, since every other on that worker met it too.
_GRAVE_CRASHES = 2

Workers = list[RemoteWorker]


class Suspicion:
    """One request's crashes since its last token. After one, it waits `grace` for a restart."""

    def __init__(self, fleet: Fleet, grace: float) -> None:
        self._fleet = fleet
        self._grace = grace
        self._crashed: Workers = []
        self._accused = False
        self._spared: RemoteWorker | None = None
        self._waiting_since = 0.0

    @property
    def grave(self) -> bool:
        return self._accused or len(self._crashed) >= _GRAVE_CRASHES

    @property
    def guarded(self) -> RemoteWorker | None:
        """The decode worker that must not compute this request.

        Never one that it has already outlived, or a small fleet could not retry at all.
        """
        ready = self._fleet.decode.ready()
        if self.grave and len(ready) == 1 and ready[0] not in self._crashed:
            return ready[0]
        still_waits = self.grave or time.monotonic() - self._waiting_since < self._grace
        return self._spared if still_waits and self._spared not in self._crashed else None

    def note(self, failure: AttemptError, *, was_flowing: bool) -> None:
        """An answer that was flowing, or met a frozen worker, is most likely a bystander."""
        error, culprit = failure.error, failure.culprit
        if not isinstance(error, UnavailableError) or culprit.ready:
            return
        self._crashed.append(culprit)
        self._accused |= isinstance(error, StuckError)
        is_bystander = (was_flowing or failure.was_silent) and not self._accused
        if self._spared or is_bystander:
            return
        decoders = self._fleet.decode.ready()
        falls_to_decoders = culprit.role == WORKER_ROLE_DECODE or not self._fleet.prefill.ready()
        if falls_to_decoders and len(decoders) == 1:
            self._spared, self._waiting_since = decoders[0], time.monotonic()

    def clear(self) -> None:
        self._crashed.clear()
        self._accused, self._spared = False, None

    def narrow(self, decoders: Workers, prefillers: Workers) -> Workers:
        """The decode workers that it may go to, if one of `prefillers` computes its prompt."""
        guarded = self.guarded
        # Where only prefill workers died, it can go on as soon as one of them takes the risk.
        if not prefillers or any(worker.role == WORKER_ROLE_DECODE for worker in self._crashed):
            decoders = [worker for worker in decoders if worker is not guarded]
        if guarded and decoders:
            self._waiting_since = time.monotonic()
        return decoders
