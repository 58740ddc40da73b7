"""The parts that a response's messages and its tools' results are made of."""

from collections.abc import Iterable, Iterator
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from kvrelay.gateway.http import attachments
from kvrelay.gateway.http.attachments import Piece, Unreadable
from kvrelay.gateway.http.fields import Fields, by_type
from kvrelay.gateway.http.messages import THOUGHT_TYPES, OtherPart, Part, Thought
from kvrelay.gateway.http.openai.parts import File, ImageUrl

# How OpenAI's encrypted content, a Fernet token, begins.
_SEALED = "gAAAAA"


class Text(Part):
    text: str

    def pieces(self, image_numbers: Iterator[int]) -> Iterable[Piece]:
        return [self.text]


class _Refusal(Part):
    refusal: str

    def pieces(self, image_numbers: Iterator[int]) -> Iterable[Piece]:
        return [self.refusal]


class _Picture(ImageUrl):
    harmless = frozenset({"cache_control", "prompt_cache_breakpoint", "type"})

    url: str = Field("", validation_alias="image_url")
    file_id: str = ""

    def pieces(self, image_numbers: Iterator[int]) -> Iterable[Piece]:
        if self.file_id and not self.url:
            return [attachments.elsewhere(f"image {next(image_numbers)}", "file_id")]
        return super().pieces(image_numbers)


class _Encrypted(Part):
    """Codex passes an argument on like this, taking the server to have encrypted it. We do not."""

    encrypted_content: str = ""

    def pieces(self, image_numbers: Iterator[int]) -> Iterable[Piece]:
        if self.encrypted_content.startswith(_SEALED):
            return [Unreadable("content that another server encrypted cannot be read")]
        return [self.encrypted_content]


_KINDS: dict[str, type[Fields]] = {
    **dict.fromkeys(("input_text", "output_text", "text"), Text),
    **dict.fromkeys(("input_image", "computer_screenshot"), _Picture),
    **dict.fromkeys(THOUGHT_TYPES, Thought),
    "refusal": _Refusal,
    "input_file": File,
    "encrypted_content": _Encrypted,
}


def _wrap_text(given: Any) -> Any:
    return [{"text": given}] if isinstance(given, str) else given


_Part = Annotated[
    Text | _Refusal | _Picture | File | _Encrypted | OtherPart,
    by_type("a part", _KINDS, "text", lambda kind: OtherPart),
]
Content = Annotated[list[_Part], Field(fail_fast=True), BeforeValidator(_wrap_text)]
