"""Times the stages of a request."""

import time


class Stopwatch:
    def __init__(self) -> None:
        self._mark = time.perf_counter()

    def lap(self) -> float:
        """Seconds since the last lap, or since the start."""
        previous, self._mark = self._mark, time.perf_counter()
        return self._mark - previous
