"""Turns a request into a job: checked, templated, tokenized, and with every default resolved."""

import copy
import secrets
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from os.path import commonprefix
from pathlib import Path
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from kvrelay.core import limits
from kvrelay.core.bundle import Bundle
from kvrelay.core.errors import InvalidRequestError, PromptTooLongError
from kvrelay.core.job import (
    ONCE_SALT,
    AnswerStructure,
    Job,
    PlacedImage,
    Prompt,
    Rules,
    Thought,
    TokenRange,
    ToolCallSpec,
    rules_of,
)
from kvrelay.core.prompt_settings import PromptSettings
from kvrelay.core.receipt import short_digest
from kvrelay.core.request import Chat, Image, Infill, Message, Request, SharedPrompt
from kvrelay.core.sampling import Sampling, fresh_seed
from kvrelay.core.sampling_defaults import sampling_defaults
from kvrelay.core.validation import check_length, check_text, require_unicode
from kvrelay.grammar.cache import GrammarCache
from kvrelay.prompt import checks
from kvrelay.prompt.chat.template import ChatTemplate, chat_settings, turn_ends
from kvrelay.prompt.chat.thoughts import ends_in_thought, is_switched_off, text_to_continue
from kvrelay.prompt.chat.variables import check_variables, clock_format, sets_clock, with_clock
from kvrelay.prompt.images.notes import VisionSupport, question_pictures, with_notes
from kvrelay.prompt.images.tiles import Tiler
from kvrelay.prompt.infilling import Infiller
from kvrelay.prompt.tools import callable_tools, check_history, check_tools
from kvrelay.tokenizer.tokenizer import Tokenizer

T = TypeVar("T")
Input = Chat | Infill | str | tuple[int, ...]

_SLICE = 16_384  # characters tokenized at a time, to find out that a text is far too long
_CHARACTERS_A_TOKEN = 8  # more than ordinary text has

_TAIL_TOKENS = 32  # enough for any marker, at one token a letter, and the space after it


class Prompter:
    """Builds one model's prompts and jobs. It loads no weights, and is thread-safe.

    `vision` is false when only the text decoder of a vision model is run. `chat_template` replaces
    the model's own, and an adapter's `settings` those in `folder`.
    """

    def __init__(
        self,
        folder: Path,
        *,
        context: int,
        vocab_size: int,
        vision: bool = True,
        why_no_images: str = "this model takes text only, not images",
        chat_template: str | None = None,
        sampling_defaults: Mapping[str, float] | None = None,
        settings: PromptSettings | None = None,
    ) -> None:
        settings = settings or PromptSettings.read(folder)
        self.context = self._whole_context = context
        self.sampling_defaults = dict(sampling_defaults or {})
        self._why_no_images = why_no_images
        self.vocab_size = vocab_size
        self.tokenizer = Tokenizer.load(folder, settings.tokenizer)
        self.eos_ids = frozenset(self.tokenizer.eos_ids)
        chat = settings.chat
        if chat_template is not None:
            # A base model has no chat settings, and nearly every template reads their variables.
            chat = chat or chat_settings(chat_template, settings.tokenizer, settings.images, {})
            chat = replace(chat, template=chat_template)
            self.eos_ids |= set(turn_ends(self.tokenizer, {}, chat))
        self.grammars = GrammarCache(self.tokenizer, vocab_size)
        self._tiler = Tiler(settings.images) if settings.images and vision else None
        self.accepts_images = self._tiler is not None
        image_token = settings.images.token if settings.images else None
        self._image_id = self.tokenizer.specials[image_token] if image_token else None
        self._video_token = settings.images.video_token if settings.images else ""
        specials, words = self.tokenizer.specials, self.tokenizer.words
        self._template = ChatTemplate(chat, image_token, specials, words) if chat else None
        self.reasons = self._template is not None and self._template.thought is not None
        if self._template and (channels := self._template.channels):
            self.eos_ids -= {specials.get(channels.end)}  # it would end an answer at its reasoning
        tags = self._template.tags if self._template else ()
        self._chat_tokenizer = self.tokenizer.with_tags(tags)
        self._infiller = Infiller.find(self._chat_tokenizer, vocab_size)
        self._chat_adds_bos = chat is not None and chat.adds_bos
        written = chat and (chat.template, sorted(chat.variables.items()), chat.adds_bos)
        self.template_digest = short_digest(written)
        self._clock_format = clock_format(chat.template) if chat else ""
        self._date = ""
        self._shared: WeakKeyDictionary[SharedPrompt, Prompt] = WeakKeyDictionary()
        self._predictions: WeakKeyDictionary[SharedPrompt, tuple[int, ...]] = WeakKeyDictionary()

    @classmethod
    def from_bundle(
        cls,
        bundle: Bundle,
        *,
        chat_template: str | None = None,
        sampling_overrides: Mapping[str, Any] | None = None,
        settings: PromptSettings | None = None,
    ) -> "Prompter":
        text = bundle.config.text
        return cls(
            bundle.prompt_folder,
            context=text.context,
            vocab_size=text.vocab_size,
            vision=bundle.config.vision is not None,
            why_no_images=bundle.config.why_no_images,
            chat_template=chat_template,
            sampling_defaults=sampling_defaults(bundle.generation_config, sampling_overrides),
            settings=settings,
        )

    def within(self, context: int) -> "Prompter":
        """A cheap copy for engines that serve only `context` tokens of the model's context."""
        if context == self.context:
            return self
        bounded = copy.copy(self)
        bounded.context = context
        return bounded

    def date_for(self, input: Input) -> str:
        """The present, as exactly as the template prints it. Empty if `input` does not read it."""
        if isinstance(input, Chat):
            reads_clock = not sets_clock(input.chat_template_kwargs)
        else:
            reads_clock = isinstance(input, Infill)  # which some models take in a turn
        return datetime.now(UTC).strftime(self._clock_format) if reads_clock else ""

    def at(self, date: str) -> "Prompter":
        """A cheap copy whose template reads `date` from the clock. If "", it reads the present."""
        if date == self._date:
            return self
        dated = copy.copy(self)
        dated._date = date
        return dated

    @property
    def spaces_answers(self) -> bool:
        """Whether the chat template puts a space before an answer that is sent back as history."""
        return self._template is not None and self._template.spaces_answers

    @property
    def tool_format(self) -> str:
        return self._template.caps.format.name if self._template else ""

    def rules(self, request: Request) -> list[Rules]:
        """The rules that `resolve` will check, for a caller to check first on another thread."""
        return rules_of(request.constraint, _tool_call_spec(request, self._template))

    def warm(self) -> None:
        """Start the process that reads image headers, so that the first image need not wait."""
        if self._tiler:
            self._tiler.warm()

    def resolve(self, request: Request, prompt: Prompt | None = None) -> Job:
        """Make the job. Raises InvalidRequestError for any fault except damaged pixels in an image.

        If `prompt` is given, it is used in place of the request's input.
        """
        checks.check_options(request, self.vocab_size)
        calls = _tool_call_spec(request, self._template)
        prompt = replace(prompt, tenant=request.tenant) if prompt else self._shared_prompt(request)
        max_tokens = self.max_tokens(request, len(prompt))
        for rules in rules_of(request.constraint, calls):
            self.grammars.check(rules, request.tenant)
        calls = calls and self.grammars.fitted(calls, request.tenant)
        eos_ids = () if request.ignore_eos else self.eos_ids
        thought = _expected_thought(request, prompt, self._template, self.tokenizer)
        return Job(
            prompt,
            _resolved_sampling(request, self.sampling_defaults),
            max_tokens=max_tokens,
            stop_token_ids=frozenset((*eos_ids, *self.stop_ids(request))),
            logprobs=request.logprobs,
            constraint=request.constraint,
            structure=AnswerStructure(thought, calls),
            prediction=_once_per_prompt(self._predictions, request, self._prediction_of)
            if request.prediction
            else (),
        )

    def stop_ids(self, request: Request) -> frozenset[int]:
        """The tokens other than EOS that end the answer, and are no part of its text."""
        ids = frozenset(request.stop_token_ids)
        if isinstance(request.input, Infill) and self._infiller and not request.ignore_eos:
            return ids | self._infiller.end_ids
        return ids

    def fitting_prompt(self, request: Request, prompt: Prompt | None = None) -> Prompt:
        """Build and check the prompt for `resolve`, to refuse it before grammars compile."""
        checks.check_options(request, self.vocab_size)
        prompt = prompt or self._shared_prompt(request)
        self.max_tokens(request, len(prompt))
        return prompt

    def max_tokens(self, request: Request, prompt_length: int) -> int:
        """How long the answer may be. Refuses a prompt that leaves it too little room."""
        room = self.context - prompt_length
        if room < 1:
            raise self._too_long(str(prompt_length))
        most, least = min(request.max_tokens or room, room), request.sampling.min_tokens
        if least > most:
            bound = "the context has room for" if most == room else "max_tokens is"
            could_fit = least < self.context and least <= (request.max_tokens or least)
            error = PromptTooLongError if could_fit else InvalidRequestError
            raise error(f"min_tokens is {least}, but {bound} only {most}")
        return most

    def prompt(
        self,
        input: Input,
        cache_salt: str = "",
        *,
        any_length: bool = False,
        tenant: str | None = None,
    ) -> Prompt:
        """Tokenize the input. The result may exceed the context, but text far past it is refused.

        With `any_length`, which is for counting tokens, only the limit on characters applies. With
        a `tenant`, each picture in the history is test-decoded only the first time that it is sent.
        """
        check_text(cache_salt, "cache_salt", limits.MAX_SALT_CHARACTERS)
        if isinstance(input, Chat):
            return replace(self._chat_prompt(input, any_length, tenant), cache_salt=cache_salt)
        if not input:
            raise InvalidRequestError("the prompt is empty")
        if isinstance(input, Infill):
            input = self._infill_ids(input, any_length)
        elif isinstance(input, str):
            self.check_raw_text(input, any_length=any_length)
            input = tuple(self.tokenizer.encode(input))
        elif len(input) > self.context:
            raise self._too_long(str(len(input)))
        else:
            self.check_no_image_token(input)
        checks.check_token_ids(input, self.vocab_size, "the prompt")
        return Prompt(tuple(input), cache_salt=cache_salt)

    def check_raw_text(self, text: str, *, any_length: bool = False) -> None:
        """Refuse quickly a text that is not Unicode, or far too long to be worth tokenizing."""
        check_length("the prompt", len(text), "characters", limits.MAX_PROMPT_CHARACTERS)
        require_unicode(text, "the prompt")
        if not any_length:
            self._refuse_if_far_too_long(text)

    def check_no_image_token(self, token_ids: Collection[int]) -> None:
        """Refuse an image or video token in raw input: it would have no picture behind it."""
        if self._image_id is not None and self._image_id in token_ids:
            name = self.tokenizer.token_bytes(self._image_id).decode()
            raise InvalidRequestError(
                f"the prompt has the token {name} (id {self._image_id}), which stands for an image "
                "but holds none; send the image itself in its place, in a chat"
            )
        video_id = self.tokenizer.specials.get(self._video_token)
        if video_id is not None and video_id in token_ids:
            raise InvalidRequestError(
                f"the prompt has the token {self._video_token} (id {video_id}), and kvrelay takes "
                "no video; send some of its frames as images, in a chat"
            )

    def place_image(self, image: Image, start: int) -> tuple[tuple[int, ...], PlacedImage]:
        """An image's tokens, with no chat template, for a prompt that has `start` tokens so far."""
        builder = PromptBuilder(self.tokenizer, start)
        placed = builder.add_image(image, self._require_tiler(), "the image")
        return builder.token_ids(), placed

    def _shared_prompt(self, request: Request) -> Prompt:
        return _once_per_prompt(self._shared, request, self._prompt_of)

    def _prediction_of(self, request: Request) -> tuple[int, ...]:
        """Tokenize a predicted output. It is only a draft, so what does not fit is dropped."""
        text = request.prediction[: _CHARACTERS_A_TOKEN * self.context]
        tokens = self.tokenizer.encode_exactly(text.encode(errors="replace").decode())
        return tuple(token for token in tokens[: self.context] if token < self.vocab_size)

    def _prompt_of(self, request: Request) -> Prompt:
        input = request.input
        if request.inline_reasoning and isinstance(input, Chat):
            input = replace(input, inline_reasoning=True)
        prompt = self.prompt(input, request.cache_salt, tenant=request.tenant)
        prompt = replace(prompt, tenant=request.tenant)
        if isinstance(request.input, str):  # `prompt` allows the token, for counting
            self.check_no_image_token(prompt.token_ids)
        return prompt if request.cache_prompt else unshared(prompt)

    def _infill_ids(self, infill: Infill, any_length: bool) -> tuple[int, ...]:
        if self._infiller is None:
            raise InvalidRequestError(
                "suffix needs a model with tokens for filling in the middle, such as "
                "<|fim_suffix|>, and this one has none; leave out suffix to continue the prompt"
            )
        self.check_raw_text(infill.prefix + infill.suffix, any_length=any_length)
        token_ids = self._infiller.token_ids(infill)
        if not (self._infiller.goes_in_a_turn and self._template):
            return (*self.tokenizer.encode("", eos=0), *token_ids)
        # Two questions of one token differ only at the place of the turn's text.
        one, other = (self.prompt(Chat((Message("user", (x,)),))).token_ids for x in "AB")
        place = len(commonprefix([one, other]))  # noqa: RUF071 - these are no paths
        return (*one[:place], *token_ids, *one[place + 1 :])

    def _chat_prompt(self, chat: Chat, any_length: bool, tenant: str | None) -> Prompt:
        checks.check_chat(chat)
        check_variables(chat.chat_template_kwargs)
        check_tools(chat.tools)
        check_history(chat.messages)
        asked = list(question_pictures(chat))
        if asked and self._tiler is None:
            name = asked[0][1].name
            raise InvalidRequestError(
                f"{name} is a picture, and " * bool(name) + self._why_no_images
            )
        if self._template is None:
            raise InvalidRequestError(
                "this model has no chat template; send raw text instead (--raw)"
            )
        vision = None
        if self._tiler:
            can_read = partial(self._tiler.can_read, tenant=tenant)
            vision = VisionSupport(self._template.has_place_for_images, can_read)
        if self._date:
            variables = with_clock(chat.chat_template_kwargs, self._date)
            chat = replace(chat, chat_template_kwargs=variables)
        chat = with_notes(chat, vision)
        checks.check_bytes_of_images(checks.images_of(chat))
        rendered = self._template.render(chat)
        # Errors number images as the sender does, counting those that became notes.
        names = {id(image): name for name, image in reversed(asked)}
        if not any_length:
            self._refuse_if_far_too_long(rendered.fill(rendered.markup))
        pieces = list(self._chat_tokenizer.split(rendered.markup))
        bos = self.tokenizer.bos_id
        opening = (bos,) if self._chat_adds_bos and bos is not None and bos not in pieces else ()
        builder = PromptBuilder(self._chat_tokenizer, start=len(opening))
        placed: list[PlacedImage] = []
        for piece in pieces:
            if isinstance(piece, str):
                builder.add_text(rendered.fill(piece))
            elif piece == self._image_id:
                image = rendered.images[len(placed)]
                name = names.get(id(image), "an earlier image")
                placed.append(builder.add_image(image, self._require_tiler(), name))
            else:
                builder.add_special(piece)
        return Prompt(opening + builder.token_ids(), tuple(placed))

    def _require_tiler(self) -> Tiler:
        if self._tiler is None:
            raise InvalidRequestError(self._why_no_images)
        return self._tiler

    def _refuse_if_far_too_long(self, text: str) -> None:
        """Count a long text slice by slice, and give up as soon as it is far past the context."""
        if len(text) <= max(_SLICE, 4 * self.context):
            return
        count = 0
        for start in range(0, len(text), _SLICE):
            count += len(self.tokenizer.encode(text[start : start + _SLICE], bos=0, eos=0))
            # Each cut adds a few tokens at most, which the factor more than covers.
            if count > 2 * self.context:
                raise self._too_long(f"about {count} or more")

    def _too_long(self, count: str) -> PromptTooLongError:
        bound, more = f"the model's context of {self.context}", ""
        if self.context < self._whole_context:
            bound = f"the context of {self.context} that is served"
            more = f"; with more memory for KV it can be up to {self._whole_context}"
        return PromptTooLongError(
            f"the prompt has {count} tokens, and {bound} must hold both the prompt and the "
            f"answer{more}"
        )


def unshared(prompt: Prompt) -> Prompt:
    """Give the prompt a random cache salt, so that it shares no cached prefix with any other."""
    return replace(prompt, cache_salt=ONCE_SALT + secrets.token_hex())


def _once_per_prompt(
    cache: WeakKeyDictionary[SharedPrompt, T], request: Request, make: Callable[[Request], T]
) -> T:
    """Call `make` once for all the requests that share a prompt, such as the `n` choices of one."""
    if (key := request.shared_prompt) is None:
        return make(request)
    if key not in cache:
        cache[key] = make(request)
    return cache[key]


def _resolved_sampling(request: Request, defaults: Mapping[str, Any]) -> Sampling:
    sampling = request.sampling
    if supplied := {name: defaults[name] for name in request.unset & defaults.keys()}:
        sampling = replace(sampling, **supplied)
    if sampling.seed is None:
        sampling = replace(sampling, seed=fresh_seed())
    return sampling


class PromptBuilder:
    """Collects text, special tokens and images into token ids, from position `start` on.

    All the text between two special tokens is encoded at once, since a token can span its parts.
    """

    def __init__(self, tokenizer: Tokenizer, start: int = 0) -> None:
        self._tokenizer = tokenizer
        self._start = start
        self._ids: list[int] = []
        self._run: list[str] = []

    def add_text(self, text: str) -> None:
        """Add plain text. A special token's name in it stays text."""
        self._run.append(text)

    def add_special(self, token_id: int, count: int = 1) -> TokenRange:
        self._end_run(before=token_id)
        span = TokenRange(self._start + len(self._ids), count)
        self._ids += [token_id] * count
        return span

    def add_image(self, image: Image, tiler: Tiler, name: str) -> PlacedImage:
        image_id = self._tokenizer.specials[tiler.settings.token]
        markup, length = tiler.place(image, name)
        spans = []
        for piece in self._tokenizer.split(markup):
            if isinstance(piece, str):
                self.add_text(piece)
            elif piece == image_id:
                spans.append(self.add_special(piece, length))
            else:
                self.add_special(piece)
        return PlacedImage(image, tuple(spans))

    def token_ids(self) -> tuple[int, ...]:
        self._end_run()
        return tuple(self._ids)

    def _end_run(self, before: int | None = None) -> None:
        after = self._ids[-1] if self._ids else None
        text = self._tokenizer.trim("".join(self._run), after, before)
        self._ids += self._tokenizer.encode_run(text, first=not self._ids, after=after)
        self._run.clear()


def _tool_call_spec(request: Request, template: ChatTemplate | None) -> ToolCallSpec | None:
    """Which tool calls the answer can make. The tools are checked later, with the chat."""
    chat, choice = request.input, request.tool_choice
    offered = chat.tools if isinstance(chat, Chat) else ()
    tools = callable_tools(offered, choice)
    # With no callable tools, a constraint already keeps calls out.
    if template is None or not offered or (request.constraint and not tools):
        return None
    if request.ignore_eos and tools:
        raise InvalidRequestError(
            "ignore_eos cannot be combined with tools, since a call ends the answer"
        )
    tools = tuple(replace(tool, description="") for tool in tools)
    is_required = choice.mode == "required"
    return ToolCallSpec(template.caps.format.name, tools, is_required, choice.parallel)


def _expected_thought(
    request: Request, prompt: Prompt, template: ChatTemplate | None, tokenizer: Tokenizer
) -> Thought | None:
    """The markers and budget of the reasoning. None if there is none, or it stays in the text."""
    chat = request.input
    if not isinstance(chat, Chat) or template is None or (thought := template.thought) is None:
        return None
    budget = 0 if is_switched_off(chat) else request.reasoning_budget
    tail = b"".join(map(tokenizer.token_bytes, prompt.token_ids[-_TAIL_TOKENS:])).rstrip()
    if channels := template.channels:
        # Its headers have to be read in any case. Inline, a constraint holds all that is written.
        budget = 0 if request.inline_reasoning and request.constraint else budget
        if chat.continue_final_message:
            begun = ends_in_thought(chat, thought)
            return replace(thought, budget=budget, begun=begun, ended=not begun)
        begun, ended = (
            tail.endswith(it.encode()) for it in (channels.thought, channels.answers[0])
        )
        return replace(thought, budget=budget, begun=begun, ended=ended)
    if request.inline_reasoning and (request.constraint or (budget is None and not chat.tools)):
        return None
    thought = replace(thought, budget=budget)
    if text_to_continue(chat):
        return replace(thought, begun=True) if ends_in_thought(chat, thought) else None
    if tail.endswith(thought.closing.encode()):
        return None
    return replace(thought, begun=tail.endswith(thought.opening.encode()))
