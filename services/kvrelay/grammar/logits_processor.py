"""Masks the tokens that an answer's constraint, tools or reasoning budget do not allow.

`Matcher` runs one compiled grammar with llguidance. `GuidedLogitsProcessor` follows the answer's
sections, and decides which grammar applies.
"""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np
from cachetools import LRUCache, cached
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from kvrelay.core import limits
from kvrelay.core.errors import InvalidRequestError
from kvrelay.core.job import Job
from kvrelay.grammar.compiling import raise_on_error
from kvrelay.grammar.sections import Marker, Section, SectionTracker
from kvrelay.tokenizer.serialized import serialize_token, split_serialized
from kvrelay.tokenizer.tokenizer import Tokenizer

Row = NDArray[np.float32]

_SPECIAL_MARK = b"\xff"  # how llguidance knows a token that is not text
_KEPT = 1024

# An ordinary mask takes a millisecond or two.
_SLOW_SECONDS = 0.02
_MOST_FORCED = 128  # bytes
_WITHOUT_GRAMMAR = (Section.HEADER, Section.THOUGHT, Section.GAP)


class TokenIndex:
    """A vocabulary, indexed for computing masks. Safe to share between threads.

    Building one holds the GIL for up to a second or two.
    """

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_ids: list[int]) -> None:
        self.tokenizer = tokenizer
        self.serialized = [serialize_token(tokenizer, token_id) for token_id in range(vocab_size)]
        self.line_breaks = [id_ for id_, data in enumerate(self.serialized) if data[:1] == b"\n"]
        self._by_byte = {it[0]: id_ for id_, it in enumerate(self.serialized) if len(it) == 1}
        self.for_llguidance = LLTokenizer(
            TokenizerWrapper(_TokenizerAdapter(self, eos_ids[0])), eos_token=eos_ids
        )
        remembered = partial(cached, lock=threading.Lock())
        self.overruns = remembered(LRUCache(_KEPT))(self._overruns)
        self._tokens_containing = remembered(LRUCache(_KEPT))(self._find_tokens_containing)

    def is_special(self, token_id: int) -> bool:
        return token_id < len(self.serialized) and self.tokenizer.is_special(token_id)

    def tokens(self, data: bytes) -> Iterator[int]:
        for piece in split_serialized(data):
            yield from [piece] if isinstance(piece, int) else self.encode(piece)

    def first_token(self, data: bytes) -> int:
        return next(self.tokens(data))

    def encode(self, data: bytes) -> list[int]:
        """Tokens whose bytes are exactly `data`, even where the tokenizer would normalize it."""
        ids = self.tokenizer.encode_exactly(data.decode(errors="replace"))
        if b"".join(self.serialized[id_] for id_ in ids if id_ < len(self.serialized)) == data:
            return ids
        return self.byte_tokens(data)

    def byte_tokens(self, data: bytes) -> list[int]:
        return [self._by_byte[byte] for byte in data if byte in self._by_byte]

    def _overruns(self, marker: bytes, written: int, rest: bytes | None) -> list[int]:
        """The tokens that complete `marker` and then go on with anything but a start of `rest`.

        `written` bytes of the marker are there already. If `rest` is None, these are all the tokens
        that complete it.
        """
        found = []
        for token_id in self._tokens_containing(marker[-1]):
            _, ends, after = (marker[:written] + self.serialized[token_id]).partition(marker)
            if ends and (rest is None or not rest.startswith(after)):
                found.append(token_id)
        return found

    def _find_tokens_containing(self, byte: int) -> list[int]:
        return [token_id for token_id, data in enumerate(self.serialized) if byte in data]


class _TokenizerAdapter:
    """A tokenizer with the interface that llguidance's TokenizerWrapper asks for."""

    def __init__(self, index: TokenIndex, eos_id: int) -> None:
        self._index = index
        self.eos_token_id = eos_id
        self.bos_token_id = None
        self.tokens = [
            _SPECIAL_MARK + index.tokenizer.token_bytes(id_) if index.is_special(id_) else data
            for id_, data in enumerate(index.serialized)
        ]

    def __call__(self, text: str) -> list[int]:
        return self._index.encode(text.encode())


@dataclass
class CompiledGrammar:
    """A compiled grammar, which any number of answers share. `seconds` is its compile time.

    `slow` is set by a slow compilation or the first slow mask. It changes only which thread
    computes the masks, never the tokens.
    """

    start: LLMatcher
    name: str
    seconds: float
    slow: bool
    specials: frozenset[int]  # the special tokens other than EOS
    markup: frozenset[int] = frozenset()  # those of them that a format of tool calls is made of


class Matcher:
    """One answer's position in a grammar. Its state depends only on the tokens so far.

    A special token in `stop_ids` is allowed wherever EOS is. Workers know only the bundle's EOS,
    and a gateway's `--chat-template` can close its turns with another token.
    """

    def __init__(self, grammar: CompiledGrammar, stop_ids: Iterable[int] = ()) -> None:
        self._grammar = grammar
        self._ends = list(grammar.specials.intersection(stop_ids))
        self._matcher = grammar.start.deep_copy()

    @property
    def finished(self) -> bool:
        """Whether nothing but EOS can follow."""
        return self._matcher.is_stopped()

    def mask(self, logits: Row) -> None:
        """Set the logit of every token that cannot come next to -inf."""
        with self._checked():
            bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        allowed = np.unpackbits(bits, count=len(logits), bitorder="little")
        if self._ends:
            allowed[self._ends] = self._matcher.is_accepting()
        logits[allowed == 0] = -np.inf

    def allows(self, token_id: int) -> bool:
        with self._checked():
            return self._matcher.validate_tokens([token_id]) == 1

    def forced(self, spaced: bool, after: bytes, tokenize: Callable[[bytes], list[int]]) -> bytes:
        """The bytes that the grammar forces next (jump-forward decoding), to use as a draft.

        `after` is the last bytes written. The optional space after a comma or colon is included if
        `spaced`. This works on a copy of the matcher, so its errors and its fuel do not count
        against the answer.
        """
        deadline = time.thread_time() + _SLOW_SECONDS
        ahead, found = self._matcher.deep_copy(), b""
        while len(found) < _MOST_FORCED and time.thread_time() < deadline:
            more = ahead.compute_ff_bytes().partition(_SPECIAL_MARK)[0][:_MOST_FORCED]
            is_optional = not more and after.endswith((b",", b":"))
            after = more = b" " if is_optional else more
            if not more or ahead.try_consume_tokens(tokens := tokenize(more)) < len(tokens):
                break
            found += b"" if is_optional and not spaced else more
        self._grammar.slow |= time.thread_time() >= deadline
        # A space alone is as likely to be inside a string, and to begin a word.
        return b"" if found == b" " else found

    def advance(self, token_id: int) -> None:
        if token_id in self._ends:
            return
        with self._checked():
            self._matcher.consume_token(token_id)

    @contextmanager
    def _checked(self) -> Iterator[None]:
        """Time a call to llguidance, and raise if it failed or was too slow.

        The call cannot be interrupted: only llguidance's own fuel limit ends it early.
        """
        started = time.thread_time()
        yield
        seconds = time.thread_time() - started
        self._grammar.slow |= seconds > _SLOW_SECONDS
        raise_on_error(self._matcher, self._grammar.name)
        if seconds > limits.MAX_MASK_SECONDS:
            raise InvalidRequestError(
                f"{self._grammar.name} is too complex: finding the tokens that it allows next "
                f"takes more than the limit of {limits.MAX_MASK_SECONDS} s"
            )


class GuidedLogitsProcessor:
    """Guided decoding for one answer. Its state depends only on the tokens so far.

    Reasoning and free text run with no grammar. There, the only masked tokens are those that would
    complete a marker, such as `<tool_call>`, and go on with text that cannot follow it. So the
    grammar can always take over after the marker. A model with channels is also held to the headers
    that may come next, and kept from writing a header's tokens inside a message.
    """

    def __init__(
        self,
        job: Job,
        index: TokenIndex,
        constraint: CompiledGrammar | None,
        calls: CompiledGrammar | None,
    ) -> None:
        call_spec = job.structure.calls
        self._index = index
        self._sections = SectionTracker(index.tokenizer, job)
        self._stop_ids = job.stop_token_ids
        self._ends = [id_ for id_ in job.stop_token_ids if index.is_special(id_)]
        self._calls = calls
        self._required = bool(call_spec and call_spec.required)
        self._constraint = None if self._required else constraint
        self._constrains_answer = bool(constraint or call_spec or self._sections.channels)
        self._matcher = self._fresh_matcher()
        self._tail = b""  # the last few bytes written
        self._is_spaced = True  # whether the last key had a space after its colon
        self.ended = False

    def mask(self, logits: Row) -> None:
        """Set to -inf the logit of every token that cannot come next. `logits` is [vocab_size]."""
        section, channels = self._sections.section, self._sections.channels
        if channels and section in (Section.THOUGHT, Section.TEXT):
            logits[channels.header_ids] = -np.inf
        if section is Section.HEADER:
            self._mask_header(logits)
        elif section is Section.THOUGHT:
            self._mask_thought(logits)
        elif section is Section.CALLS:
            assert self._matcher is not None
            self._matcher.mask(logits)
        else:
            if self._required or self._constraint:
                self._mask_constrained_text(logits)
            for marker in self._sections.call_markers:
                self._forbid_overruns(logits, marker, at_all=self._calls is None)

    def advance(self, token_id: int) -> None:
        """Accept a sampled token, and set `ended` if it was the answer's last."""
        sections, before = self._sections, self._sections.section
        if token_id in self._stop_ids and not self._belongs_to_a_call(token_id):
            self.ended = True
            return
        self._note_spacing(self._index.serialized[token_id])
        pieces = sections.push(self._index.serialized[token_id])
        if sections.section is Section.CALLS and before is not Section.CALLS:
            self._open_calls(pieces[-1].data)
        elif Section.HEADER in (before, sections.section):
            pass  # a constraint holds a message's text, and none of its header
        elif Section.THOUGHT in (before, sections.section) or before is Section.GAP:
            self._leave_thought(token_id, before, any(it.section is Section.TEXT for it in pieces))
        else:
            self._follow(token_id)
        is_read = sections.section not in _WITHOUT_GRAMMAR
        self.ended = is_read and self._matcher is not None and self._matcher.finished

    def forced(self) -> tuple[int, ...]:
        """The tokens that the grammar forces next, if the answer spaces its JSON as before."""
        if self._matcher is None or self._sections.section in _WITHOUT_GRAMMAR:
            return ()
        data = self._matcher.forced(self._is_spaced, self._tail, self._index.byte_tokens)
        return tuple(self._index.encode(data)) if data else ()

    def _note_spacing(self, data: bytes) -> None:
        written = self._tail + data
        if (at := written.rfind(b'":', 0, -1)) >= 0:
            self._is_spaced = written.startswith(b" ", at + 2)
        self._tail = written[-2:]

    def _mask_header(self, logits: Row) -> None:
        """Allow the next token of each header, and the turn's end after a whole message of text."""
        sections, channels = self._sections, self._sections.channels
        allowed = [self._index.first_token(rest) for rest in sections.rests_of_headers()]
        has_answered = channels and channels.last is Section.TEXT and not self._required
        _keep_only(logits, allowed + (self._ends if has_answered and not sections.held else []))

    def _mask_thought(self, logits: Row) -> None:
        sections, left = self._sections, self._sections.budget_left
        if left == 1 and not sections.progress(sections.closing):
            # The budget's last token is a line break: a model that is cut off in mid-line tends to
            # go on reasoning after the closing marker.
            _keep_only(logits, [self._index.first_token(b"\n")])
        elif left <= 1:
            _keep_only(logits, self._next_token_of(sections.closing))
        elif self._constrains_answer:
            closing = sections.closing.data  # which the caller may have made a stop token
            logits[[it for it in self._ends if self._index.serialized[it] != closing]] = -np.inf
            for marker in sections.closing, *sections.calls_in_thought:
                self._forbid_overruns(logits, marker)

    def _mask_constrained_text(self, logits: Row) -> None:
        """Allow the constraint's tokens, and the next token of each marker that can still come."""
        sections = self._sections
        others = [it for marker in sections.call_markers for it in self._next_token_of(marker)]
        if sections.section is Section.START:
            others += self._next_token_of(sections.opening)
        if self._required and sections.channels and not sections.call_markers:
            others += self._next_token_of(sections.closing)  # the prompt ended inside the text
        if sections.section is Section.GAP:
            others += map(self._index.first_token, (sections.gap_left, b"\n"))
        if self._matcher is None:
            _keep_only(logits, others)
            return
        kept = logits[others]
        self._matcher.mask(logits)
        if sections.section is Section.GAP:  # or the gap would take a part of the constraint's text
            logits[self._index.line_breaks] = -np.inf
        logits[others] = kept

    def _next_token_of(self, marker: Marker) -> list[int]:
        count = self._sections.progress(marker)
        return [] if count is None else [self._index.first_token(marker.data[count:])]

    def _forbid_overruns(self, logits: Row, marker: Marker, at_all: bool = False) -> None:
        if (count := self._sections.progress(marker)) is not None:
            rest = None if at_all else marker.rest
            logits[self._index.overruns(marker.data, count, rest)] = -np.inf

    def _belongs_to_a_call(self, token_id: int) -> bool:
        """Whether a stop token is part of the tool call being written, and so must not end it."""
        if self._sections.section is not Section.CALLS or self._calls is None:
            return False
        return token_id not in self._ends or token_id in self._calls.markup

    def _open_calls(self, written: bytes) -> None:
        assert self._calls is not None
        self._matcher = Matcher(self._calls, self._stop_ids - self._calls.markup)
        for token_id in self._index.tokens(written):
            self._matcher.advance(token_id)

    def _leave_thought(self, token_id: int, before: Section, has_text: bool) -> None:
        if before is Section.START:  # the constraint may have followed the opening marker
            self._matcher = self._fresh_matcher()
        elif before is Section.GAP and (has_text or self._sections.held):
            self._follow(token_id)

    def _follow(self, token_id: int) -> None:
        if self._matcher is None:
            return
        sections = self._sections
        may_be_a_marker = sections.section is not Section.CALLS and sections.held
        if may_be_a_marker and not self._matcher.allows(token_id):
            self._matcher = None
        else:
            self._matcher.advance(token_id)

    def _fresh_matcher(self) -> Matcher | None:
        return Matcher(self._constraint, self._stop_ids) if self._constraint else None


def _keep_only(logits: Row, tokens: list[int]) -> None:
    kept = logits[tokens]
    logits.fill(-np.inf)
    logits[tokens] = kept
