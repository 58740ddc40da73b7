"""Checks and compiles constraints for one tokenizer, each once."""

import threading
import time
from collections.abc import Callable
from functools import cached_property
from typing import TypeVar

from cachetools import LRUCache, cached
from llguidance import LLTokenizer, TokenizerWrapper

from kvrelay.core import limits
from kvrelay.core.children import BoundError, Children
from kvrelay.core.errors import InvalidRequestError, shorten
from kvrelay.core.sampling import Constraint
from kvrelay.prompt.checks import check_limit
from kvrelay.prompt.grammar.compiling import NAMES, compile_grammar, grammar_of, try_out
from kvrelay.prompt.grammar.matcher import Grammar, Matcher
from kvrelay.prompt.tokenizer.tokenizer import Tokenizer, require_unicode

T = TypeVar("T")

_KEPT = 128
# A compiled grammar's memory cannot be measured, but follows the time that compiling took.
_SECONDS_FOR_A_PLACE = 0.03
_SLOW_TO_COMPILE_SECONDS = 0.2
_SPECIAL_MARK = b"\xff"  # how llguidance knows a token that is not text


class Grammars:
    """Safe to share between threads. Calls for one constraint wait for the first of them."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._eos_ids = [token_id for token_id in tokenizer.eos_ids if token_id < vocab_size]
        self._specials = frozenset(
            token_id for token_id in tokenizer.specials.values() if token_id < vocab_size
        ).difference(self._eos_ids)
        self._children = Children(limits.MAX_GRAMMAR_MEMORY_BYTES, [try_out.__module__])
        self._changed = threading.Condition()
        self._refusals: LRUCache[Constraint, str | None] = LRUCache(_KEPT)
        self._compiled: LRUCache[Constraint, Grammar] = LRUCache(_KEPT, _places)
        self._refusal = cached(self._refusals, _itself, condition=self._changed)(self._try_out)
        self._grammar = cached(self._compiled, _itself, condition=self._changed)(self._compile)

    def load(self) -> None:
        """Index the vocabulary now, which holds the GIL for up to a second or two."""
        if self._eos_ids:
            _ = self._tokens

    def check(self, constraint: Constraint) -> None:
        """Raises InvalidRequestError if the constraint is malformed, unsupported or too large."""
        self._check_values(constraint)
        # Choices are plain strings, whose cost follows their size.
        if constraint.kind != "choices" and (refusal := self._refusal(constraint)):
            raise InvalidRequestError(refusal)

    def checks_at_once(self, constraint: Constraint) -> bool:
        """Whether `check` has nothing to compile."""
        with self._changed:
            return constraint.kind == "choices" or self._refusals.get(constraint, ...) is not ...

    def compile(self, constraint: Constraint) -> Grammar:
        """For a constraint that has passed `check`, here or on a gateway."""
        self._check_values(constraint)
        return self._grammar(constraint)

    def compiled(self, constraint: Constraint) -> Grammar | None:
        """What `compile` would give, if that takes no work."""
        with self._changed:
            return self._compiled.get(constraint)

    def matcher(self, constraint: Constraint) -> Matcher:
        return Matcher(self.compile(constraint))

    def _try_out(self, constraint: Constraint) -> str | None:
        try:
            self._in_a_child(try_out, constraint)
        except InvalidRequestError as error:
            return str(error)
        return None

    def _compile(self, constraint: Constraint) -> Grammar:
        # Reading a schema is Python, which would take turns with the engine for the GIL.
        text, tokens = self._in_a_child(grammar_of, constraint), self._tokens
        name, started = NAMES[constraint.kind], time.thread_time()
        start = compile_grammar(tokens, text, name)
        seconds = time.thread_time() - started
        return Grammar(start, name, seconds, seconds > _SLOW_TO_COMPILE_SECONDS, self._specials)

    def _in_a_child(self, work: Callable[[Constraint], T], constraint: Constraint) -> T:
        try:
            return self._children.call(limits.MAX_GRAMMAR_SECONDS, work, constraint)
        except BoundError as error:
            raise InvalidRequestError(
                f"{NAMES[constraint.kind]} is too complex: compiling it {error}"
            ) from None

    def _check_values(self, constraint: Constraint) -> None:
        if constraint.kind not in NAMES:
            raise InvalidRequestError(f"unknown kind of constraint {shorten(constraint.kind)}")
        name, values = NAMES[constraint.kind], constraint.values
        if not values:
            raise InvalidRequestError(f"{name} is empty")
        if len(values) > 1 and constraint.kind != "choices":
            raise InvalidRequestError(f"{name} must be one string, not {len(values)}")
        text = "".join(values)
        size = len(text) + values.count("")
        check_limit(name, size, "characters", limits.MAX_CONSTRAINT_CHARACTERS)
        require_unicode(text, name)
        if not self._eos_ids:
            raise InvalidRequestError("a constraint needs an EOS token, and this model has none")

    @cached_property
    def _tokens(self) -> LLTokenizer:
        tokens = _Tokens(self._tokenizer, self._vocab_size, self._eos_ids[0])
        return LLTokenizer(TokenizerWrapper(tokens), eos_token=self._eos_ids)


class _Tokens:
    """A tokenizer in the shape that llguidance asks for."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_id: int) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = eos_id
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


def _itself(constraint: Constraint) -> Constraint:
    return constraint


def _places(grammar: Grammar) -> float:
    return min(1 + grammar.seconds / _SECONDS_FOR_A_PLACE, _KEPT / 2)
