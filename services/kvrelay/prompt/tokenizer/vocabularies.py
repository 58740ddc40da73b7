"""One small interface over the three tokenizer libraries. None of them parses special tokens."""

import base64
import re
from collections.abc import Iterator
from typing import Protocol

from kvrelay.prompt.folder import VocabularyFormat

_LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# tiktoken overflows its stack on very long runs of one kind, so Llama 3 cuts them at this length.
_LONGEST_RUN = 25_000
_BYTE_PIECE = re.compile(r"<0x([0-9A-F]{2})>")


class Vocabulary(Protocol):
    size: int

    def encode(self, text: str, spaced: bool) -> list[int]:
        """Encode plain text, behind SentencePiece's leading space if `spaced`."""

    def piece(self, token_id: int) -> bytes:
        """The bytes that an ordinary token below `size` stands for."""


def load_vocabulary(kind: VocabularyFormat, data: bytes) -> Vocabulary:
    if kind == "tokenizers":
        return TokenizersVocabulary(data)
    return TiktokenVocabulary(data) if kind == "tiktoken" else SentencePieceVocabulary(data)


class TokenizersVocabulary:
    """A tokenizer.json that adds no leading space by itself."""

    def __init__(self, data: bytes) -> None:
        from tokenizers import Tokenizer

        self._tokenizer = Tokenizer.from_buffer(data)
        self._tokenizer.encode_special_tokens = True  # that is, as text
        self._added = self._tokenizer.get_added_tokens_decoder()
        decoder = self._tokenizer.decoder
        self._byte_of = _byte_level_alphabet() if "ByteLevel" in repr(decoder) else None
        self.size: int = self._tokenizer.get_vocab_size()

    def encode(self, text: str, spaced: bool) -> list[int]:
        # Unlike `encode`, the batch call releases the GIL and skips the offsets.
        texts = [" " + text if spaced else text]
        return self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)[0].ids

    def piece(self, token_id: int) -> bytes:
        name = self._tokenizer.id_to_token(token_id) or ""
        if self._byte_of is None:
            return _sentencepiece_bytes(name)
        if token_id in self._added or not all(char in self._byte_of for char in name):
            return name.encode()
        return bytes(self._byte_of[char] for char in name)


class TiktokenVocabulary:
    """Llama 3's ranks: a line of base64 and a number for each token."""

    def __init__(self, data: bytes) -> None:
        import tiktoken

        lines = (line.split() for line in data.splitlines() if line.strip())
        ranks = {base64.b64decode(piece, validate=True): int(rank) for piece, rank in lines}
        # The library panics, rather than raising, on either of these faults.
        if sorted(ranks.values()) != list(range(len(ranks))):
            raise ValueError("the ranks do not count up from 0")
        if any(bytes([byte]) not in ranks for byte in range(256)):
            raise ValueError("some bytes have no token")
        self._encoding = tiktoken.Encoding(
            "llama3", pat_str=_LLAMA3_WORDS, mergeable_ranks=ranks, special_tokens={}
        )
        self.size = len(ranks)

    def encode(self, text: str, spaced: bool) -> list[int]:
        slices = _cut_long_runs(" " + text if spaced else text)
        return [token for part in slices for token in self._encoding.encode_ordinary(part)]

    def piece(self, token_id: int) -> bytes:
        return self._encoding.decode_single_token_bytes(token_id)


class SentencePieceVocabulary:
    def __init__(self, data: bytes) -> None:
        from sentencepiece import SentencePieceProcessor, sentencepiece_model_pb2

        self._spaced = SentencePieceProcessor(model_proto=data)
        model = sentencepiece_model_pb2.ModelProto.FromString(data)
        model.normalizer_spec.add_dummy_prefix = False
        self._bare = SentencePieceProcessor(model_proto=model.SerializeToString())
        self.size: int = self._spaced.get_piece_size()

    def encode(self, text: str, spaced: bool) -> list[int]:
        return (self._spaced if spaced else self._bare).encode(text)

    def piece(self, token_id: int) -> bytes:
        return _sentencepiece_bytes(self._bare.id_to_piece(token_id))


def _sentencepiece_bytes(name: str) -> bytes:
    if match := _BYTE_PIECE.fullmatch(name):
        return bytes.fromhex(match[1])
    return name.replace("▁", " ").encode()


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE spells a visible Latin-1 byte as itself, and the rest from U+0100 on."""
    visible = {*range(0x21, 0x7F), *range(0xA1, 0x100)} - {0xAD}
    others = [byte for byte in range(256) if byte not in visible]
    return {chr(byte): byte for byte in visible} | {
        chr(0x100 + index): byte for index, byte in enumerate(others)
    }


def _cut_long_runs(text: str) -> Iterator[str]:
    start = 0
    if len(text) > _LONGEST_RUN:
        for run in re.finditer(r"\s+|\S+", text):
            for cut in range(run.start() + _LONGEST_RUN, run.end(), _LONGEST_RUN):
                yield text[start:cut]
                start = cut
    yield text[start:]
