"""The fields that OpenAI's endpoints share, with the extensions of vLLM and llama.cpp."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AliasChoices, BeforeValidator, Field, model_validator

from kvrelay.core import limits
from kvrelay.core.errors import InvalidRequestError, shorten
from kvrelay.core.request import Request, SharedPrompt
from kvrelay.core.sampling import DEFAULTABLE, Constraint, ConstraintKind, Sampling, int_if_whole
from kvrelay.core.validation import check_limit
from kvrelay.gateway.http.encoding import json_text
from kvrelay.gateway.http.errors import BadFieldError
from kvrelay.gateway.http.fields import Fields, OffValues, SamplingFields, agreed, string_as
from kvrelay.prompt.prompter import Input

# Fields that cannot change an answer, whatever they hold.
_IGNORED_FIELDS = frozenset(
    {
        # Labels and bookkeeping.
        *("metadata", "request_id", "safety_identifier", "session_id", "store", "user"),
        # Scheduling, caches and speed.
        *("backend_sampling", "guided_decoding_backend", "id_slot", "n_cache_reuse"),
        *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
        *("speculative.n_max", "speculative.n_min", "speculative.p_min", "speculative.type"),
        # The pace of a stream, and figures about the server's work.
        *("return_progress", "sse_ping_interval", "stream_interval", "timings_per_token"),
        "verbose",
        # Settings of a feature that is itself refused unless it is off.
        *("adaptive_decay", "dynatemp_exponent", "mirostat_eta", "mirostat_tau", "xtc_threshold"),
        *("dry_allowed_length", "dry_base", "dry_penalty_last_n", "dry_sequence_breakers"),
        *("early_stopping", "length_penalty", "spaces_between_special_tokens", "truncation_side"),
        # Settings of what never happens here: a shift of the context, experts, a render route.
        *("n_discard", "n_keep", "routed_experts_prompt_start"),
        *("return_mm_kwargs", "return_token_offsets"),
    }
)

_OFF_VALUES: OffValues = {
    "echo": (False,),
    # vLLM
    "bad_words": ([],),
    "include_stop_str_in_output": (False,),
    "logits_processors": ([],),
    "return_prompt_text": (False,),
    "return_token_ids": (False,),
    "return_tokens_as_token_ids": (False,),
    "skip_special_tokens": (True,),
    "thinking_token_budget": (-1,),
    "use_beam_search": (False,),
    "vllm_xargs": ({},),
    "watermarking": (False,),
    # llama.cpp
    "adaptive_target": (-1,),
    "dry_multiplier": (0,),
    "dynatemp_range": (0,),
    "grammar": ("",),
    "grammar_lazy": (False,),
    "grammar_triggers": ([],),
    "lora": ([],),
    "min_keep": (0, 1),
    "mirostat": (0,),
    "n_indent": (0,),
    "n_probs": (0,),
    "penalize_nl": (True,),
    "post_sampling_probs": (False,),
    "preserved_tokens": ([],),
    "reasoning_budget_tokens": (-1,),
    "reasoning_control": (False,),
    "response_fields": ([],),
    "return_tokens": (False,),
    "t_max_predict_ms": (-1, 0),
    "tfs_z": (1,),
    "top_n_sigma": (-1, 0),
    "typical_p": (1,),
    "xtc_probability": (0,),
}

_UNSUPPORTED_FIELDS = frozenset(
    {
        *("allowed_token_ids", "logprob_token_ids", "repetition_detection"),
        *("guided_grammar", "guided_whitespace_pattern", "structural_tag"),
        *("ec_transfer_params", "kv_transfer_params", "samplers", "truncate_prompt_tokens"),
    }
)


ANY_OBJECT = {"type": "object"}
_LABELS = frozenset({"name", "description", "strict"})

# A field that may give a constraint: its name, the constraint's kind, and its value or None.
ConstraintField = tuple[str, ConstraintKind, Any]


class NamedSchema(Fields):
    ignored_fields = _LABELS

    definition: dict[str, Any] | None = Field(None, alias="schema")


class ResponseFormat(Fields):
    ignored_fields = _LABELS

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None
    # Where llama.cpp has it, with either of the JSON types.
    definition: dict[str, Any] | None = Field(default=None, alias="schema")

    def asked(self) -> Iterator[ConstraintField]:
        name = "response_format"
        if self.type == "json_schema" and self.json_schema is None and self.definition is None:
            raise BadFieldError(name, f"{name} needs a json_schema")
        if self.type != "json_schema" and self.json_schema is not None:
            raise BadFieldError(name, f"{name} has a json_schema, so it needs that type")
        if self.type == "text" and self.definition is not None:
            raise BadFieldError(name, f"{name} has a schema, so it needs the type json_object")
        given = self.definition, self.json_schema and self.json_schema.definition
        if self.type != "text":
            for schema in [each for each in given if each is not None] or [ANY_OBJECT]:
                yield name, "json_schema", schema


class StructuredOutputs(Fields):
    # Free whitespace is never allowed here, and there is one backend.
    ignored_fields = frozenset({"disable_any_whitespace", "disable_fallback"})
    off_values: ClassVar[OffValues] = {"disable_additional_properties": (False,)}
    unsupported_fields = frozenset({"grammar", "structural_tag", "whitespace_pattern"})

    definition: Any = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Annotated[list[str], Field(fail_fast=True)] | None = None

    def asked(self) -> Iterator[ConstraintField]:
        yield "structured_outputs.json", "json_schema", self.definition
        yield "structured_outputs.regex", "regex", self.regex
        yield "structured_outputs.choice", "choices", self.choice
        if self.json_object:
            yield "structured_outputs.json_object", "json_schema", ANY_OBJECT


class ConstraintFields(Fields):
    """The fields in which OpenAI, vLLM and llama.cpp ask for structured output."""

    response_format: ResponseFormat = ResponseFormat()
    structured_outputs: StructuredOutputs = StructuredOutputs()
    json_schema: Any = None
    guided_json: Any = None
    regex: str | None = Field(None, validation_alias=AliasChoices("regex", "guided_regex"))
    choices: list[str] | None = Field(
        None, fail_fast=True, validation_alias=AliasChoices("choices", "guided_choice")
    )

    def _constraint(self) -> Constraint | None:
        """The constraint. A client written for several servers may give it in several fields."""
        asked = [each for each in self._asked() if each[2] is not None]
        if any(_narrows_any_object(value) for *_, value in asked):
            asked = [each for each in asked if each[2] != ANY_OBJECT]
        names = {_constraint(*each): each[0] for each in asked}
        if len(names) > 1:
            raise InvalidRequestError(
                f"{' and '.join(names.values())} ask for different shapes; give only one"
            )
        return next(iter(names), None)

    def _asked(self) -> Iterator[ConstraintField]:
        yield from self.response_format.asked()
        yield from self.structured_outputs.asked()
        yield "json_schema", "json_schema", self.json_schema
        yield "guided_json", "json_schema", self.guided_json
        yield "regex", "regex", self.regex
        yield "choices", "choices", self.choices


def _narrows_any_object(schema: Any) -> bool:
    return isinstance(schema, dict) and schema.get("type") == "object" and len(schema) > 1


def _constraint(name: str, kind: ConstraintKind, value: Any) -> Constraint:
    if kind == "choices":
        return Constraint(kind, tuple(value))
    if isinstance(value, str):
        return Constraint(kind, (value,))
    if not isinstance(value, dict):
        raise BadFieldError(name, f"{name} must be a JSON Schema, as an object or as text")
    return Constraint(kind, (json_text(value, "the schema"),))


TokenId = Annotated[int, BeforeValidator(int_if_whole)]
StopStrings = Annotated[
    list[str],
    Field(max_length=limits.MAX_STOP_STRINGS),
    string_as(lambda text: [text]),
]
StopTokenIds = Annotated[list[TokenId], Field(max_length=limits.MAX_STOP_TOKEN_IDS)]

_TOKEN_ID = re.compile(r"(\d{1,10})(\.0+)?")


def _biases_by_token(biases: Any) -> Any:
    """Accept llama.cpp's pairs, and check the size, for which Pydantic would copy the object."""
    if isinstance(biases, dict | list):
        check_limit("logit_bias", len(biases), "entries", limits.MAX_LOGIT_BIASES)
    if not isinstance(biases, list):
        return biases
    pairs = (each for each in biases if isinstance(each, list) and len(each) == 2)
    by_token = {str(token): bias for token, bias in pairs if type(token) in (int, float)}
    if len(by_token) < len(biases):
        raise ValueError("as a list, logit_bias takes [token id, bias] pairs, one for each token")
    return by_token


class StreamOptions(Fields):
    ignored_fields = frozenset(
        {"include_obfuscation", "continuous_usage_stats", "reasoning_summary_delivery"}
    )

    include_usage: bool = False


class PromptLogprobs(Fields):
    """vLLM's way to score a prompt: the number of alternatives to give for each of its tokens."""

    stream: bool = False
    prompt_logprobs: int | None = Field(None, ge=0, le=limits.MAX_TOP_LOGPROBS)

    @model_validator(mode="after")
    def _needs_a_whole_response(self) -> Self:
        if self.stream and self.prompt_logprobs is not None:
            raise ValueError("prompt_logprobs cannot be streamed; leave out stream")
        return self


class Options(SamplingFields, ConstraintFields):
    """The shared fields. Only types are checked here: the core checks ranges, as for gRPC."""

    ignored_fields: ClassVar[frozenset[str]] = _IGNORED_FIELDS
    off_values: ClassVar[OffValues] = _OFF_VALUES
    unsupported_fields: ClassVar[frozenset[str]] = _UNSUPPORTED_FIELDS
    max_tokens_names: ClassVar[Sequence[str]] = ("max_tokens", "max_completion_tokens", "n_predict")

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(1, ge=1, validation_alias=AliasChoices("n", "n_cmpl"))
    best_of: int = 1
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    n_predict: int | None = None
    stop: StopStrings = Field(default_factory=list)
    stop_token_ids: StopTokenIds = Field(default_factory=list)
    ignore_eos: bool = False
    cache_salt: str = ""
    cache_prompt: bool = True
    repeat_penalty: float | None = None
    repeat_last_n: int | None = Field(None, ge=-1)
    logit_bias: Annotated[dict[str, Any], BeforeValidator(_biases_by_token)] = Field(
        default_factory=dict
    )

    def _check_answer_count(self, prompts: int) -> None:
        if prompts * self.n > limits.MAX_HTTP_ANSWERS:
            raise BadFieldError(
                "n" if prompts <= limits.MAX_HTTP_ANSWERS else "prompt",
                f"n is {shorten(self.n)} for {prompts} prompt(s); "
                f"the limit is {limits.MAX_HTTP_ANSWERS} answers a request",
            )
        if self.best_of not in (1, self.n):
            raise BadFieldError("best_of", "best_of is not supported, unless it is 1 or equals n")

    def _requests(
        self, inputs: Sequence[Input], logprobs: int | None, default_max_tokens: int | None = None
    ) -> list[Request]:
        """`n` requests for each input, in the order of the response's choices, under one seed."""
        common = Request(
            (),
            self._sampling(),
            max_tokens=self._max_tokens(default_max_tokens),
            stop=tuple(filter(None, self.stop)),  # a form's empty box means no stop string
            ignore_eos=self.ignore_eos,
            logprobs=logprobs,
            constraint=self._constraint(),
            cache_salt=self.cache_salt,
            stop_token_ids=tuple(self.stop_token_ids),
            cache_prompt=self.cache_prompt,
            unset=self._unset(),
            receipt=self.receipt,
        )
        firsts = [replace(common, input=each, shared_prompt=SharedPrompt()) for each in inputs]
        samplings = [common.sampling.for_choice(index) for index in range(self.n)]
        return [replace(first, sampling=sampling) for first in firsts for sampling in samplings]

    def _max_tokens(self, default: int | None) -> int | None:
        most = agreed({name: getattr(self, name) for name in self.max_tokens_names}, default)
        return None if most == -1 else most  # llama.cpp's "no limit"

    def _sampling(self) -> Sampling:
        numbers = self._numbers() | self._llama_cpp_penalties()
        return Sampling(**numbers, logit_bias=dict(map(_bias, self.logit_bias.items())))

    def _unset(self) -> frozenset[str]:
        unset = DEFAULTABLE.difference(self.model_fields_set)
        if self.repeat_penalty is not None or self.repeat_last_n == 0:
            return unset - {"repetition_penalty"}
        return unset

    def _llama_cpp_penalties(self) -> dict[str, Any]:
        """Map llama.cpp's penalties. Its `repeat_last_n` is -1 for all tokens and 0 for none."""
        if self.repeat_last_n == 0:
            return {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}
        window = None if self.repeat_last_n is None else max(self.repeat_last_n, 0)
        theirs: dict[str, dict[str, Any]] = {
            "repetition_penalty": {"repeat_penalty": self.repeat_penalty},
            "penalty_window": {"repeat_last_n": window},
        }
        given = self.model_dump(include=theirs.keys() & self.model_fields_set)
        return {
            name: agreed({name: given.get(name), **other}, getattr(self, name))
            for name, other in theirs.items()
        }


def _bias(entry: tuple[str, Any]) -> tuple[int, float]:
    token, bias = entry
    if bias is False:  # llama.cpp's ban
        bias = -100
    if not ((found := _TOKEN_ID.fullmatch(token)) and type(bias) in (int, float)):
        raise BadFieldError(
            "logit_bias",
            f"logit_bias maps token ids to numbers; its entry {shorten(token)} does not",
        )
    return int(found[1]), bias
