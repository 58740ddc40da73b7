"""The many fields in which OpenAI and other servers switch reasoning, bound it and hide it."""

from dataclasses import replace
from typing import Annotated, ClassVar, Literal, get_args

from pydantic import AfterValidator, AliasChoices, Field

from kvrelay.core.errors import shorten
from kvrelay.core.request import Effort, Request
from kvrelay.gateway.http.errors import BadFieldError
from kvrelay.gateway.http.fields import Fields, SwitchedOff, agreed
from kvrelay.output.events import Delta

# Ours, vLLM's, and llama.cpp's two.
BUDGET_NAMES = (
    "reasoning_budget",
    "thinking_token_budget",
    "reasoning_budget_tokens",
    "thinking_budget_tokens",
)


class Unshown(Request):
    """A request whose thought is generated and counted as ever, but left out of the reply."""


def shown(delta: Delta, request: Request) -> Delta:
    return delta._replace(reasoning="") if isinstance(request, Unshown) else delta


def _known_effort(effort: str) -> str:
    if effort not in get_args(Effort):
        efforts = ", ".join(get_args(Effort))
        raise ValueError(f"the reasoning effort must be one of {efforts}; got {shorten(effort)}")
    return effort


_Effort = Annotated[str, AfterValidator(_known_effort)]


class Reasoning(Fields):
    """That of the Responses API, with OpenRouter's additions."""

    # A thought is given whole, and the template decides which old ones the model sees.
    harmless = frozenset({"context", "generate_summary", "summary"})
    switched_off: ClassVar[SwitchedOff] = {"mode": ("standard",)}

    effort: _Effort | None = None
    enabled: bool | None = None
    max_tokens: int | None = Field(default=None, ge=-1)
    exclude: bool = False


class Thinking(Fields):
    """DeepSeek's switch."""

    type: Literal["enabled", "disabled"] | None = None
    budget_tokens: int | None = Field(default=None, ge=-1)


class ReasoningFields(Fields):
    reasoning: Reasoning = Reasoning()
    thinking: Thinking = Thinking()
    reasoning_effort: _Effort | None = None
    reasoning_budget: int | None = Field(None, ge=-1, validation_alias=AliasChoices(*BUDGET_NAMES))
    reasoning_format: Literal["auto", "deepseek", "none"] = "auto"
    include_reasoning: bool = True

    def _effort(self) -> Effort | None:
        named = {
            "reasoning_effort": self.reasoning_effort,
            "reasoning.effort": self.reasoning.effort,
        }
        effort: Effort | None = agreed(named, None)
        switches = {
            **{name: value and value != "none" for name, value in named.items()},
            "reasoning.enabled": self.reasoning.enabled,
            "thinking.type": self.thinking.type and self.thinking.type == "enabled",
        }
        # At OpenRouter, to give a budget is to switch reasoning on.
        on = agreed(switches, True if self.reasoning.max_tokens else None)
        if effort or on is None:
            return effort
        return "medium" if on else "none"

    def _budget(self) -> int | None:
        named = {
            "reasoning_budget": self.reasoning_budget,
            "reasoning.max_tokens": self.reasoning.max_tokens,
            "thinking.budget_tokens": self.thinking.budget_tokens,
        }
        budget: int | None = agreed(named, None)
        return None if budget == -1 else budget

    def _with_reasoning(self, request: Request) -> Request:
        inline = self.reasoning_format == "none"
        request = replace(request, reasoning_budget=self._budget(), inline_reasoning=inline)
        if self.include_reasoning and not self.reasoning.exclude:
            return request
        if inline:
            raise BadFieldError(
                "reasoning_format",
                "reasoning_format none leaves a thought in the text, so it cannot be left out too",
            )
        return Unshown(**vars(request))
