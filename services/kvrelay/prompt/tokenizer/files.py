"""Reads the five tokenizer formats. The format is told from the content, not the file's name."""

import codecs
import json
import re
import struct
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from kvrelay.core.errors import ModelError
from kvrelay.prompt.folder import TokenizerSettings
from kvrelay.prompt.model_files import AddedToken
from kvrelay.prompt.tokenizer import tekken
from kvrelay.prompt.tokenizer.vocabularies import Vocabulary, load_vocabulary

_LLAMA3_NAMED = (
    "begin_of_text end_of_text reserved_special_token_0 reserved_special_token_1 "
    "finetune_right_pad_id step_id start_header_id end_header_id eom_id eot_id python_tag image"
)
_LLAMA3_SPECIALS = 256
# In any of the encodings that `json.loads` takes.
_JSON_OPENING = re.compile(rb'[\xef\xbb\xbf\xfe\xff\s\0]*\{[\s\0]*"')
_TIKTOKEN_OPENING = re.compile(rb"\s*[A-Za-z0-9+/]+=* \d+\s")
_LLAMA2C_HEADER = struct.Struct("<4I")  # pieces, BOS, EOS, the longest piece's bytes
_LLAMA2C_PIECE = struct.Struct("<fI")  # score, bytes


class TokenizerFile(NamedTuple):
    """A vocabulary as a bundle stores it, and what the file alone says about its use."""

    data: bytes
    settings: TokenizerSettings
    tekken_version: str | None = None


def read_tokenizer_file(
    path: Path, config: dict[str, Any], added: Sequence[AddedToken]
) -> tuple[TokenizerFile, Vocabulary]:
    """`config` and `added` are from the files beside it. Only SentencePiece needs either."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ModelError(f"the tokenizer {path} cannot be read: {error.strerror}") from error
    try:
        file = _read(data, config, added)
        return file, load_vocabulary(file.settings.format, file.data)
    except Exception as error:  # tokenizers raises nothing narrower
        raise ModelError(
            f"{path} is not a usable tokenizer.json, Tekken, tiktoken, SentencePiece or "
            f"llama2.c tokenizer: {' '.join(str(error).split())[:120]}"
        ) from error


def _read(data: bytes, config: dict[str, Any], added: Sequence[AddedToken]) -> TokenizerFile:
    if _JSON_OPENING.match(data):
        fields = json.loads(data)
        if tekken.is_tekken(fields):
            return TokenizerFile(*tekken.read_tekken(fields), fields["config"].get("version"))
        tekken.mend_split(fields)
        return _from_json(fields)
    if _TIKTOKEN_OPENING.match(text := data.removeprefix(codecs.BOM_UTF8)):
        return _from_tiktoken(text)
    return _from_sentencepiece(_llama2c_as_sentencepiece(data) or data, config, added)


def _from_json(fields: dict[str, Any]) -> TokenizerFile:
    """The file's own steps are what the model was trained with, whatever class a config names."""
    from tokenizers import Tokenizer

    fields |= {"truncation": None, "padding": None}
    if fields.get("decoder") is None:
        raise ValueError("it has no decoder")
    probe = Tokenizer.from_str(json.dumps(fields)).encode("a")
    starts, ends = probe.special_tokens_mask[:1] == [1], probe.special_tokens_mask[-1:] == [1]
    added = fields.get("added_tokens", [])
    settings = TokenizerSettings(
        "tokenizers",
        {token["content"]: token["id"] for token in added if token["special"]},
        bos_id=probe.ids[0] if starts else None,
        eos_ids=(probe.ids[-1],) if ends else (),
        bos_count=int(starts),
        eos_count=int(ends),
        strips_left=tuple(token["id"] for token in added if token["lstrip"]),
        strips_right=tuple(token["id"] for token in added if token["rstrip"]),
    )
    settings = _take_out_space_prefix(fields, settings)
    if settings.space_prefix != "never":
        # The space must not land before these. One that is normalized is found after it is added.
        words = [token for token in added if not token["special"]]
        words = [token for token in words if not (token["normalized"] and settings.space_doubles)]
        settings = replace(settings, words={token["content"]: token["id"] for token in words})
    return TokenizerFile(json.dumps(fields, sort_keys=True).encode(), settings)


def _take_out_space_prefix(
    fields: dict[str, Any], settings: TokenizerSettings
) -> TokenizerSettings:
    """Move the leading space from the file to the settings, since runs are encoded one by one."""
    steps = _steps(fields.get("normalizer"), "normalizers")
    kept = [step for step in steps if step != {"type": "Prepend", "prepend": "▁"}]
    if kept != steps:
        fields["normalizer"] = {"type": "Sequence", "normalizers": kept}
        settings = replace(settings, space_prefix="always", space_doubles=True)
    for step in _steps(fields.get("pre_tokenizer"), "pretokenizers"):
        if step["type"] == "Metaspace":
            default = "always" if step.pop("add_prefix_space", True) else "never"
            if (scheme := step.get("prepend_scheme", default)) != "never":
                settings = replace(settings, space_prefix=scheme)
            step["prepend_scheme"] = "never"
    return settings


def _steps(stage: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    return stage.get(key, [stage]) if stage else []


def _spaced_as_configured(settings: TokenizerSettings, config: dict[str, Any]) -> TokenizerSettings:
    if config.get("add_prefix_space") is False:
        return replace(settings, space_prefix="never")
    legacy = config.get("legacy")
    return replace(settings, space_prefix="always" if legacy else "first", space_doubles=False)


def _from_tiktoken(data: bytes) -> TokenizerFile:
    lines = [line.strip() for line in data.splitlines() if line.strip()]
    names = _LLAMA3_NAMED.split()
    names += [f"reserved_special_token_{2 + n}" for n in range(_LLAMA3_SPECIALS - len(names))]
    specials = {f"<|{name}|>": token_id for token_id, name in enumerate(names, len(lines))}
    settings = TokenizerSettings(
        "tiktoken", specials, bos_id=specials["<|begin_of_text|>"], bos_count=1
    )
    return TokenizerFile(b"\n".join(lines) + b"\n", settings)


def _from_sentencepiece(
    data: bytes, config: dict[str, Any], added: Sequence[AddedToken]
) -> TokenizerFile:
    from sentencepiece import SentencePieceProcessor, sentencepiece_model_pb2

    model = SentencePieceProcessor(model_proto=data)
    specials = {
        model.id_to_piece(token_id): token_id
        for token_id in range(model.get_piece_size())
        if model.is_control(token_id) or model.is_unknown(token_id)
    }
    specials |= {token.name: token.id for token in added if token.special}
    spec = sentencepiece_model_pb2.ModelProto.FromString(data).normalizer_spec
    has_bos = model.bos_id() >= 0
    settings = TokenizerSettings(
        "sentencepiece",
        specials,
        bos_id=model.bos_id() if has_bos else None,
        eos_ids=(model.eos_id(),) if model.eos_id() >= 0 else (),
        bos_count=int(has_bos and config.get("add_bos_token") is not False),
        eos_count=int(config.get("add_eos_token") is True),
        space_prefix="always" if spec.add_dummy_prefix else "never",
        space_doubles=True,
        words={token.name: token.id for token in added if token.name not in specials},
    )
    return TokenizerFile(data, _spaced_as_configured(settings, config) if config else settings)


def _llama2c_as_sentencepiece(data: bytes) -> bytes | None:
    """A tokenizer.bin lists a SentencePiece BPE model's pieces and scores: rebuild that model."""
    from sentencepiece import sentencepiece_model_pb2

    if len(data) < _LLAMA2C_HEADER.size:
        raise ValueError("it is too short")
    count, bos, eos, longest = _LLAMA2C_HEADER.unpack_from(data)
    if not (max(bos, eos) < count <= len(data) // _LLAMA2C_PIECE.size and longest < 1 << 16):
        return None
    model = sentencepiece_model_pb2.ModelProto()
    kinds = model.SentencePiece
    offset = _LLAMA2C_HEADER.size
    while offset < len(data):
        score, length = _LLAMA2C_PIECE.unpack_from(data, offset)
        offset += _LLAMA2C_PIECE.size + length
        name = data[offset - length : offset].decode().replace(" ", "▁")
        piece = model.pieces.add(piece=name, score=score)
        if name in ("<unk>", "<s>", "</s>", "<pad>"):
            piece.type = kinds.UNKNOWN if name == "<unk>" else kinds.CONTROL
        elif re.fullmatch(r"<0x[0-9A-F]{2}>", name):
            piece.type = kinds.BYTE
            model.trainer_spec.byte_fallback = True
    if offset > len(data) or len(model.pieces) < count:
        raise ValueError("it is cut short")
    model.trainer_spec.model_type = model.trainer_spec.BPE
    model.normalizer_spec.remove_extra_whitespaces = False
    return model.SerializeToString(deterministic=True)
