"""Sends requests at a fixed concurrency, and knows how far each has got."""

from concurrent.futures import ThreadPoolExecutor

from kvrelay.client import ClientError


class Load:
    """Requests go out in order, and only once released, so that none is spent between faults."""

    def __init__(self, connect, requests, concurrency, salt):
        self.concurrency = concurrency
        self._connect, self._requests, self._salt = connect, requests, salt
        self._threads = ThreadPoolExecutor(concurrency)
        self._futures = []
        self._begun, self._ended = set(), set()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._threads.shutdown(wait=False, cancel_futures=True)

    @property
    def released(self):
        return len(self._futures)

    @property
    def unreleased(self):
        return len(self._requests) - self.released

    @property
    def answering(self):
        """How many answers are between their first token and their last."""
        return len(self._begun) - len(self._ended)

    @property
    def all_begun(self):
        return len(self._begun) == self.released

    def has_ended(self, count):
        """Whether the first `count` requests are over."""
        return all(future.done() for future in self._futures[:count])

    def release(self, count):
        for index in range(self.released, self.released + min(count, self.unreleased)):
            self._futures.append(self._threads.submit(self._send, index))

    def finish(self):
        """Release the rest, and return each request's Answer or ClientError."""
        self.release(self.unreleased)
        return [future.result() for future in self._futures]

    def _send(self, index):
        try:
            with self._connect(index) as client:
                return self._requests[index].send(
                    client, self._salt, lambda: self._begun.add(index)
                )
        except ClientError as error:
            return error
        finally:
            self._begun.add(index)
            self._ended.add(index)
