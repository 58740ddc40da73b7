"""The sampling options that are numbers, which every API takes under the same names."""

from typing import Any

from pydantic import create_model

from kvrelay.core.sampling import NUMBER_OPTIONS, fresh_seed, numbers_of
from kvrelay.gateway.http.fields import Fields

_NUMBERS: dict[str, Any] = {each.name: (each.type, each.default) for each in NUMBER_OPTIONS}
_NumberFields: Any = create_model("_NumberFields", __base__=Fields, **_NUMBERS)


class SamplingFields(_NumberFields):  # type: ignore[misc]
    def _numbers(self) -> dict[str, Any]:
        numbers = numbers_of(self)
        if self.top_k == -1:  # other servers' way to write "all"
            numbers["top_k"] = 0
        if self.seed in (None, -1):  # drawn here: all answers share it, and a stream opens with it
            numbers["seed"] = fresh_seed()
        elif -(2**63) <= self.seed < 0:  # OpenAI's seeds are signed
            numbers["seed"] += 2**64
        return numbers
