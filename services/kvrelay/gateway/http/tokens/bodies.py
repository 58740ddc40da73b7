"""The requests of /tokenize and /detokenize."""

from typing import Annotated, Any, ClassVar, NamedTuple

from pydantic import AliasChoices, BeforeValidator, Field, model_validator

from kvrelay.core import limits
from kvrelay.core.request import Chat
from kvrelay.core.sampling import int_if_whole
from kvrelay.gateway.http.errors import BadFieldError
from kvrelay.gateway.http.fields import Fields, SwitchedOff
from kvrelay.gateway.http.openai.chat import ChatBody


class Tokenizing(NamedTuple):
    """`add_special` and `parse_special` apply to text. The other two shape the response."""

    input: Chat | str
    add_special: bool
    parse_special: bool
    with_pieces: bool
    with_names: bool


class TokenizeBody(ChatBody):
    """A chat request, so that it counts what that would send; or else a text in its place."""

    switched_off: ClassVar[SwitchedOff] = {
        name: off for name, off in ChatBody.switched_off.items() if name != "add_special_tokens"
    }

    # vLLM's
    prompt: str | None = None
    return_token_strs: bool = False
    # llama.cpp's
    content: str | None = None
    parse_special: bool = True
    with_pieces: bool = False
    add_special: bool | None = Field(
        None, validation_alias=AliasChoices("add_special_tokens", "add_special")
    )

    @model_validator(mode="before")
    @classmethod
    def _has_one_input(cls, given: dict[str, Any]) -> dict[str, Any]:
        if sum(given.get(name) is not None for name in ("prompt", "content", "messages")) != 1:
            raise ValueError("give exactly one of prompt, content and messages")
        return given if given.get("messages") is not None else given | {"messages": []}

    def tokenizing(self) -> Tokenizing:
        # Each field has the default of the server that it comes from.
        add_special = self.prompt is not None if self.add_special is None else self.add_special
        return Tokenizing(
            self._input(), add_special, self.parse_special, self.with_pieces, self.return_token_strs
        )

    def _input(self) -> Chat | str:
        if (text := self.content if self.prompt is None else self.prompt) is not None:
            if self.tools:
                raise BadFieldError("tools", "tools need messages, and not a text")
            return text
        if self.add_special:
            raise BadFieldError(
                "add_special_tokens",
                "add_special_tokens is not supported with messages, whose template adds them",
            )
        chat = self.requests()[0].input
        assert isinstance(chat, Chat)
        return chat


class DetokenizeBody(Fields):
    harmless = frozenset({"model"})

    tokens: list[Annotated[int, BeforeValidator(int_if_whole)]] = Field(
        max_length=limits.MAX_PROMPT_CHARACTERS, fail_fast=True
    )
    skip_special_tokens: bool = False
