"""Mistral's Tekken tokenizer: its own file, and the tokenizer.json files made from it."""

import json
from typing import Any

from kvrelay.prompt.folder import TokenizerSettings
from kvrelay.prompt.tokenizer.vocabularies import LLAMA3_WORDS

_WORDS = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# Files up to version 7 need not list their special tokens.
_UNLISTED_SPECIALS = (
    "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] "
    "[/TOOL_RESULTS] [TOOL_CALLS] [IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] "
    "[SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT]"
)
# The bytes 0, 1 and "a" follow a thousand special tokens, as in no other vocabulary.
_LANDMARKS = {"Ā": 1000, "ā": 1001, "a": 1097}


def is_tekken(fields: dict[str, Any]) -> bool:
    return "config" in fields and "vocab" in fields


def read_tekken(fields: dict[str, Any]) -> tuple[bytes, TokenizerSettings]:
    """The vocabulary as a bundle stores it. The file has more tokens than its model does."""
    config = fields["config"]
    first_id = config["default_num_special_tokens"]
    count = config["default_vocab_size"] - first_id
    tokens = fields["vocab"][:count]
    if [token["rank"] for token in tokens] != list(range(count)):
        raise ValueError(f"the ranks do not count from 0 to {count - 1}")
    names = dict(enumerate(_UNLISTED_SPECIALS.split()))
    if listed := fields.get("special_tokens"):
        names = {token["rank"]: token["token_str"] for token in listed}
    specials = {names.get(id_, f"<SPECIAL_{id_}>"): id_ for id_ in range(first_id)}
    settings = TokenizerSettings(
        "tekken", specials, bos_id=specials["<s>"], eos_ids=(specials["</s>"],), bos_count=1
    )
    pieces = [token["token_bytes"] for token in tokens]
    stored = {"pattern": config["pattern"], "first_id": first_id, "tokens": pieces}
    return json.dumps(stored, sort_keys=True).encode(), settings


def mend_split(fields: dict[str, Any]) -> bool:
    """Give a tokenizer.json of Tekken's tokens the pattern that they were trained with.

    transformers' converter wrote its default, which is Llama 3's, until late in 2025.
    Returns whether anything changed.
    """
    mended = False
    vocabulary = fields["model"].get("vocab")
    if isinstance(vocabulary, dict) and _LANDMARKS.items() <= vocabulary.items():
        for step in (fields.get("pre_tokenizer") or {}).get("pretokenizers", []):
            if step.get("pattern") == {"Regex": LLAMA3_WORDS}:
                step["pattern"], mended = {"Regex": _WORDS}, True
    return mended
