"""Holds an answer to a JSON Schema, a regex or a list of choices, by masking logits."""

import json
import re
import threading
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from kvrelay.core import limits
from kvrelay.core.errors import InvalidRequestError, shorten
from kvrelay.core.sampling import Constraint
from kvrelay.prompt.checks import check_limit
from kvrelay.prompt.grammar.json_schema import parse_schema
from kvrelay.prompt.grammar.trial import CPU_SECONDS, compiles_safely
from kvrelay.prompt.tokenizer.tokenizer import Tokenizer, require_unicode

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_NAMES = {"json_schema": "the JSON Schema", "regex": "the regex", "choices": "the list of choices"}
_REMEMBERED = 128  # grammars whose trial need not be run again
_SPECIAL_MARK = b"\xff"  # how llguidance knows a token that is not text


class Matcher:
    """One answer's progress through its constraint. The state follows from the tokens alone."""

    def __init__(self, matcher: "LLMatcher", name: str) -> None:
        self._matcher = matcher
        self._name = name
        self._check()

    @property
    def finished(self) -> bool:
        """Whether nothing but EOS can follow."""
        return self._matcher.is_stopped()

    def mask(self, logits: NDArray[np.float32]) -> None:
        """Set the logit of every token that cannot come next to -inf."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        logits[np.unpackbits(bits, count=len(logits), bitorder="little") == 0] = -np.inf

    def advance(self, token_id: int) -> None:
        self._matcher.consume_token(token_id)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise InvalidRequestError(
                f"{self._name} cannot be used: {_one_line(self._matcher.get_error())}"
            )


class Grammars:
    """Safe to share between threads. Nothing is loaded until the first constraint."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._lock = threading.Lock()
        self._token_tree: LLTokenizer | None = None
        self._compiles_safely = lru_cache(_REMEMBERED)(compiles_safely)

    def check(self, constraint: Constraint) -> None:
        """Raises InvalidRequestError if the constraint is malformed, unsupported or too large."""
        grammar = _grammar(constraint)
        # Choices are plain strings, whose cost follows their size.
        if constraint.kind != "choices" and not self._compiles_safely(grammar):
            raise InvalidRequestError(
                f"{_NAMES[constraint.kind]} is too complex: compiling it takes too much memory, "
                f"or more than {CPU_SECONDS} s"
            )
        # A constraint that nothing satisfies shows only when it is asked for a first token.
        self.matcher(constraint).mask(np.zeros(self._vocab_size, np.float32))

    def matcher(self, constraint: Constraint) -> Matcher:
        """A new matcher for a constraint that has passed `check`, here or on a gateway."""
        grammar = _grammar(constraint)
        from llguidance import LLMatcher, LLParserLimits

        quiet = LLParserLimits(verbose_errors=False)
        compiled = LLMatcher(self._tokens(), grammar, log_level=0, limits=quiet)
        name = _NAMES[constraint.kind]
        if warnings := compiled.get_grammar_warnings():
            raise InvalidRequestError(f"{name} cannot be used: {_one_line(warnings[0])}")
        return Matcher(compiled, name)

    def _tokens(self) -> "LLTokenizer":
        from llguidance import LLTokenizer, TokenizerWrapper

        with self._lock:
            if self._token_tree is None:
                tokens = _Tokens(self._tokenizer, self._vocab_size)
                self._token_tree = LLTokenizer(TokenizerWrapper(tokens), eos_token=tokens.eos_ids)
            return self._token_tree


class _Tokens:
    """A tokenizer in the shape that llguidance asks for."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._tokenizer = tokenizer
        self.eos_ids = [token_id for token_id in tokenizer.eos_ids if token_id < vocab_size]
        if not self.eos_ids:
            raise InvalidRequestError("a constraint needs an EOS token, and this model has none")
        self.eos_token_id = self.eos_ids[0]
        self.bos_token_id = None
        self.tokens = [
            _SPECIAL_MARK * tokenizer.is_special(token_id) + tokenizer.token_bytes(token_id)
            for token_id in range(vocab_size)
        ]
        self._by_byte = {data[0]: id_ for id_, data in enumerate(self.tokens) if len(data) == 1}

    def __call__(self, text: str) -> list[int]:
        """Tokens that spell exactly `text`, even where the tokenizer would normalise it."""
        ids = self._tokenizer.encode_exactly(text)
        data = text.encode()
        if b"".join(self.tokens[id_] for id_ in ids if id_ < len(self.tokens)) == data:
            return ids
        return [self._by_byte[byte] for byte in data if byte in self._by_byte]


def _grammar(constraint: Constraint) -> str:
    values = _checked_values(constraint)
    from llguidance import LLMatcher, regex_to_lark

    if constraint.kind == "regex":
        if (len(values[0]) - len(values[0].rstrip("\\"))) % 2:
            raise InvalidRequestError("the regex ends with a lone backslash")
        # Whoever writes \d means 0 to 9, not every script's digits.
        return LLMatcher.grammar_from_lark(f"start: /{regex_to_lark(values[0], 'd') or '()'}/")
    if constraint.kind == "choices":
        options = " | ".join(json.dumps(value, ensure_ascii=False) for value in values)
        options = options.replace("\x7f", r"\u007f")  # JSON leaves it bare, and Lark refuses that
        return LLMatcher.grammar_from_lark(f"start: CHOICE\nCHOICE: {options}")
    schema = json.dumps(parse_schema(values[0]), ensure_ascii=False)
    require_unicode(schema, _NAMES["json_schema"])  # an escape can spell half a pair
    # Given free whitespace, a small model can fill its whole budget with it.
    layout = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
    try:
        return LLMatcher.grammar_from_json_schema(schema, overrides=layout)  # type: ignore[arg-type]
    except ValueError as error:
        raise InvalidRequestError(
            f"the JSON Schema cannot be used: {_one_line(str(error))}"
        ) from error


def _checked_values(constraint: Constraint) -> tuple[str, ...]:
    if constraint.kind not in _NAMES:
        raise InvalidRequestError(f"unknown kind of constraint {shorten(constraint.kind)}")
    name, values = _NAMES[constraint.kind], constraint.values
    if not values:
        raise InvalidRequestError(f"{name} is empty")
    if len(values) > 1 and constraint.kind != "choices":
        raise InvalidRequestError(f"{name} must be one string, not {len(values)}")
    size = sum(len(value) or 1 for value in values)
    check_limit(name, size, "characters", limits.MAX_CONSTRAINT_CHARACTERS)
    for value in values:
        require_unicode(value, name)
    return values


def _one_line(message: str) -> str:
    """llguidance quotes the grammar, which may be long, around the cause."""
    if cause := re.search(r"^error: (.*)", message, re.MULTILINE):
        message = cause[1]
    text = ascii(" ".join(message.split()))[1:-1]
    return text if len(text) <= 240 else f"{text[:120]} ... {text[-115:]}"
