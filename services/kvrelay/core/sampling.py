"""How tokens are chosen, and the shape that an answer can be held to."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from kvrelay.core import limits
from kvrelay.core.errors import InvalidRequestError, shorten


@dataclass(frozen=True)
class Sampling:
    """Sampler settings. An instance is always in range; `seed` is None until it is resolved."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    choice_index: int = 0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # Each test says what is allowed, so that NaN fails all of them.
        self._require("temperature", 0 <= self.temperature < math.inf, "finite and at least 0")
        self._require("top_k", self.top_k >= 0, "at least 0")
        self._require("top_p", 0 < self.top_p <= 1, "above 0 and at most 1")
        self._require("min_p", 0 <= self.min_p <= 1, "from 0 to 1")
        self._require("seed", self.seed is None or 0 <= self.seed < 2**64, "from 0 to 2^64 - 1")
        self._require("choice_index", 0 <= self.choice_index < 2**32, "from 0 to 2^32 - 1")
        self._require("repetition_penalty", 0.01 <= self.repetition_penalty <= 100, "0.01 to 100")
        self._require("presence_penalty", -2 <= self.presence_penalty <= 2, "from -2 to 2")
        self._require("frequency_penalty", -2 <= self.frequency_penalty <= 2, "from -2 to 2")
        self._check_logit_bias()

    def _require(self, name: str, holds: bool, allowed: str) -> None:
        if not holds:
            value = shorten(getattr(self, name))
            raise InvalidRequestError(f"{name} must be {allowed}, not {value}")

    def _check_logit_bias(self) -> None:
        if len(self.logit_bias) > limits.MAX_LOGIT_BIASES:
            raise InvalidRequestError(
                f"logit_bias has {len(self.logit_bias)} entries; "
                f"the limit is {limits.MAX_LOGIT_BIASES}"
            )
        for token, bias in self.logit_bias.items():
            if not -100 <= bias <= 100:
                raise InvalidRequestError(
                    f"logit_bias of token {shorten(token)} must be from -100 to 100, "
                    f"not {shorten(bias)}"
                )


@dataclass(frozen=True)
class Constraint:
    """A shape for the answer: one schema as JSON text, one regex, or the options to choose from."""

    kind: Literal["json_schema", "regex", "choices"]
    values: tuple[str, ...]
