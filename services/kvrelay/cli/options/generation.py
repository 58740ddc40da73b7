"""The flags that describe one answer, shared by `generate`, `run` and `chat`."""

from dataclasses import dataclass, make_dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, CallbackParam, Context, Option

from kvrelay.cli.options.input_files import read_image, read_prompt, read_schema
from kvrelay.core.errors import InvalidRequestError, shorten
from kvrelay.core.request import Chat, Detail, Effort, Image, Message, Request
from kvrelay.core.sampling import (
    DEFAULTABLE,
    NUMBER_OPTIONS,
    Constraint,
    NumberOption,
    Sampling,
    numbers_of,
)
from kvrelay.prompt.chat.variables import parse_variables

PromptArgument = Annotated[
    str, Argument(metavar="PROMPT", help="What to ask. A single - reads standard input.")
]


def _none_unless_given(context: Context, parameter: CallbackParam, value: Any) -> Any:
    source = context.get_parameter_source(parameter.name or "")
    return None if source and source.name == "DEFAULT" else value


def _sampling_flag(option: NumberOption) -> Any:
    if option.name not in DEFAULTABLE:
        return Option(help=option.meaning)
    shown = f"the model's, or {option.default}"
    return Option(help=option.meaning, show_default=shown, callback=_none_unless_given)


_SamplingFlags: Any = make_dataclass(
    "_SamplingFlags",
    [(o.name, Annotated[o.type, _sampling_flag(o)], o.default) for o in NUMBER_OPTIONS],
    frozen=True,
)


@dataclass(frozen=True)
class ConversationOptions(_SamplingFlags):  # type: ignore[misc]
    """The flags that make sense for every turn of a conversation."""

    system: Annotated[str | None, Option(help="A system message.")] = None
    detail: Annotated[Detail, Option(help="How much of an image the model sees.")] = Detail.AUTO
    max_tokens: Annotated[
        int | None, Option(help="The most tokens to generate. Default: the rest of the context.")
    ] = None
    stop: Annotated[
        list[str] | None,
        Option(metavar="TEXT", help="End the answer before this text. Repeatable."),
    ] = None
    stop_token_id: Annotated[
        list[int] | None, Option(metavar="ID", help="End the answer at this token. Repeatable.")
    ] = None
    chat_template_kwargs: Annotated[
        str | None, Option(metavar="JSON", help="Variables for the chat template, as an object.")
    ] = None
    reasoning_effort: Annotated[
        Effort | None,
        Option(
            help="none switches reasoning off, and any other level on.",
            show_default="the template's",
        ),
    ] = None
    reasoning_budget: Annotated[
        int | None, Option(metavar="N", min=0, help="Close a thought after this many tokens.")
    ] = None

    def sampling(self, logit_bias: dict[int, float] | None = None) -> Sampling:
        given = {name: value for name, value in numbers_of(self).items() if value is not None}
        return Sampling(**given, logit_bias=logit_bias or {})

    def unset(self) -> frozenset[str]:
        return frozenset(name for name in DEFAULTABLE if getattr(self, name) is None)

    def chat(self, *turns: Message) -> Chat:
        opening = () if self.system is None else (Message("system", (self.system,)),)
        variables = parse_variables(self.chat_template_kwargs or "")
        effort = self.reasoning_effort
        return Chat((*opening, *turns), chat_template_kwargs=variables, reasoning_effort=effort)


@dataclass(frozen=True)
class GenerationOptions(ConversationOptions):
    """The flags of a single question."""

    image: Annotated[
        list[Path] | None, Option(metavar="FILE", help="A picture to ask about. Repeatable.")
    ] = None
    raw: Annotated[bool, Option("--raw", help="Skip the chat template.")] = False
    ignore_eos: Annotated[
        bool, Option("--ignore-eos", help="Generate past end-of-sequence tokens.")
    ] = False
    logit_bias: Annotated[
        list[str] | None, Option(metavar="ID=BIAS", help="Add to a token's logit. Repeatable.")
    ] = None
    json_schema: Annotated[
        str | None, Option(metavar="JSON|FILE", help="Hold the answer to this JSON Schema.")
    ] = None
    regex: Annotated[str | None, Option(help="Hold the answer to this pattern.")] = None
    choice: Annotated[
        list[str] | None,
        Option(metavar="TEXT", help="Hold the answer to one of these. Repeatable."),
    ] = None
    logprobs: Annotated[
        int | None,
        Option(metavar="N", help="With --json: log probabilities, with N alternatives."),
    ] = None
    as_json: Annotated[
        bool, Option("--json", help="Print one JSON object instead of streaming text.")
    ] = False
    stats: Annotated[
        bool, Option("--stats", help="Print workers, counts and times to standard error.")
    ] = False

    def request(self, prompt: str) -> Request:
        """Read the files and standard input that the flags name, and build the request."""
        if self.logprobs is not None and not self.as_json:
            raise InvalidRequestError("--logprobs are only printed with --json")
        return Request(
            sampling=self.sampling(dict(map(_parse_bias, self.logit_bias or ()))),
            constraint=self._constraint(),
            input=self._input(prompt),
            max_tokens=self.max_tokens,
            stop=tuple(self.stop or ()),
            ignore_eos=self.ignore_eos,
            logprobs=self.logprobs,
            stop_token_ids=tuple(self.stop_token_id or ()),
            unset=self.unset(),
            reasoning_budget=self.reasoning_budget,
        )

    def _input(self, prompt: str) -> Chat | str:
        if self.raw:
            if self.image or self.system is not None:
                raise InvalidRequestError("--image and --system need the chat template: drop --raw")
            if self.chat_template_kwargs:
                raise InvalidRequestError("--chat-template-kwargs needs the template: drop --raw")
            if self.reasoning_effort:
                raise InvalidRequestError("--reasoning-effort needs the template: drop --raw")
            return read_prompt(prompt)
        images = [Image(read_image(path), self.detail) for path in self.image or ()]
        return self.chat(Message("user", (*images, read_prompt(prompt))))

    def _constraint(self) -> Constraint | None:
        given = []
        if self.json_schema is not None:
            given.append(Constraint("json_schema", (read_schema(self.json_schema),)))
        if self.regex is not None:
            given.append(Constraint("regex", (self.regex,)))
        if self.choice:
            given.append(Constraint("choices", tuple(self.choice)))
        if len(given) > 1:
            raise InvalidRequestError("give only one of --json-schema, --regex and --choice")
        return given[0] if given else None


def _parse_bias(pair: str) -> tuple[int, float]:
    token, _, bias = pair.partition("=")
    try:
        return int(token), float(bias)
    except ValueError:
        raise InvalidRequestError(f"--logit-bias takes ID=BIAS, not {shorten(pair)}") from None
