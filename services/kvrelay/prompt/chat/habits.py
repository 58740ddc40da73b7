"""What a template does with each part of a chat. `probes.py` finds it out."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from kvrelay.prompt.chat.markers import Markup
from kvrelay.prompt.tools.formats import PLAIN, CallFormat

RESULT_TAGS = ("<tool_response>", "</tool_response>")


@dataclass(frozen=True)
class Habits:
    format: CallFormat = PLAIN
    specials: frozenset[str] = frozenset()  # the names of the tokenizer's special tokens
    prints_calls: bool = True  # or else they go into the message's text
    prints_schemas: bool = True  # whole, whatever they hold
    needs_a_list_of_tools: bool = False  # it fails on None, though there are no tools
    # It writes results into the assistant's own turn, and the text beside a call after them.
    results_in_turn: bool = False
    takes_first_for_question: bool = False  # with tools, whatever that message's role
    keeps_late_system: bool = True  # it writes a system message in mid-conversation in its place
    tells_questions_by_tags: bool = False  # a user's text between RESULT_TAGS is no question
    thinks_in_parts: bool = False
    opens_thoughts: bool = False  # so the model's own text has only the closing marker
    # For each effort that it does not know, the one to give it. None is to give it none.
    efforts: Mapping[str, str | None] = field(default_factory=dict)

    def own(self, tag: str) -> str:
        """A tag that kvrelay writes into a message, and that is never a special token there."""
        return tag if tag in self.specials else Markup(tag)
