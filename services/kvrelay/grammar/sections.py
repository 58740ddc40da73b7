"""Splits an answer into its sections (reasoning, text and tool calls) at the markers between them.

The decode worker's logits processor and the gateway's `AnswerReader` both run this state machine on
the same tokens, so they agree on where a tool call begins.

Most models put tags around their reasoning and their calls. One with channels (see `channels`)
writes a header before every section instead, and can write several messages of one section.
"""

from enum import Enum, auto
from math import inf
from typing import NamedTuple

from kvrelay.core.errors import InvalidRequestError
from kvrelay.core.job import Job, Thought, ToolCallSpec
from kvrelay.grammar.channels import channels_named
from kvrelay.grammar.tool_calls.formats import PLAIN, CallFormat, format_named
from kvrelay.tokenizer.serialized import (
    SERIALIZED_SPECIAL,
    Specials,
    overlap,
    serialize_text,
    serialize_token,
    specials_in,
)
from kvrelay.tokenizer.tokenizer import Tokenizer

# Up to two line breaks after a thought belong to neither the thought nor the text.
GAP = b"\n\n"


class Section(Enum):
    START = auto()  # a thought may yet open
    HEADER = auto()  # between two messages of a model with channels
    THOUGHT = auto()
    GAP = auto()
    TEXT = auto()
    CALLS = auto()


class SectionBytes(NamedTuple):
    """Serialized bytes of one section. Those of START and GAP are the markup around a thought."""

    section: Section
    data: bytes


class Marker(NamedTuple):
    """Serialized bytes that start or end a section, such as `<tool_call>`.

    `rest` is what must follow them. An `anchored` marker counts only before any other text.
    """

    data: bytes
    rest: bytes = b""
    anchored: bool = False


class Channels:
    """The headers that one answer may write, and what stands for them in the answer's sections.

    Reasoning comes before text. An answer that is steered, by a constraint or a tool choice, has no
    preamble and one thought: a model that is denied its header would fall back on those for ever.
    """

    def __init__(self, tokenizer: Tokenizer, job: Job, thought: Thought) -> None:
        format, calls = channels_named(thought.channels), job.structure.calls
        specials = specials_in(tokenizer, format.markup)
        self._start, self.end, thinking, preamble, *answers = (
            serialize_text(text, specials) for text in format.markup
        )
        is_required = bool(calls and calls.required)
        self._is_steered = bool(job.constraint or is_required or (calls and not calls.tools))
        self._headers = {thinking: Section.THOUGHT}
        self.has_calls = bool(calls and format_named(calls.format).channels)
        if calls and calls.tools and self.has_calls:
            self._headers |= dict.fromkeys(_openings(tokenizer, calls), Section.CALLS)
        if not (is_required and self.has_calls):
            texts = answers if self._is_steered else [*answers, preamble]
            self._headers |= dict.fromkeys(texts, Section.TEXT)
        self.ends_text = is_required or not job.constraint  # else the constraint does
        # The special tokens that belong in a header, and never in a message.
        self.header_ids = [id_ for name, id_ in specials.items() if name != format.end]
        self.stops = {
            serialize_token(tokenizer, it) for it in job.stop_token_ids if tokenizer.is_special(it)
        }
        self._tags = thought.opening.encode(), thought.closing.encode() + GAP
        begun = Section.THOUGHT if thought.begun else Section.TEXT if thought.ended else None
        self.last = begun  # the section of the latest message
        self._spoken = begun  # and of the latest one that was not empty
        self._is_new = False  # whether the latest message is still empty

    @property
    def start(self) -> bytes:
        """What comes before the next header. The prompt has that of the first."""
        return self._start if self.last else b""

    def headers(self, has_budget: bool) -> dict[bytes, Section]:
        """The headers that may come next, each with its `start`."""
        may_think = self.last is None or (
            self.last is Section.THOUGHT and has_budget and not self._is_steered
        )
        return {
            self.start + header: section
            for header, section in self._headers.items()
            if may_think or section is not Section.THOUGHT
        }

    def open(self, section: Section) -> None:
        self.last, self._is_new = section, True

    def with_markup(self, piece: SectionBytes) -> list[SectionBytes]:
        """Put an empty line between messages of one section, and tags around the reasoning."""
        if not (self._is_new and SERIALIZED_SPECIAL.sub(b"", piece.data)):
            return [piece]
        before, self._spoken, self._is_new = self._spoken, piece.section, False
        if before is piece.section:
            return [SectionBytes(piece.section, GAP), piece]
        if piece.section is Section.THOUGHT:
            return [SectionBytes(Section.START, self._tags[0]), piece]
        return [SectionBytes(Section.GAP, self._tags[1])] * (before is Section.THOUGHT) + [piece]


class SectionTracker:
    """Follows one answer. The result is the same however its bytes are split into tokens.

    `held` is the bytes that are kept back because they may be the start of a marker.
    """

    def __init__(self, tokenizer: Tokenizer, job: Job) -> None:
        thought, calls = job.structure.thought, job.structure.calls
        names = (thought.opening, thought.closing) if thought else ("", "")
        opening, closing = (serialize_text(name, specials_in(tokenizer, names)) for name in names)
        self.opening, self.closing = Marker(opening, anchored=True), Marker(closing, GAP)
        self.channels = Channels(tokenizer, job, thought) if thought and thought.channels else None
        self._has_text = not (calls and calls.required)
        if self.channels and self.channels.has_calls:
            calls = None  # only a header opens one
        self.call_markers = _call_markers(tokenizer, calls, bool(job.constraint)) if calls else []
        self.calls_in_thought = _calls_in_thought(tokenizer, calls) if thought and calls else []
        self.section = Section.TEXT
        if self.channels:
            self.section = self.channels.last or Section.HEADER
            self.closing = Marker(self.channels.end)
        elif thought:
            self.section = Section.THOUGHT if thought.begun else Section.START
        self._budget = inf if thought is None or thought.budget is None else thought.budget
        self.held = b""
        self.gap_left = GAP
        self.thought_tokens = 0
        self.tokens_since_opening = 0  # counts those of an unfinished closing marker too

    @property
    def budget_left(self) -> float:
        """How many more tokens the reasoning may have."""
        return self._budget - self.tokens_since_opening

    def push(self, data: bytes) -> list[SectionBytes]:
        """Take one serialized token, and return the bytes whose section is now certain."""
        if self.channels and self.section is Section.HEADER and data in self.channels.stops:
            return []
        was_thinking = self.section is Section.THOUGHT
        self.held += data
        pieces: list[SectionBytes] = []
        before = None
        while before is not self.section:
            before = self.section
            pieces += self._with_markup(self._advance())
        if was_thinking and self.section is Section.THOUGHT:
            self.tokens_since_opening += 1
            if not self._towards_the_thoughts_end():
                self.thought_tokens = self.tokens_since_opening
        return [piece for piece in pieces if piece.data]

    def finish(self) -> list[SectionBytes]:
        """Release the bytes that were held back for a marker that never came."""
        if self.section is Section.THOUGHT:
            return self._with_markup([self._release(Section.THOUGHT)])
        is_text = self._has_text and self.section is not Section.HEADER
        return self._with_markup([self._release(Section.TEXT)]) if is_text else []

    def rests_of_headers(self) -> list[bytes]:
        """What is left to write of each header that can still come."""
        begun = (header for header in self._headers() if header.startswith(self.held))
        return [header[len(self.held) :] for header in begun]

    def progress(self, marker: Marker) -> int | None:
        """How many of the marker's bytes have been written, or None if it can no longer come."""
        if marker.anchored:
            written = self.held.lstrip()
            return len(written) if marker.data.startswith(written) else None
        return overlap(self.held, marker.data[:-1])

    def _advance(self) -> list[SectionBytes]:
        match self.section:
            case Section.START:
                return self._at_the_start()
            case Section.HEADER:
                return self._in_a_header()
            case Section.THOUGHT:
                return self._in_the_thought()
            case Section.GAP:
                return self._in_the_gap()
            case Section.TEXT:
                return self._in_the_text()
        return [self._release(Section.CALLS)]

    def _at_the_start(self) -> list[SectionBytes]:
        if (at := self._find(self.opening)) is not None:
            self.section = Section.THOUGHT
            return [self._release(Section.START, at + len(self.opening.data))]
        if self.progress(self.opening) is None:
            self.section = Section.TEXT
        return []

    def _headers(self) -> dict[bytes, Section]:
        return self.channels.headers(self.budget_left > 0) if self.channels else {}

    def _in_a_header(self) -> list[SectionBytes]:
        assert self.channels is not None
        for header, section in self._headers().items():
            if self.held.startswith(header):
                # A call's grammar and parser read its header themselves.
                markup = self.channels.start if section is Section.CALLS else header
                self.held, self.section = self.held[len(markup) :], section
                self.channels.open(section)
                return []
        if not self.rests_of_headers():
            raise InvalidRequestError("a message of the answer lacks a header that it may have")
        return []

    def _end_message(self, at: int) -> None:
        """Drop the closing marker at `at` in `held`, and any white space that was kept for it."""
        self.held, self.section = self.held[at + len(self.closing.data) :], Section.HEADER

    def _with_markup(self, pieces: list[SectionBytes]) -> list[SectionBytes]:
        channels = self.channels
        return (
            [it for piece in pieces for it in channels.with_markup(piece)] if channels else pieces
        )

    def _in_the_thought(self) -> list[SectionBytes]:
        at, call_at = self._find(self.closing), self._find(*self.calls_in_thought)
        if call_at is not None and (at is None or call_at < at):
            return self._open_calls(call_at)
        if at is None:
            return [self._release_before(Section.THOUGHT, self._towards_the_thoughts_end())]
        thought = self._release_before(Section.THOUGHT, len(self.held) - at)
        if self.channels:
            self._end_message(at - len(thought.data))
            return [thought]
        self.section = Section.GAP
        closing = self._release(Section.GAP, at - len(thought.data) + len(self.closing.data))
        return [thought, closing]

    def _towards_the_thoughts_end(self) -> int:
        return max(self.progress(it) or 0 for it in (self.closing, *self.calls_in_thought))

    def _in_the_gap(self) -> list[SectionBytes]:
        count = min(len(self.held) - len(self.held.lstrip(b"\n")), len(self.gap_left))
        self.gap_left = self.gap_left[count:]
        if count < len(self.held) or not self.gap_left:
            self.section = Section.TEXT
        return [self._release(Section.GAP, count)]

    def _in_the_text(self) -> list[SectionBytes]:
        if (at := self._find(*self.call_markers)) is not None:
            return self._open_calls(at)
        ends = [self.closing] if self.channels and self.channels.ends_text else []
        if (at := self._find(*ends)) is not None:
            text = self._release(Section.TEXT, at)
            self._end_message(0)
            return [text]
        progress = {marker: self.progress(marker) for marker in (*self.call_markers, *ends)}
        self.call_markers = [marker for marker in self.call_markers if progress[marker] is not None]
        kept = max((count or 0 for count in progress.values()), default=0)
        if not self.call_markers:
            return [self._release(Section.TEXT, len(self.held) - kept)]
        return [self._release_before(Section.TEXT, kept)]

    def _open_calls(self, at: int) -> list[SectionBytes]:
        before = self._release_before(self.section, len(self.held) - at)
        self.section = Section.CALLS
        self.held = self.held.lstrip()  # the template puts that space back
        return [before]

    def _find(self, *markers: Marker) -> int | None:
        """The offset in `held` of the earliest of these markers, or None."""
        found = ((self.held.find(marker.data), marker.anchored) for marker in markers)
        places = (
            at for at, anchored in found if at >= 0 and not (anchored and self.held[:at].strip())
        )
        return min(places, default=None)

    def _release_before(self, section: Section, kept: int) -> SectionBytes:
        """Release `held`, except for its last `kept` bytes and the white space before them."""
        return self._release(section, len(self.held[: len(self.held) - kept].rstrip()))

    def _release(self, section: Section, count: int | None = None) -> SectionBytes:
        piece = SectionBytes(section, self.held[:count])
        self.held = self.held[len(piece.data) :]
        return piece


def specials_of(tokenizer: Tokenizer, format: CallFormat) -> Specials:
    """The special tokens that a tool-call format is written with."""
    return {} if format is PLAIN else specials_in(tokenizer, format.markup)


def _openings(tokenizer: Tokenizer, calls: ToolCallSpec) -> list[bytes]:
    format = format_named(calls.format)
    return [serialize_text(it.marker, specials_of(tokenizer, format)) for it in format.openings]


def _calls_in_thought(tokenizer: Tokenizer, calls: ToolCallSpec) -> list[Marker]:
    """The markers that open a tool call inside a thought, which the call then ends.

    A thought may just mention a marker that is ordinary text, so such a marker counts only with the
    line break or JSON list that follows it in a real call. Bare JSON, and the PLAIN format of
    models that were never taught tools, do not count: in a thought they are more likely drafts.
    """
    format = format_named(calls.format)
    if format is PLAIN or not calls.tools:
        return []
    specials, markers = specials_of(tokenizer, format), []
    for marker, rest in (opening for opening in format.openings if not opening.is_bare):
        if marker not in specials and rest.startswith(("\n", "[{")):
            marker, rest = marker + rest[0], rest[1:]
        markers.append(Marker(serialize_text(marker, specials), serialize_text(rest, specials)))
    return markers


def _call_markers(tokenizer: Tokenizer, calls: ToolCallSpec, constrained: bool) -> list[Marker]:
    """The markers that open a tool call in the text section.

    With a constraint they are anchored: the answer is then either calls or text, and the text may
    contain any marker.
    """
    format = format_named(calls.format)
    specials = specials_of(tokenizer, format)
    markers = []
    for opening in format.openings[:1] if calls.required else format.openings:
        forms = [tuple(opening)]
        if opening.is_bare and (constrained or not calls.tools):  # other JSON starts so too
            heads = ("".join((*opening, it.name, format.before_arguments)) for it in calls.tools)
            forms = [(head[:-1], head[-1]) for head in heads]
        anchored = constrained or calls.required or opening.is_bare
        markers += [
            Marker(serialize_text(marker, specials), serialize_text(rest, specials), anchored)
            for marker, rest in forms
        ]
    return markers
