"""Finds tokens by their names."""

import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from os.path import commonprefix

_BRACKETED = re.compile(r"[<\[].+[>\]]")
_WORD = re.compile(r"(?:header_id|[a-z]+)")
_TURN_WORDS = frozenset(
    {"system", "developer", "user", "human", "prompter", "assistant", "model", "bot", "chatbot"}
    | {"turn", "role", "header_id", "inst", "im", "eot", "eom"}
)


def marks_a_turn(name: str) -> bool:
    """Whether an added token opens or closes a turn, going by names such as `<start_of_turn>`.

    Files do not say: DeepSeek's declare their role markers just as they do `<think>`.
    """
    words = _WORD.findall(name.lower())
    is_about_turns = words == ["end"] or not _TURN_WORDS.isdisjoint(words)
    return is_about_turns and _BRACKETED.fullmatch(name) is not None


def looks_like_a_tag(name: str) -> bool:
    """Unlike an added token that is white space or a word, which any template's text may hold."""
    has_bracket = name.startswith(("<", "[", "\uff5c")) or name.endswith((">", "]"))
    return has_bracket and any(map(str.isalpha, name))


def any_of(names: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of the names, as its one group."""
    ordered = sorted(filter(None, names))
    return re.compile(f"({_as_a_tree(ordered) if ordered else '(?!)'})")


def split_at(text: str, names: re.Pattern[str], ids: Mapping[str, int]) -> Iterator[str | int]:
    """The ids of the names in `text`, and the runs between them. `names` is from `any_of`."""
    for index, piece in enumerate(names.split(text)):
        if piece:
            yield ids[piece] if index % 2 else piece


def _as_a_tree(names: list[str]) -> str:
    """A flat list would have each of Mistral's thousand names tried at every `<` of a text."""
    shared = commonprefix(names)  # noqa: RUF071 - these are no paths
    rests = [name[len(shared) :] for name in names if name != shared]
    branches = [_as_a_tree(list(group)) for _, group in groupby(rests, key=lambda rest: rest[0])]
    if not branches:
        return re.escape(shared)
    return f"{re.escape(shared)}(?:{'|'.join(branches)}){'?' if shared in names else ''}"
