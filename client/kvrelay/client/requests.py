"""Turns a prompt and keyword options into the messages that the gateway takes."""

import json
import numbers
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal, TypedDict, TypeVar, cast

from google.protobuf.message import Message as ProtoMessage

from kvrelay.client.errors import InvalidRequestError
from kvrelay.client.messages import (
    ImageSource,
    Message,
    MessageSource,
    ToolChoice,
    ToolMode,
    ToolSource,
    as_image,
    as_message,
    as_tool,
    checked_text,
    json_text,
)
from kvrelay.v1 import inference_pb2 as pb

Prompt = str | Sequence[MessageSource] | Sequence[int]
Texts = str | Iterable[str] | Iterable[int] | Iterable[Iterable[int]]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

_UINT32_MAX = 2**32 - 1
# These can be iterated, but bytes would pass for token ids, and a dict's keys for its texts.
_NOT_LISTS = (str, bytes, bytearray, Mapping)
_Proto = TypeVar("_Proto", bound=ProtoMessage)


class PromptOptions(TypedDict, total=False):
    """How a prompt becomes a conversation, and is rendered. `raw` skips the chat template."""

    system: str | None
    images: ImageSource | Sequence[ImageSource] | None
    raw: bool
    continue_final_message: bool
    chat_template_kwargs: str | Mapping[str, Any] | None
    tools: Sequence[ToolSource] | None
    reasoning_effort: Effort | None


class TokenizeOptions(PromptOptions, total=False):
    """`model` is a name or an alias. None means the client's default."""

    model: str | None


class ComputeOptions(TokenizeOptions, total=False):
    """With a `priority` above 0, the call takes only capacity that is idle."""

    priority: int | None


class ScoreOptions(ComputeOptions, total=False):
    """The fields of `ScoreRequest`. `start` is the first position to score."""

    top_logprobs: int | None
    start: int | None
    cache_salt: str | None


class ContextOptions(ComputeOptions, total=False):
    """The cluster keeps a context until it has gone unused for `lease_seconds`."""

    cache_salt: str | None
    lease_seconds: int | None


class GenerateOptions(ComputeOptions, total=False):
    """The fields of `GenerateRequest` and its parts, by their names. None means the default."""

    max_tokens: int | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool
    logprobs: int | None
    cache_salt: str | None
    cache_prompt: bool | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None
    choice_index: int | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    penalty_window: int | None
    min_tokens: int | None
    logit_bias: Mapping[int, float] | None
    json_schema: str | Mapping[str, Any] | None
    regex: str | None
    choices: Sequence[str] | None
    tool_choice: ToolMode | ToolChoice | None
    reasoning_budget: int | None
    inline_reasoning: bool | None
    prediction: str | None
    receipt: str | None


def generate_request(
    prompt: Prompt, options: GenerateOptions, *, in_context: bool = False
) -> pb.GenerateRequest:
    given = _given(options, GenerateOptions)
    request = (_with_addition if in_context else _with_input)(pb.GenerateRequest, prompt, options)
    if len(given.keys() & {"json_schema", "regex", "choices"}) > 1:
        raise InvalidRequestError("give only one of json_schema, regex and choices")
    for name, value in given.items():
        if name not in PromptOptions.__annotations__:
            with _errors_naming(name):
                request.MergeFrom(_one_option(name, value))
    return request


def prefill_request(
    prompt: Prompt, options: ComputeOptions, known: type
) -> pb.PrefillContextRequest:
    given = _given(options, known)
    request = _with_addition(pb.PrefillContextRequest, prompt, options)
    _set_fields(request, **{name: given.get(name) for name in ("cache_salt", "model", "priority")})
    with _errors_naming("lease_seconds"):
        request.lease.seconds = _int_if_whole(given.get("lease_seconds", 0))
    return request


def tokenize_request(prompt: Prompt, options: TokenizeOptions) -> pb.TokenizeRequest:
    _given(options, TokenizeOptions)
    return _set_fields(_with_input(pb.TokenizeRequest, prompt, options), model=options.get("model"))


def detokenize_request(
    token_ids: Iterable[int], skip_special_tokens: bool, model: str | None
) -> pb.DetokenizeRequest:
    with _errors_naming("token_ids"):
        request = pb.DetokenizeRequest(token_ids=_token_ids(token_ids))
    return _set_fields(request, skip_special_tokens=bool(skip_special_tokens), model=model)


def model_info_request(model: str | None) -> pb.GetModelInfoRequest:
    return _set_fields(pb.GetModelInfoRequest(), model=model)


def score_request(prompt: Prompt, options: ScoreOptions) -> pb.ScoreRequest:
    given = _given(options, ScoreOptions)
    request = _with_input(pb.ScoreRequest, prompt, options)
    own = given.keys() - PromptOptions.__annotations__.keys()
    return _set_fields(request, **{name: given[name] for name in own})


def embed_request(**fields: Any) -> pb.EmbedRequest:
    """A request that has no texts yet."""
    return _set_fields(pb.EmbedRequest(), **fields)


def rerank_request(query: str, **fields: Any) -> pb.RerankRequest:
    """A request that has no documents yet."""
    return _set_fields(pb.RerankRequest(), query=_string("the query", query), **fields)


def texts_to_embed(texts: Texts) -> list[str] | list[pb.TokenIds]:
    """A string is one text, and so is a flat list of token ids."""
    items = _listed("texts", texts)
    if items and isinstance(items[0], numbers.Integral):
        items = [items]
    if not items or isinstance(items[0], str) or not isinstance(items[0], Iterable):
        return [_string(f"text {index}", item) for index, item in enumerate(items)]
    return [_tokenized(f"text {index}", item) for index, item in enumerate(items)]


def documents_to_rank(documents: str | Iterable[str]) -> list[str]:
    items = _listed("documents", documents)
    return [_string(f"document {index}", item) for index, item in enumerate(items)]


def context_position(id: str, position: int | None) -> pb.ContextPosition:
    with _errors_naming("position"):
        return pb.ContextPosition(id=id, position=_int_if_whole(position))


def _given(options: Mapping[str, Any], known: type) -> dict[str, Any]:
    if unknown := sorted(options.keys() - known.__annotations__.keys()):
        raise TypeError(f"unknown option {unknown[0]!r}; known: {', '.join(known.__annotations__)}")
    return {name: value for name, value in options.items() if value is not None}


def _set_fields(request: _Proto, **fields: Any) -> _Proto:
    """A field that is given as None stays unset."""
    for name, value in fields.items():
        with _errors_naming(name):
            request.MergeFrom(type(request)(**{name: _int_if_whole(value)}))
    return request


def _listed(name: str, values: Any) -> list[Any]:
    if isinstance(values, str):
        return [values]
    if isinstance(values, _NOT_LISTS) or not isinstance(values, Iterable):
        raise InvalidRequestError(f"{name} must be a string or a list, not {type(values).__name__}")
    return list(values)


def _string(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise InvalidRequestError(f"{name} must be a string, not {type(value).__name__}")
    return checked_text(name, value)


def _tokenized(name: str, value: Any) -> pb.TokenIds:
    if isinstance(value, _NOT_LISTS):
        raise InvalidRequestError(
            f"{name} is {type(value).__name__}; give only strings, or only lists of token ids"
        )
    with _errors_naming(name):
        return pb.TokenIds(ids=_token_ids(value))


def _one_option(name: str, value: Any) -> pb.GenerateRequest:
    value = _int_if_whole(value)
    if name == "stop_token_ids":
        value = _token_ids(value)
    if name == "logit_bias":
        value = dict(zip(_token_ids(value), dict(value).values(), strict=True))
    if name in ("max_tokens", "top_k"):
        # Both are upper bounds, so a value too large for the wire means the same as the largest.
        value = min(value, _UINT32_MAX)
    if name in ("stop", "choices") and isinstance(value, str):
        value = [value]
    if name == "json_schema" and not isinstance(value, str):
        value = json.dumps(value)
    if name == "choices":
        value = pb.Choices(options=value)
    if name == "tool_choice":
        value = (value if isinstance(value, ToolChoice) else ToolChoice(value)).to_proto()
    field = {name: value}
    if name in pb.Constraint.DESCRIPTOR.fields_by_name:
        return pb.GenerateRequest(constraint=pb.Constraint(**field))
    if name in pb.SamplingParams.DESCRIPTOR.fields_by_name:
        return pb.GenerateRequest(sampling=pb.SamplingParams(**field))
    return pb.GenerateRequest(**field)


def _with_addition(build: Callable[..., _Proto], prompt: Prompt, options: PromptOptions) -> _Proto:
    """Like `_with_input`, for a context: the prompt may be empty, or raw text after images."""
    images = _images(options)
    if isinstance(prompt, str) and options.get("raw") and images:
        _with_input(build, prompt, {**options, "images": None})  # raises for options that clash
        parts = Message("user", [*map(as_image, images), prompt]).to_proto().parts
        return build(parts=pb.RawParts(parts=parts))
    is_nothing = isinstance(prompt, str) and not (prompt or images or options.get("raw"))
    return _with_input(build, [] if is_nothing else prompt, options)


def _with_input(build: Callable[..., _Proto], prompt: Prompt, options: PromptOptions) -> _Proto:
    system, images = options.get("system"), _images(options)
    opening = [] if system is None else [Message("system", system)]
    if isinstance(prompt, str) and not options.get("raw"):
        question = Message("user", [*map(as_image, images), prompt])
        return build(chat=_chat([*opening, question], options))
    if images:
        raise InvalidRequestError("images go with a templated string prompt, or inside a Message")
    if not isinstance(prompt, str) and all(isinstance(item, Message | Mapping) for item in prompt):
        if options.get("raw"):
            raise InvalidRequestError("raw takes a string, not messages")
        return build(chat=_chat([*opening, *cast("Sequence[MessageSource]", prompt)], options))
    if opening:
        raise InvalidRequestError("system needs the chat template, which this prompt skips")
    for name in "continue_final_message", "chat_template_kwargs", "tools", "reasoning_effort":
        if options.get(name):
            raise InvalidRequestError(f"{name} needs the chat template, which this prompt skips")
    if isinstance(prompt, str):
        return build(text=checked_text("the prompt", prompt))
    with _errors_naming("the prompt (a string, Message objects or token ids)"):
        return build(token_ids=pb.TokenIds(ids=_token_ids(prompt)))


def _token_ids(values: Iterable[Any]) -> list[int]:
    return [operator.index(_int_if_whole(value)) for value in values]


def _int_if_whole(value: Any) -> Any:
    """Options that were read from a file or worked out often have 4.0 for 4."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _images(options: PromptOptions) -> Sequence[ImageSource]:
    images = options.get("images")
    if images is None:
        return ()
    many = isinstance(images, Sequence) and not isinstance(images, str | bytes | bytearray)
    return cast("Sequence[ImageSource]", images if many else [images])


def _chat(messages: Sequence[MessageSource], options: PromptOptions) -> pb.Chat:
    chat = pb.Chat()
    for number, message in enumerate(messages, 1):
        with _errors_naming(f"message {number}"):
            chat.messages.append(as_message(message).to_proto())
    with _errors_naming("tools"):
        chat.tools.extend([as_tool(tool).to_proto() for tool in options.get("tools") or ()])
    with _errors_naming("reasoning_effort"):
        chat.reasoning_effort = options.get("reasoning_effort") or ""
    with _errors_naming("continue_final_message"):
        chat.continue_final_message = options.get("continue_final_message") or False
    if variables := options.get("chat_template_kwargs"):
        with _errors_naming("chat_template_kwargs"):
            chat.chat_template_kwargs = json_text(variables)
    return chat


@contextmanager
def _errors_naming(name: str) -> Iterator[None]:
    """Name the option in an error, since protobuf does not say which field a bad value was for."""
    try:
        yield
    except InvalidRequestError:
        raise
    except KeyError as error:
        raise InvalidRequestError(f"{name} is not valid: {error} is missing") from error
    except (TypeError, ValueError, OverflowError, AttributeError) as error:
        raise InvalidRequestError(f"{name} is not valid: {error!s:.120}") from error
