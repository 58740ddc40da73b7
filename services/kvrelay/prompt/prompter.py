"""Turns a request into a job: checked, templated, tokenized, and with every default resolved."""

from dataclasses import replace
from pathlib import Path

from kvrelay.core import limits
from kvrelay.core.bundle import Bundle
from kvrelay.core.errors import InvalidRequestError
from kvrelay.core.job import Job, PlacedImage, Prompt
from kvrelay.core.request import Chat, Image, Request
from kvrelay.core.sampling import fresh_seed
from kvrelay.prompt import checks
from kvrelay.prompt.builder import PromptBuilder
from kvrelay.prompt.chat.template import ChatTemplate
from kvrelay.prompt.folder import PromptSettings
from kvrelay.prompt.grammar.grammars import Grammars
from kvrelay.prompt.images.tiles import Tiler
from kvrelay.prompt.tokenizer.tokenizer import Tokenizer

_SLICE = 16_384  # characters tokenized at a time, to find out that a text is hopelessly long


class Prompter:
    """Loads no weights and decodes no pixels. Safe to share between threads.

    `vision` is false when only the text decoder of a vision model is run.
    """

    def __init__(self, folder: Path, *, context: int, vocab_size: int, vision: bool = True) -> None:
        settings = PromptSettings.read(folder)
        self.context = context
        self.vocab_size = vocab_size
        self.tokenizer = Tokenizer.load(folder)
        self.grammars = Grammars(self.tokenizer, vocab_size)
        self._tiler = Tiler(settings.images) if settings.images and vision else None
        image_token = settings.images.token if settings.images else None
        self._image_id = self.tokenizer.specials[image_token] if image_token else None
        self._template = ChatTemplate(settings.chat, image_token) if settings.chat else None
        self._chat_adds_bos = settings.chat is not None and settings.chat.adds_bos

    @classmethod
    def from_bundle(cls, bundle: Bundle) -> "Prompter":
        text = bundle.config.text
        return cls(
            bundle.prompt_folder,
            context=text.context,
            vocab_size=text.vocab_size,
            vision=bundle.config.vision is not None,
        )

    @property
    def accepts_images(self) -> bool:
        return self._tiler is not None

    @property
    def spaces_answers(self) -> bool:
        """Whether the chat template puts a space before an answer that is sent back as history."""
        return self._template is not None and self._template.spaces_answers

    def warm(self) -> None:
        """Start the process that reads image headers, so that the first need not wait for it."""
        if self._tiler:
            self._tiler.warm()

    def resolve(self, request: Request, prompt: Prompt | None = None) -> Job:
        """Raises InvalidRequestError for all that is wrong, short of damage inside an image.

        A `prompt` that is built already takes the place of the request's input.
        """
        checks.check_options(request, self.vocab_size)
        prompt = prompt or self.prompt(request.input, request.cache_salt)
        room = self.context - len(prompt)
        if room < 1:
            raise self._too_long(str(len(prompt)))
        if request.constraint:
            self.grammars.check(request.constraint)
        sampling = request.sampling
        if sampling.seed is None:
            sampling = replace(sampling, seed=fresh_seed())
        return Job(
            prompt,
            sampling,
            max_tokens=min(request.max_tokens or room, room),
            stop_token_ids=frozenset(() if request.ignore_eos else self.tokenizer.eos_ids),
            logprobs=request.logprobs,
            constraint=request.constraint,
        )

    def prompt(self, input: Chat | str | tuple[int, ...], cache_salt: str = "") -> Prompt:
        """The input's tokens. There may be more than fit the context, unless hopelessly many."""
        checks.check_text(cache_salt, "cache_salt", limits.MAX_SALT_CHARACTERS)
        if isinstance(input, Chat):
            return replace(self._chat_prompt(input), cache_salt=cache_salt)
        if not input:
            raise InvalidRequestError("the prompt is empty")
        if isinstance(input, str):
            self.check_raw_text(input)
            input = tuple(self.tokenizer.encode(input))
        elif len(input) > self.context:
            raise self._too_long(str(len(input)))
        checks.check_token_ids(input, self.vocab_size, "the prompt")
        return Prompt(tuple(input), cache_salt=cache_salt)

    def check_raw_text(self, text: str) -> None:
        """Refuse quickly a text that is not Unicode, or far too long to be worth tokenizing."""
        checks.check_text(text, "the prompt", limits.MAX_PROMPT_CHARACTERS)
        self._refuse_if_hopeless(text)

    def place_image(self, image: Image, start: int) -> tuple[tuple[int, ...], PlacedImage]:
        """An image's own tokens, with no chat template, for a prompt that has `start` so far."""
        builder = PromptBuilder(self.tokenizer, start)
        placed = builder.add_image(image, self._require_tiler(), "the image")
        return builder.token_ids(), placed

    def _chat_prompt(self, chat: Chat) -> Prompt:
        checks.check_chat(chat)
        images = checks.images_of(chat)
        if images:
            self._require_tiler()
        if self._template is None:
            raise InvalidRequestError(
                "this model has no chat template; send raw text instead (--raw)"
            )
        rendered = self._template.render(chat)
        self._refuse_if_hopeless(rendered.fill(rendered.markup))
        pieces = list(self.tokenizer.split(rendered.markup))
        bos = self.tokenizer.bos_id
        opening = (bos,) if self._chat_adds_bos and bos is not None and bos not in pieces else ()
        builder = PromptBuilder(self.tokenizer, start=len(opening))
        placed: list[PlacedImage] = []
        for piece in pieces:
            if isinstance(piece, str):
                builder.add_text(rendered.fill(piece))
            elif piece == self._image_id:
                image, name = images[len(placed)], f"image {len(placed) + 1}"
                placed.append(builder.add_image(image, self._require_tiler(), name))
            else:
                builder.add_special(piece)
        return Prompt(opening + builder.token_ids(), tuple(placed))

    def _require_tiler(self) -> Tiler:
        if self._tiler is None:
            raise InvalidRequestError("image 1 cannot be used: this model takes only text")
        return self._tiler

    def _refuse_if_hopeless(self, text: str) -> None:
        """Count a long text slice by slice, and give up as soon as it is far past the context."""
        if len(text) <= max(_SLICE, 4 * self.context):
            return
        count = 0
        for start in range(0, len(text), _SLICE):
            count += len(self.tokenizer.encode(text[start : start + _SLICE], bos=0, eos=0))
            # Each cut adds a few tokens at most, which the factor more than covers.
            if count > 2 * self.context:
                raise self._too_long(f"about {count} or more")

    def _too_long(self, count: str) -> InvalidRequestError:
        return InvalidRequestError(
            f"the prompt has {count} tokens, and the model's context of {self.context} "
            "must hold both the prompt and the answer"
        )
