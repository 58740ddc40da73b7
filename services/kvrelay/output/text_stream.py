"""Turns generated tokens into text as they come, and ends it at a stop string."""

import codecs
from collections.abc import Sequence

from kvrelay.prompt.tokenizer.tokenizer import Tokenizer


class TextStream:
    """The pieces join to the one-shot decoding, cut before the first stop string to complete.

    A piece is always whole characters, and never holds text that may yet begin a stop string.
    A first word starts with a space under SentencePiece, and after a `spaced` chat template: an
    answer loses that space, unless it `continues` a raw prompt.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        stop: Sequence[str] = (),
        *,
        continues: bool = False,
        spaced: bool = False,
    ) -> None:
        self._tokenizer = tokenizer
        self._stop = tuple(stop)
        self._characters = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._drop_space = (tokenizer.adds_space or spaced) and not continues
        self._held = ""
        self.stopped = False

    def push(self, token_id: int) -> str:
        """The text that this token makes final, which may be none."""
        if self.stopped or self._tokenizer.is_special(token_id):
            return ""
        text = self._extend(self._characters.decode(self._tokenizer.token_bytes(token_id)))
        cut = len(text) if self.stopped else self._start_of_possible_stop(text)
        self._held = text[cut:]
        return text[:cut]

    def finish(self) -> str:
        """All that was held back. An unfinished character becomes U+FFFD."""
        if self.stopped:
            return ""
        text = self._extend(self._characters.decode(b"", final=True))
        self._held = ""
        return text

    def _extend(self, new: str) -> str:
        if new and self._drop_space:
            new, self._drop_space = new.removeprefix(" "), False
        text = self._held + new
        # The match that ends first wins, so the result does not depend on where tokens are cut.
        matches = [(at + len(stop), at) for stop in self._stop if (at := text.find(stop)) >= 0]
        if not matches:
            return text
        self.stopped = True
        return text[: min(matches)[1]]

    def _start_of_possible_stop(self, text: str) -> int:
        for start in range(len(text) if self._stop else 0):
            tail = text[start:]
            if any(stop.startswith(tail) for stop in self._stop):
                return start
        return len(text)
