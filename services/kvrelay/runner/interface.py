"""What every runner does, whatever its model and backend."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from kvrelay.core.job import Logprobs
from kvrelay.core.request import Chat, Image
from kvrelay.runner.config import GenerationConfig
from kvrelay.runner.stats import Stats

Input = str | Image | int | Sequence[int]
# Text, images and token ids follow what came before. A Chat is the whole conversation.
Inputs = Input | Sequence[Input] | Chat
TokenCallback = Callable[[str], object]
StatsCallback = Callable[[Stats], object]


@dataclass(frozen=True)
class Generation:
    """One answer. `token_ids` include a final EOS, and `text` has neither that nor the echo."""

    text: str
    token_ids: tuple[int, ...]
    finish_reason: Literal["stop", "length", "cancelled"]
    seed: int
    stats: Stats
    logprobs: tuple[Logprobs, ...] = ()


class Runner(ABC):
    """One conversation with one model. Only `stop` may be called while another call is running."""

    @abstractmethod
    def is_loaded(self) -> bool: ...

    @abstractmethod
    def load(self) -> None:
        """Load the model, unless it is loaded. `generate` and `prefill` do this on demand."""

    @abstractmethod
    def generate(
        self,
        inputs: Inputs = (),
        config: GenerationConfig | None = None,
        token_callback: TokenCallback | None = None,
        stats_callback: StatsCallback | None = None,
    ) -> Generation:
        """Add the inputs and answer them. With none, continue from the position."""

    @abstractmethod
    def prefill(self, inputs: Inputs, config: GenerationConfig | None = None) -> int:
        """Add the inputs and compute their KV. Returns the new position."""

    @abstractmethod
    def stop(self) -> None:
        """Make the call that is running return soon. Safe from any thread and from a callback."""

    @abstractmethod
    def reset(self) -> None:
        """Go back to position 0."""

    def warmup(self, inputs: Inputs = "Hello", max_new_tokens: int = 2) -> None:
        """Load and run the model once, so that the next call is not the one to pay for that."""
        self.generate(inputs, GenerationConfig(warming=True, max_new_tokens=max_new_tokens))
