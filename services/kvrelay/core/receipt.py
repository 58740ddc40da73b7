"""A receipt: what decided an answer, beside its request. docs/receipts.md describes the fields.

Users store receipts, so the text is a stored format, and so is what each digest covers. A change to
either needs a new version, and the old one must still be read.
"""

import hashlib
import json
import re
from collections.abc import Callable
from dataclasses import MISSING, asdict, dataclass, fields
from datetime import datetime
from typing import Any, Self
from urllib.parse import quote_plus, unquote_plus

from kvrelay.core import limits
from kvrelay.core.errors import InvalidRequestError, shorten
from kvrelay.core.sampling import DEFAULTABLE, NUMBER_OPTIONS
from kvrelay.core.validation import check_limit

_VERSION = "kvr1"
_ANY_VERSION = re.compile(r"kvr\d{1,4}(?=;)")
_CHECK = ";check="
# The numerics of an answer that no one kind of worker would repeat.
MIXED_NUMERICS = "mixed"
SAMPLING_NAMES = tuple(it.name for it in NUMBER_OPTIONS if it.name in {*DEFAULTABLE, "seed"})


class ReceiptMismatchError(InvalidRequestError):
    """The answer that a receipt stands for cannot be given again, here or to this request."""

    def __init__(self, difference: str) -> None:
        super().__init__(f"the receipt does not match: {difference}")


def short_digest(*values: object, digits: int = 8) -> str:
    """A hash of JSON values. It guards against mistakes, and is too short to resist a forger."""
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:digits]


def system_fingerprint(*values: str) -> str:
    return f"fp_{short_digest(*values, digits=12)}"


@dataclass(frozen=True, kw_only=True)
class Receipt:
    """`model` is a fingerprint. `name`, `quantization` and `release` are only for people to read.

    `adapter`, `template` and `defaults` are digests of the server's settings. `prompt`, `options`
    and `grammar` are digests of the request. `date` is empty unless the template read the server's
    clock, and `context` is 0 unless the context length set the limit on the answer's tokens.
    """

    name: str
    model: str
    quantization: str
    adapter: str = ""
    release: str
    numerics: str
    template: str
    date: str = ""
    context: int = 0
    defaults: str
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    seed: int
    repetition_penalty: float
    prompt: str
    options: str
    grammar: str

    @property
    def system_fingerprint(self) -> str:
        settings = self.model, self.adapter, self.numerics, self.template, self.defaults
        return system_fingerprint(*settings)

    def __str__(self) -> str:
        given = (
            (it.name, value)
            for it in fields(self)
            if (value := getattr(self, it.name)) != it.default
        )
        body = ";".join((_VERSION, *(f"{k}={quote_plus(str(v), safe='/:')}" for k, v in given)))
        return f"{body}{_CHECK}{short_digest(body)}"

    @classmethod
    def parse(cls, text: object) -> Self:
        """Anyone can write a receipt, so each value is held to what a request could ask for."""
        if not isinstance(text, str):
            raise InvalidRequestError("receipt must be a string, as a reply gave it")
        check_limit("the receipt", len(text), "characters", limits.MAX_RECEIPT_CHARACTERS)
        if not (version := _ANY_VERSION.match(text := text.strip())):
            raise InvalidRequestError(f"this is not a receipt, which begins with {_VERSION};")
        if version[0] != _VERSION:
            raise InvalidRequestError(
                f"the receipt has the format {version[0]}, and this release reads {_VERSION}; "
                "it needs a later release of kvrelay"
            )
        body, _, check = text.rpartition(_CHECK)
        if check != short_digest(body):
            raise _damaged("it was cut short or changed, since its checksum is wrong")
        receipt = cls(**_values(body.split(";")[1:]))
        receipt._check_ranges()
        return receipt

    def _check_ranges(self) -> None:
        values = asdict(self)
        for option in NUMBER_OPTIONS:
            if option.name in values and not option.allowed.holds(values[option.name]):
                raise _damaged(f"its {option.name} is not {option.allowed.words}")
        if self.context < 0:
            raise _damaged("its context is negative")
        try:
            datetime.fromisoformat(self.date or "2000-01-01")
        except ValueError:
            raise _damaged("its date is not a date") from None


def _values(entries: list[str]) -> dict[str, Any]:
    types: dict[str, Callable[[str], Any]] = Receipt.__annotations__
    values = {}
    for entry in entries:
        name, _, value = entry.partition("=")
        if name not in types or name in values:
            raise _damaged(f"its field {shorten(name)} is unknown or repeated")
        try:
            values[name] = types[name](unquote_plus(value))
        except ValueError:
            raise _damaged(f"its {name} is not a number") from None
    for field in fields(Receipt):
        if field.name not in values and field.default is MISSING:
            raise _damaged(f"it has no {field.name}")
    return values


def _damaged(cause: str) -> InvalidRequestError:
    return InvalidRequestError(f"the receipt is damaged: {cause}")
