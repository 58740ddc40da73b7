"""Rewrites a schema's `pattern` for llguidance.

Validators disagree on whether `\\d`, `\\w` and `\\s` reach beyond ASCII. A pattern is therefore
read narrowly where text must match it, and widely where text must not.
"""

import re

_PIECE = re.compile(
    r"""\[\^?\]?(?:\[:\w+:\]|\\.|[^\]\\])*\]
    | \\[pPxu]\{[^}]*\} | \\[pP]. | \\x.. | \\u.... | \\.
    | \(\?P?<\w+> | \(\?[a-zA-Z-]*[:)] | \{[\d,]+\} | .""",
    re.VERBOSE | re.DOTALL,
)
_NARROW = {"d": "0-9", "w": "0-9a-zA-Z_", "s": r"\s--\x85"}
_WIDE = {"d": r"\p{Nd}", "w": r"\p{L}\p{N}_", "s": r"\s\x1c-\x1f\x{feff}"}
# Text between quotes that needs no escape, so that it has only one spelling.
PLAIN_CHARACTER = r'[^"\\\x00-\x1F\x7F]'


def reading(pattern: str, wide: bool = False) -> str:
    return "".join(_read_piece(piece, wide) for piece in _PIECE.findall(pattern))


def in_quotes(pattern: str, wide: bool = False) -> str:
    """A Lark regex for the quoted plain text in which `pattern` is found.

    Lark has no anchors, so the quotes stand for them, and nothing else may match a quote.
    """
    pieces = [_quoted_piece(piece, wide) for piece in _PIECE.findall(pattern)]
    body = re.sub('"{2,}', '"{1,2}', "".join(pieces)).replace("/", r"\x2F")
    return f"/(?s:.*)(?:{body})(?s:.*)/"


def _quoted_piece(piece: str, wide: bool) -> str:
    if piece in ("^", "$", r"\A", r"\z"):
        return '"'
    piece = _read_piece(piece, wide).replace("\n", r"\n").replace("\r", r"\r")
    if piece == ".":
        return '[^"]'
    return f'[{piece}&&[^"]]' if piece[0] in '[\\"' else piece


def _read_piece(piece: str, wide: bool) -> str:
    if piece[0] not in "[\\":
        return piece
    escapes = re.findall(r"\\(.)", piece)
    if any(letter in escapes and letter.upper() in escapes for letter in _NARROW):
        return piece  # such as [\s\S], which is every character however it is read
    wide ^= piece.startswith("[^")
    return re.sub(r"\\(.)", lambda escape: _read_escape(escape[1], wide), piece)


def _read_escape(letter: str, wide: bool) -> str:
    if letter.lower() not in _NARROW:
        return "/" if letter == "/" else f"\\{letter}"
    characters = (_WIDE if wide ^ letter.isupper() else _NARROW)[letter.lower()]
    return f"[{'^' * letter.isupper()}{characters}]"
