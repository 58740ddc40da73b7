"""A backend and a runner of one's own: the first times each piece, the second holds a chat.

Usage: python examples/custom_backend.py [MODEL]
"""

import sys
import time
from collections import Counter

from kvrelay.backends.loading import load_backend
from kvrelay.runner import Chat, GenerationConfig, Message, TextLLMRunner


class TimedBackend:
    """The Backend protocol's four members. This one leaves the arithmetic to the bundle's own."""

    def __init__(self, bundle, threads, seconds):
        self._inner = load_backend(bundle, threads)
        self._seconds = seconds
        self.numerics = self._inner.numerics
        self.parallel_for = self._inner.parallel_for
        self.table = self._inner.table

    def piece(self, name):
        run = self._inner.piece(name)

        def timed(*rows):
            started = time.perf_counter()
            outputs = run(*rows)
            self._seconds[name] += time.perf_counter() - started
            return outputs

        return timed


class ChatRunner(TextLLMRunner):
    """Takes each string as the user's next message."""

    messages = ()

    def generate(self, inputs=(), config=None, token_callback=None, stats_callback=None):
        messages = (*self.messages, Message("user", (inputs,)))
        answer = super().generate(Chat(messages), config, token_callback, stats_callback)
        if not (config and config.warming):
            self.messages = (*messages, Message("assistant", (answer.text,)))
        return answer

    def reset(self):
        super().reset()
        self.messages = ()


def main(model="HuggingFaceTB/SmolLM2-135M-Instruct"):
    seconds = Counter()
    runner = ChatRunner(
        model, backend=lambda bundle, threads: TimedBackend(bundle, threads, seconds)
    )
    config = GenerationConfig(temperature=0, max_new_tokens=32)
    for question in "What is the capital of France?", "And of Italy?":
        print(f"> {question}\n{runner.generate(question, config).text}")
    for name, spent in seconds.most_common(3):
        print(f"{name}: {1000 * spent:.1f} ms")


if __name__ == "__main__":
    main(*sys.argv[1:])
