"""Numbered markers, which stand for users' text while a template runs."""

import re
import string
from collections.abc import Collection
from dataclasses import dataclass
from typing import Protocol

# Private-use characters: `repr` escapes them, so a list that is printed whole holds no marker.
MARKER = re.compile("\ue000(\\d+)\ue001")
# Where a message that is to be continued ends.
END = "\ue002"


@dataclass(frozen=True)
class Rendered:
    """`markup` is the template's own output, with markers for `texts`."""

    markup: str
    texts: tuple[str, ...]

    def fill(self, run: str, first: int = 0) -> str:
        """Put the users' texts, from number `first` on, back into a run of the markup."""

        def text(marker: re.Match[str]) -> str:
            number = int(marker[1])
            return self.texts[number] if first <= number < len(self.texts) else marker[0]

        return MARKER.sub(text, run)


class Hider(Protocol):
    def __call__(self, text: str, texts: list[str]) -> str:
        """`text` with markers in it. What they stand for is added to `texts`."""


def hide_all(text: str, texts: list[str]) -> str:
    """The space around the text stays outside the marker, for templates that trim it."""
    core = text.strip()
    if not core:
        return text
    texts.append(core)
    before = len(text) - len(text.lstrip())
    return f"{text[:before]}\ue000{len(texts) - 1}\ue001{text[before + len(core) :]}"


def hide_brackets(specials: Collection[str]) -> Hider:
    """Hides only the characters that special tokens begin and end with, and so leaves words.

    A word that is such a token's name is hidden too, in case the template supplies the brackets.
    """
    edges = {edge for name in specials for edge in name[:1] + name[-1:]}
    brackets = re.compile(f"[\ue000-{END}{re.escape(''.join(edges))}]+")
    names = set(map(_bare, specials))

    def hide(text: str, texts: list[str]) -> str:
        if _bare(text) in names:
            return hide_all(text, texts)
        return brackets.sub(lambda found: hide_all(found[0], texts), text)

    return hide


def _bare(text: str) -> str:
    return text.strip(string.punctuation + string.whitespace).casefold()
