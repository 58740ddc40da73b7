"""Tokenizes a long text in bounded memory."""

from collections.abc import Callable

from kvrelay.core.executor import stop_if_abandoned

# From a text, and whether it gets SentencePiece's leading space, to its ids.
Encode = Callable[[str, bool], list[int]]

SLICE = 32_768  # characters
_OVERLAP = 1024  # far more than the longest token, or than a merge reaches
_CUTS_TRIED = 256


def encode_in_slices(encode: Encode, text: str, spaced: bool) -> list[int]:
    """Encode a long text one slice at a time, into the same tokens as in one call.

    The libraries take 100 to 500 bytes of memory for each token of a call, and cannot be
    interrupted.
    """
    if len(text) <= SLICE:
        return encode(text, spaced)
    ids: list[int] = []
    shared: dict[int, int] = {}  # one int object for each id, and not for each use of it
    start, length = 0, SLICE
    while start < len(text):
        stop_if_abandoned()
        window = text[start : start + length]
        tokens = encode(window, spaced and not start)
        is_last = start + length >= len(text)
        if cut := (len(window), len(tokens)) if is_last else _find_cut(encode, window, tokens):
            ids += (shared.setdefault(token, token) for token in tokens[: cut[1]])
            start, length = start + cut[0], SLICE
        else:
            length *= 2
    return ids


def _find_cut(encode: Encode, window: str, tokens: list[int]) -> tuple[int, int] | None:
    """A place near the window's end from which the rest encodes to the same tokens on its own.

    Returns the numbers of characters and of tokens before that place, or None if there is none.
    """
    first = len(window) - _OVERLAP
    if window[first + _CUTS_TRIED :].isspace():
        return None  # how a run of white space is split depends on its end
    for at in range(first, first + _CUTS_TRIED):
        rest = encode(window[at:], False)
        if rest and tokens[-len(rest) :] == rest:
            return at, len(tokens) - len(rest)
    return None
