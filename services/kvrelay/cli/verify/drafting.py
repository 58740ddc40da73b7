"""Uses a saved answer as a long speculative draft, so that many of its tokens share each step.

The reply has text and no tokens. A sampled answer often leaves the usual tokenization of its text,
and its markup is missing. So each draft is the rest of the text, tokenized from the very byte that
the answer has reached. A wrong draft costs only time: every token is sampled as usual.
"""

import math
from itertools import takewhile
from weakref import WeakKeyDictionary

from kvrelay.cli.verify.answers import Choice
from kvrelay.core.job import Job
from kvrelay.engine.batching import SchedulerOutput
from kvrelay.engine.engine import Engine
from kvrelay.engine.sequence import Draft, Sequence
from kvrelay.engine.speculation.speculator import Speculator
from kvrelay.grammar.sections import GAP
from kvrelay.grammar.tool_calls.formats import format_named
from kvrelay.tokenizer.tokenizer import Tokenizer

_STEP_ROWS = 12  # reading the weights takes about as long as this many rows
_PRIOR_TOKENS = 64  # before an answer has shown better, one miss is expected in this many
_MEMORY = 0.99  # of a token's hit or miss, with each later token
_LOST_ROWS = 2
_BYTES_A_TOKEN = 6  # more than ordinary text has
# In bytes: how far the answer is looked for around its last place, how much of its end must match
# there, and how much must match anywhere else.
_NEARBY, _NEAR_MATCH, _FAR_MATCH = 48, 4, 16


def as_written(choice: Choice, job: Job) -> str:
    """A guess at all that the model wrote: the saved answer, with the usual markup put back."""
    thought, calls, written = job.structure.thought, job.structure.calls, choice.text
    if thought and choice.reasoning:
        written = f"{choice.reasoning}{thought.closing}{GAP.decode()}{written}"
    if calls and choice.calls:
        format = format_named(calls.format)
        each = (
            f"{call.name}{format.before_arguments}{call.arguments}{format.after_arguments}"
            for call in choice.calls
        )
        written += "".join(format.openings[0]) + (format.between or "").join(each) + format.closing
    return written


class SavedDrafter:
    """Follows one answer through the `text` that it is expected to be."""

    def __init__(self, text: str, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._text = text.encode(errors="replace")
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._at = 0  # the offset in `_text` of the byte that should come next
        self._is_lost = False
        self._tail = b""  # the answer's last bytes
        self._seen = 0  # of its tokens
        self._draft: list[int] = []
        self._tries = self._misses = 0.0

    def draft(self, sequence: Sequence, most: int, answers: int) -> list[int]:
        """Up to `most` tokens, for a step whose cost `answers` share."""
        new = sequence.token_ids[len(sequence.job.prompt) + self._seen :]
        self._seen += len(new)
        for token, guess in zip(new, self._draft, strict=False):
            self._tries = self._tries * _MEMORY + 1
            self._misses = self._misses * _MEMORY + (token != guess)
        for token in new:
            self._follow(self._tokenizer.token_bytes(token))
        # A miss wastes half a draft. This length balances that against the cost of more steps.
        run = (self._tries + _PRIOR_TOKENS) / (self._misses + 1)
        length = _LOST_ROWS if self._is_lost else round(math.sqrt(2 * run * _STEP_ROWS / answers))
        self._draft = self._next_tokens(min(length, most))
        return self._draft

    def _follow(self, piece: bytes) -> None:
        self._tail = (self._tail + piece)[-_FAR_MATCH:]
        if self._text.startswith(piece, self._at):
            self._at, self._is_lost = self._at + len(piece), False
        else:
            found = self._find()
            self._at, self._is_lost = self._at if found is None else found, found is None

    def _find(self) -> int | None:
        """Where the text goes on after the longest match of the answer's end."""
        text, at = self._text, self._at
        for length in range(len(self._tail), 0, -1):
            end = self._tail[-length:]
            if text.startswith(end, at):  # after markup, or a space that the reply dropped
                return at + length
            if length >= _NEAR_MATCH:
                found = text.find(end, max(at - length - _NEAR_MATCH, 0), at + length + _NEARBY)
                if found < 0 and length == _FAR_MATCH:
                    found = text.find(end)
                if found >= 0:
                    return found + length
        return None

    def _next_tokens(self, count: int) -> list[int]:
        rest = self._text[self._at : self._at + (count + 1) * _BYTES_A_TOKEN]
        if rest[:1] and rest[0] & 0xC0 == 0x80:  # inside a character, which no text can express
            return []
        tokens: list[int] = []
        for piece in self._tokenizer.split(rest.decode(errors="ignore")):
            tokens += [piece] if isinstance(piece, int) else self._tokenizer.encode_exactly(piece)
        return list(takewhile(lambda token: token < self._vocab_size, tokens[:count]))


class SavedSpeculator(Speculator):
    """Gives each answer its `saved` drafter's tokens, in all the rows that a step has to spare."""

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine.bundle.config.text, engine.cache, engine.context, None)
        self.saved: WeakKeyDictionary[Sequence, SavedDrafter] = WeakKeyDictionary()

    def draft(self, plan: SchedulerOutput) -> list[Sequence]:
        answers = plan.sample
        for sequence in answers:
            if (most := min(plan.spare_rows // len(answers), self._most_for(sequence))) > 0:
                tokens = self.saved[sequence].draft(sequence, most, len(answers))
                size = self._cache.allocate_lookahead(sequence, len(tokens))
                sequence.draft = Draft(tuple(tokens[:size]))
        return [sequence for sequence in answers if sequence.draft.tokens]
