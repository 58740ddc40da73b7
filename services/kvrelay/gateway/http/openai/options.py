"""The fields that both completion endpoints take, and the core requests that they stand for."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AliasChoices, BeforeValidator, Field, create_model

from kvrelay.core import limits
from kvrelay.core.errors import InvalidRequestError, shorten
from kvrelay.core.request import Chat, Request
from kvrelay.core.sampling import NUMBER_OPTIONS, Constraint, Sampling, fresh_seed, numbers_of
from kvrelay.gateway.http.errors import BadFieldError
from kvrelay.gateway.http.fields import Fields
from kvrelay.prompt.checks import check_limit

Input = Chat | str | tuple[int, ...]
StopStrings = Annotated[
    list[str],
    Field(max_length=limits.MAX_STOP_STRINGS),
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
]


def _count_biases(biases: Any) -> Any:
    """Pydantic's own max_length would copy the whole object before it counts."""
    if isinstance(biases, dict):
        check_limit("logit_bias", len(biases), "entries", limits.MAX_LOGIT_BIASES)
    return biases


class StreamOptions(Fields):
    harmless = frozenset({"include_obfuscation", "continuous_usage_stats"})

    include_usage: bool = False


class NamedSchema(Fields):
    harmless = frozenset({"name", "description", "strict"})

    definition: dict[str, Any] = Field(alias="schema")


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None

    def constraint(self) -> Constraint | None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise BadFieldError(
                "response_format",
                "response_format needs the type json_schema and a json_schema together",
            )
        if self.type == "text":
            return None
        schema = self.json_schema.definition if self.json_schema else {"type": "object"}
        try:
            text = json.dumps(schema, ensure_ascii=False, separators=(",", ":"))
        except RecursionError:
            raise BadFieldError("response_format", "the schema is nested too deeply") from None
        return Constraint("json_schema", (text,))


_NUMBERS: dict[str, Any] = {each.name: (each.type, each.default) for each in NUMBER_OPTIONS}
_SamplingFields: Any = create_model("_SamplingFields", __base__=Fields, **_NUMBERS)


class Options(_SamplingFields):  # type: ignore[misc]
    """Only types are checked here. Ranges are checked where gRPC requests have theirs checked."""

    harmless = frozenset({"model", "user"})
    switched_off: ClassVar[Mapping[str, tuple[object, ...]]] = {
        "best_of": (1,),
        "echo": (False,),
        "min_tokens": (0,),
        "skip_special_tokens": (True,),
        "stop_token_ids": ([],),
    }

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(1, ge=1)
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    stop: StopStrings = Field(default_factory=list)
    ignore_eos: bool = False
    cache_salt: str = ""
    logit_bias: Annotated[dict[str, Any], BeforeValidator(_count_biases)] = Field(
        default_factory=dict
    )
    response_format: ResponseFormat = ResponseFormat()
    regex: str | None = Field(None, validation_alias=AliasChoices("regex", "guided_regex"))
    choices: list[str] | None = Field(
        None, fail_fast=True, validation_alias=AliasChoices("choices", "guided_choice")
    )

    def _requests(
        self, inputs: Sequence[Input], logprobs: int | None, default_max_tokens: int | None = None
    ) -> list[Request]:
        """`n` requests for each input, in the order of the response's choices, under one seed."""
        if len(inputs) * self.n > limits.MAX_HTTP_ANSWERS:
            raise BadFieldError(
                "n",
                f"n is {shorten(self.n)} for {len(inputs)} prompt(s); "
                f"the limit is {limits.MAX_HTTP_ANSWERS} answers a request",
            )
        sampling, constraint = self._sampling(), self._constraint()
        return [
            Request(
                prompt,
                replace(sampling, choice_index=index),
                max_tokens=self._max_tokens(default_max_tokens),
                stop=tuple(self.stop),
                ignore_eos=self.ignore_eos,
                logprobs=logprobs,
                constraint=constraint,
                cache_salt=self.cache_salt,
            )
            for prompt in inputs
            for index in range(self.n)
        ]

    def _max_tokens(self, default: int | None) -> int | None:
        given = {self.max_tokens, self.max_completion_tokens} - {None}
        if len(given) > 1:
            raise BadFieldError("max_tokens", "max_tokens and max_completion_tokens disagree")
        return given.pop() if given else default

    def _sampling(self) -> Sampling:
        numbers = numbers_of(self)
        if self.top_k == -1:  # other servers' way to write "all"
            numbers["top_k"] = 0
        if self.seed is None:  # drawn here, since all the answers to one request share it
            numbers["seed"] = fresh_seed()
        elif -(2**63) <= self.seed < 0:  # OpenAI's seeds are signed
            numbers["seed"] += 2**64
        return Sampling(**numbers, logit_bias=dict(map(_bias, self.logit_bias.items())))

    def _constraint(self) -> Constraint | None:
        given = [constraint] if (constraint := self.response_format.constraint()) else []
        if self.regex is not None:
            given.append(Constraint("regex", (self.regex,)))
        if self.choices is not None:
            given.append(Constraint("choices", tuple(self.choices)))
        if len(given) > 1:
            raise InvalidRequestError("give only one of response_format, regex and choices")
        return given[0] if given else None


def _bias(entry: tuple[str, Any]) -> tuple[int, float]:
    token, bias = entry
    if not (token.isdecimal() and len(token) <= 10 and type(bias) in (int, float)):
        raise BadFieldError(
            "logit_bias",
            f"logit_bias maps token ids to numbers; its entry {shorten(token)} does not",
        )
    return int(token), bias
