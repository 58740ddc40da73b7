"""Reads a tool's result. A third party wrote it, so it can have any shape, and none is refused."""

import re
from collections.abc import Iterable, Iterator
from typing import Annotated, Any

from pydantic import PlainValidator, TypeAdapter, ValidationError

from kvrelay.gateway.http import attachments
from kvrelay.gateway.http.attachments import Piece
from kvrelay.gateway.http.json_text import as_text
from kvrelay.gateway.http.messages import OtherPart, Part

_NAME = "a tool's result"
_TEXT_TYPES = ("text", "input_text", "output_text")
# Types whose bytes would be noise as text.
_MEDIA = re.compile(r"image|audio|video|screenshot")


class _Shown(Part):
    text: str

    def pieces(self, image_numbers: Iterator[int]) -> Iterable[Piece]:
        return [self.text]


class _McpFile(Part):
    """A picture or a resource, as the Model Context Protocol has it."""

    data: str
    name: str
    media_type: str

    def pieces(self, image_numbers: Iterator[int]) -> Iterable[Piece]:
        return attachments.file(self.data, self.name, self.media_type)


def result_content(parts: Any) -> Any:
    """The annotation for a result, given an API's for a list of parts. Other data becomes JSON."""
    own = TypeAdapter(parts)

    def validate(given: Any) -> list[Part]:
        entries = given if isinstance(given, list) else [given]
        found = [_as_part(entry, own) for entry in entries]
        if entries and not any(found):
            return [_Shown(text=as_text(given, _NAME))]
        pairs = zip(found, entries, strict=True)
        return [part or _Shown(text=as_text(entry, _NAME)) for part, entry in pairs]

    return Annotated[parts, PlainValidator(validate)]


def _as_part(entry: Any, own: TypeAdapter[list[Part]]) -> Part | None:
    """None for data, such as a row of a table, though that may have a `type` or a `text` too."""
    match entry:
        case {"type": kind, "text": text} if kind in _TEXT_TYPES:
            return _Shown(text="" if text is None else as_text(text, _NAME))
        case {"text": str(text), **others} if not others:
            return _Shown(text=text)
        case {"type": "resource", "resource": {"text": str(text)} as resource}:
            lines = attachments.document(str(resource.get("uri", "")), [text])
            return _Shown(text="\n".join(map(str, lines)))
        case {"type": "resource", "resource": {"blob": str(data)} as resource}:
            name, media_type = (str(resource.get(key, "")) for key in ("uri", "mimeType"))
            return _McpFile(data=data, name=name, media_type=media_type)
        case {"type": "image", "data": str(data)}:
            return _McpFile(data=data, name="", media_type="image/")
        case {"type": str(kind)} if kind != "file" or "file" in entry:
            try:
                (part,) = own.validate_python([entry])
            except ValidationError:
                part = OtherPart(type=kind)
            return part if not isinstance(part, OtherPart) or _MEDIA.search(kind) else None
    return None
