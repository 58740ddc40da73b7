"""Encodes text to token ids and decodes it again, in the same way for every tokenizer format.

Text is split at special tokens, and each *run* of plain text between them is encoded on its own.
"""

import copy
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import groupby, pairwise
from os.path import commonprefix
from pathlib import Path
from typing import TYPE_CHECKING

from kvrelay.core.errors import BundleError, InvalidRequestError, ModelError, one_line, shorten
from kvrelay.core.prompt_settings import VOCABULARY_FILES, PromptSettings, TokenizerSettings
from kvrelay.core.validation import require_unicode
from kvrelay.tokenizer.slices import encode_in_slices
from kvrelay.tokenizer.vocabularies import Vocabulary, load_vocabulary

if TYPE_CHECKING:  # the child process that compiles grammars has no use for bundles
    from kvrelay.core.bundle import Bundle

_BRACKETED = re.compile(r"[<\[].+[>\]]")
_WORD = re.compile(r"(?:header_id|[a-z]+)")
_TURN_WORDS = frozenset(
    {"system", "developer", "user", "human", "prompter", "assistant", "model", "bot", "chatbot"}
    | {"turn", "role", "header_id", "inst", "im", "eot", "eom"}
)


def marks_a_turn(name: str) -> bool:
    """Whether an added token opens or closes a turn, judged by names such as `<start_of_turn>`.

    Tokenizer files do not say: DeepSeek's declare their role markers just as they do `<think>`.
    """
    words = _WORD.findall(name.lower())
    is_about_turns = words == ["end"] or not _TURN_WORDS.isdisjoint(words)
    return is_about_turns and _BRACKETED.fullmatch(name) is not None


def looks_like_a_tag(name: str) -> bool:
    """Whether an added token looks like `<tool_call>`, rather than like a word or white space."""
    has_bracket = name.startswith(("<", "[", "\uff5c")) or name.endswith((">", "]"))
    return has_bracket and any(map(str.isalpha, name))


def any_of(names: Iterable[str]) -> re.Pattern[str]:
    """A regex with one group, which matches the longest of the names."""
    ordered = sorted(filter(None, names))
    return re.compile(f"({_as_a_tree(ordered) if ordered else '(?!)'})")


def split_at(text: str, names: re.Pattern[str], ids: Mapping[str, int]) -> Iterator[str | int]:
    """The ids of the names in `text`, and the runs between them. `names` is from `any_of`."""
    for index, piece in enumerate(names.split(text)):
        if piece:
            yield ids[piece] if index % 2 else piece


def _as_a_tree(names: list[str]) -> str:
    """A regex shaped as a trie. A flat one would try each of Mistral's 1,000 names at every `<`."""
    shared = commonprefix(names)  # noqa: RUF071 - these are no paths
    rests = [name[len(shared) :] for name in names if name != shared]
    branches = [_as_a_tree(list(group)) for _, group in groupby(rests, key=lambda rest: rest[0])]
    if not branches:
        return re.escape(shared)
    return f"{re.escape(shared)}(?:{'|'.join(branches)}){'?' if shared in names else ''}"


class Tokenizer:
    """A model's tokenizer. Safe to share between threads.

    `specials` are the tokens that plain text can never become: those declared special, and the
    added tokens that mark turns. `words` are the other added tokens.
    """

    def __init__(self, vocabulary: Vocabulary, settings: TokenizerSettings) -> None:
        self._vocabulary = vocabulary
        self._settings = settings
        self.bos_id = settings.bos_id
        self.eos_ids = settings.eos_ids
        self.adds_space = settings.space_prefix != "never" and vocabulary.can_space
        self._names = {token_id: name for name, token_id in settings.specials.items()}
        words = {word: id_ for word, id_ in settings.words.items() if id_ not in self._names}
        self._word_bytes = {id_: word.replace("▁", " ").encode() for word, id_ in words.items()}
        # Making a token special makes it end a run. If runs get a leading space that would change
        # the ids, so there only tokens that already end a run are candidates.
        added = words if self.adds_space else {**vocabulary.words, **words}
        turn_markers = {
            name: id_
            for name, id_ in added.items()
            if marks_a_turn(name) or (id_ in self.eos_ids and not name.isspace())
        }
        self._words = words
        self._reserve(turn_markers | settings.specials)
        self._tags: frozenset[str] = frozenset()
        self._any_tag = any_of(())
        self._inside_runs: frozenset[int] = frozenset()

    def _reserve(self, specials: dict[str, int]) -> None:
        self.specials = specials
        self._reserved = {token_id: name for name, token_id in specials.items()}
        self._any_special = any_of(specials)
        self._words = {word: id_ for word, id_ in self._words.items() if id_ not in self._reserved}
        self._any_word = any_of(self._words)
        words = {**self._vocabulary.words, **self._words}
        self.words = {word: id_ for word, id_ in words.items() if id_ not in self._reserved}

    def with_tags(self, tags: Collection[str]) -> "Tokenizer":
        """A copy for chats, which treats the added tokens in `tags` as special."""
        other = self.reserving({tag: self.words[tag] for tag in tags})
        other._inside_runs = frozenset(self.words[tag] for tag in tags if tag not in self._words)
        return other

    def reserving(self, tokens: Mapping[str, int]) -> "Tokenizer":
        """A copy in which plain text cannot become these tokens either."""
        other = copy.copy(self)
        other._tags = self._tags | (tokens.keys() - self.specials.keys())
        other._any_tag = any_of(other._tags)
        other._reserve({**self.specials, **tokens})
        return other

    def token_named(self, name: str) -> int | None:
        """The id of the one token with this name, whether it is special, added or ordinary."""
        if (added := self.specials.get(name, self.words.get(name))) is not None:
            return added
        text = name.replace("▁", " ")
        ids = self.encode_exactly(text)
        return ids[0] if len(ids) == 1 and self.token_bytes(ids[0]) == text.encode() else None

    @classmethod
    def load(cls, folder: Path, settings: TokenizerSettings | None = None) -> "Tokenizer":
        """Read a bundle's prompt folder. An adapter can have `settings` of its own."""
        settings = settings or PromptSettings.read(folder).tokenizer
        path = folder / VOCABULARY_FILES[settings.format]
        try:
            return cls(load_vocabulary(settings.format, path.read_bytes()), settings)
        except Exception as error:  # tokenizers raises nothing narrower
            raise BundleError(
                f"{path} cannot be read ({one_line(error)}); "
                "write the bundle again with: kvrelay export"
            ) from error

    def encode(
        self, text: str, *, bos: int | None = None, eos: int | None = None, first: bool = True
    ) -> list[int]:
        """Encode a raw prompt, in which a special token's name means that token.

        `bos` and `eos` are the numbers of those tokens to add; None is the model's default. A BOS
        that the text begins with counts as one. `first` is false for text that continues a prompt.
        """
        require_unicode(text, "the prompt")
        ids: list[int] = []
        for piece in self._trimmed(self.split(text)):
            if isinstance(piece, int):
                ids.append(piece)
            else:
                ids += self.encode_run(piece, first=first and not ids)
        bos = self._settings.bos_count if bos is None else bos
        eos = self._settings.eos_count if eos is None else eos
        if (bos > 0 and self.bos_id is None) or (eos > 0 and not self.eos_ids):
            raise InvalidRequestError("the tokenizer has no BOS or EOS token to add to the prompt")
        if self.bos_id is not None:
            ids[:0] = [self.bos_id] * (bos - (ids[:1] == [self.bos_id]))
        return ids + list(self.eos_ids[:1]) * eos

    def split(self, text: str) -> Iterator[str | int]:
        """The special tokens that `text` names, as ids, and the runs of text between them."""
        return split_at(text, self._any_special, self.specials)

    def trim(self, text: str, after: int | None, before: int | None) -> str:
        """Strip the white space that the tokens on either side of `text` swallow."""
        text = text.lstrip() if after in self._settings.strips_right else text
        return text.rstrip() if before in self._settings.strips_left else text

    def _trimmed(self, pieces: Iterable[str | int]) -> Iterator[str | int]:
        after, run = None, ""
        for piece in pieces:
            if isinstance(piece, str):
                run = piece
            else:
                yield from (self.trim(run, after, piece), piece)
                after, run = piece, ""
        yield self.trim(run, after, None)

    def encode_run(self, text: str, *, first: bool, after: int | None = None) -> list[int]:
        """Encode plain text that opens the prompt, or else comes `after` a special token."""
        prefix = self._settings.space_prefix
        is_spaced = prefix == "always" or (prefix == "first" and first)
        goes_on = after in self._inside_runs  # the vocabulary finds that tag itself
        return self._encode_plain(text, is_spaced and not goes_on, prefix == "always")

    def encode_exactly(self, text: str) -> list[int]:
        """Encode plain text with no space added."""
        return self._encode_plain(text, space_first=False, space_later=False)

    def _encode_plain(self, text: str, space_first: bool, space_later: bool) -> list[int]:
        """The flags give a leading space to the first run, and to each that follows a word."""
        ids: list[int] = []
        pieces = split_at(text, self._any_word, self._words) if self._words else [text]
        for piece in self._trimmed(pieces):
            if isinstance(piece, int):
                ids.append(piece)
            elif piece:
                may_space = self._settings.space_doubles or not piece.startswith((" ", "▁"))
                spaced = may_space and (space_later if ids else space_first)
                # A cut inside each tag keeps the vocabulary from finding it.
                cuts = (tag.start() + 1 for tag in self._any_tag.finditer(piece))
                for start, stop in pairwise((0, *cuts, len(piece))):
                    text, is_first = piece[start:stop], spaced and not start
                    ids += self._as_text(encode_in_slices(self._vocabulary.encode, text, is_first))
        return ids

    def _as_text(self, ids: list[int]) -> list[int]:
        """Spell out, letter by letter, each special token that the library made of plain text."""
        expanded = {id_: self._by_character(id_) for id_ in set(ids) if id_ in self._reserved}
        return [each for id_ in ids for each in expanded.get(id_, (id_,))] if expanded else ids

    def _by_character(self, token_id: int) -> list[int]:
        name, encode = self._reserved[token_id], self._vocabulary.encode
        letters = [id_ for letter in name for id_ in encode(letter, False)]
        # <unk> also stands for unknown characters, and must then stay.
        is_named = token_id in encode(name, False) and token_id not in letters
        return letters if is_named else [token_id]

    def is_special(self, token_id: int) -> bool:
        """Whether the token is a control token, which adds no text to an answer."""
        return token_id in self._names or token_id in self.eos_ids

    def token_bytes(self, token_id: int) -> bytes:
        """A token's bytes, or a special token's name. Ids past the vocabulary give no bytes."""
        if token_id in self._names:
            return self._names[token_id].encode()
        if token_id in self._word_bytes:
            return self._word_bytes[token_id]
        return self._vocabulary.piece(token_id) if 0 <= token_id < self._vocabulary.size else b""

    def decode(self, token_ids: Iterable[int], *, continues: bool = False) -> str:
        """The text without special tokens. With `continues`, a leading space is kept."""
        data = b"".join(self.token_bytes(id_) for id_ in token_ids if not self.is_special(id_))
        text = data.decode(errors="replace")
        return text.removeprefix(" ") if self.adds_space and not continues else text


def require_same_tokens(target: "Bundle", draft: "Bundle") -> None:
    """Raise ModelError unless a draft model's text tokens have the same bytes as its target's.

    Chat templates, vocabulary padding and the names of special tokens may differ. They vary within
    a family, and do speculation no harm.
    """
    if draft.fingerprint.tokenizer == target.fingerprint.tokenizer:
        return
    ours, theirs = Tokenizer.load(target.prompt_folder), Tokenizer.load(draft.prompt_folder)
    for token in range(min(target.config.text.vocab_size, draft.config.text.vocab_size)):
        our, their = ours.token_bytes(token), theirs.token_bytes(token)
        is_text = not (ours.is_special(token) or theirs.is_special(token))
        if is_text and our and their and our != their:
            raise ModelError(
                f"the draft model {draft.name} has another tokenizer than {target.name}: token "
                f"{token} is {_shown(their)}, not {_shown(our)}; choose a smaller model of the "
                "same family"
            )


def _shown(data: bytes) -> str:
    return shorten(data.decode(errors="replace"))
