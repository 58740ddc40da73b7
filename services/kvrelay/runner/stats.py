"""The counts and times of one generation in a local runner."""

import json
import time
from dataclasses import asdict, dataclass


def now_ms() -> float:
    return time.perf_counter() * 1000


@dataclass
class Stats:
    """Times are milliseconds on a monotonic clock, so only their differences mean anything.

    `num_prompt_tokens` counts the positions that this call's inputs added, images included.
    `start_pos` is the position of the first generated token. If there was none, `first_token_ms`
    is None. `drafted_tokens` are the guesses that speculation checked, and `accepted_tokens` those
    that were right.
    """

    model_load_start_ms: float = 0.0
    model_load_end_ms: float = 0.0
    inference_start_ms: float = 0.0
    prompt_eval_end_ms: float = 0.0
    first_token_ms: float | None = None
    inference_end_ms: float = 0.0
    aggregate_sampling_time_ms: float = 0.0
    num_prompt_tokens: int = 0
    num_generated_tokens: int = 0
    start_pos: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0

    @property
    def load_ms(self) -> float:
        return self.model_load_end_ms - self.model_load_start_ms

    @property
    def prefill_ms(self) -> float:
        return self.prompt_eval_end_ms - self.inference_start_ms

    @property
    def decode_ms(self) -> float:
        """From the first token to the end."""
        return 0.0 if self.first_token_ms is None else self.inference_end_ms - self.first_token_ms

    @property
    def total_ms(self) -> float:
        return self.inference_end_ms - self.inference_start_ms

    @property
    def time_to_first_token_ms(self) -> float | None:
        first = self.first_token_ms
        return None if first is None else first - self.inference_start_ms

    @property
    def prefill_tokens_per_second(self) -> float:
        return _rate(self.num_prompt_tokens, self.prefill_ms)

    @property
    def decode_tokens_per_second(self) -> float:
        """The first token is left out: it costs no pass through the layers."""
        return _rate(self.num_generated_tokens - 1, self.decode_ms)

    def report(self) -> str:
        first = self.time_to_first_token_ms
        return (
            f"load         {self.load_ms:.0f} ms\n"
            f"prefill      {self.num_prompt_tokens} tokens in {self.prefill_ms:.0f} ms "
            f"({self.prefill_tokens_per_second:.1f} tokens/s)\n"
            f"first token  {'none' if first is None else f'after {first:.0f} ms'}\n"
            f"decode       {self.num_generated_tokens} tokens in {self.decode_ms:.0f} ms "
            f"({self.decode_tokens_per_second:.1f} tokens/s)\n"
            f"sampling     {self.aggregate_sampling_time_ms:.1f} ms of {self.total_ms:.0f} ms"
        )

    def to_json(self) -> str:
        """One object with every field, the time to first token and both rates."""
        names = "time_to_first_token_ms", "prefill_tokens_per_second", "decode_tokens_per_second"
        return json.dumps(asdict(self) | {name: getattr(self, name) for name in names})


def _rate(tokens: int, milliseconds: float) -> float:
    return 1000 * tokens / milliseconds if tokens > 0 and milliseconds > 0 else 0.0
