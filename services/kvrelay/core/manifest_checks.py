"""Checks what a manifest says of its files and pieces, before any of them is opened or fetched.

A bundle's author can write any checksum, so nothing here rests on one. Each raises ValueError.
"""

import math
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from kvrelay.core.errors import shorten
from kvrelay.core.limits import MIB
from kvrelay.core.stored_values import require, require_plain_numbers, require_within

Json = Mapping[str, Any]

MAX_MANIFEST_BYTES = 64 * MIB
MAX_PROMPT_BYTES = 256 * MIB  # in all of prompt/. A large tokenizer has a tenth of this
_FILE_NAME = re.compile(r"(prompt/)?\w[\w.-]{0,127}", re.ASCII)
_SHA256 = re.compile(r"[0-9a-f]{64}")
_ITEM_BYTES = {"bool": 1, "uint8": 1, "int8": 1, "float16": 2, "int32": 4, "float32": 4, "int64": 8}
_ALIGNMENT = 64  # of each packed tensor
_LARGEST_FILE = 1 << 50
_HADAMARD_SIZES = (0, 1, 2, 4, 8, 16, 32, 64)


def check_files(files: Json) -> None:
    """No name can lead out of the folder, or act as a pattern in a download."""
    for name, record in files.items():
        require(_FILE_NAME.fullmatch(name), f"{shorten(name)} cannot be the name of a file in it")
        require_within(f"the size of {name}", record["size"], 0, _LARGEST_FILE)
        require(_SHA256.fullmatch(record["sha256"]), f"{name} has no SHA-256")
    size = sum(record["size"] for name, record in files.items() if "/" in name)
    require_within("the size of prompt/", size, 0, MAX_PROMPT_BYTES)


def check_texts(manifest: Json, is_foreign: bool) -> None:
    """They are shown in messages and commands, where a stranger's must be one plain line."""
    flags = manifest.get("export_flags", [])
    require(isinstance(flags, list), "export_flags is not a list")
    names = manifest["model"], manifest["config"]["family"], manifest.get("local_path") or ""
    towers = manifest["config"].get("unused_towers", ())
    for text in (*names, *flags, *towers, *manifest["fingerprint"].values()):
        require(isinstance(text, str), f"{shorten(text)} is not text")
        is_plain = text.isprintable() and len(text) <= 4096
        require(is_plain or not is_foreign, f"{shorten(text)} is not one short line of text")
    require(not manifest["model"].startswith("-") or not is_foreign, "its model is named as a flag")
    require_within("reader_version", manifest.get("reader_version", 0), 0, 1 << 16)


def check_pieces(pieces: Mapping[str, Json], files: Json) -> None:
    """No bytes belong to two pieces, so a small file cannot ask for much memory or time."""
    claimed: Counter[str] = Counter()
    for name, entry in (*pieces.items(), *_matmuls_in(pieces)):
        what = f"the piece {shorten(name)}"
        for file in entry["weights"], entry.get("program", entry["weights"]):
            require(file in files, f"{what} is in {shorten(file)}, which is not among the files")
        for options in entry.get("options", {}), entry.get("description", {}).get("options", {}):
            _check_options(what, options)
        size = files[entry["weights"]]["size"]
        if "program" in entry or "tensors" not in entry:
            claimed[entry["weights"]] += size
        else:
            places = entry["tensors"].items()
            sizes = (_checked_size(f"{shorten(key)} of {what}", it, size) for key, it in places)
            claimed[entry["weights"]] += sum(sizes)
    for file, size in claimed.items():
        require(size <= files[file]["size"], f"its pieces overlap in {file}")


def programs_in(pieces: Mapping[str, Json]) -> list[Any]:
    """The entries that have a program: whole pieces, and the matmuls of a vision tower's layers."""
    whole = [entry for entry in pieces.values() if "program" in entry]
    return whole + [entry for _, entry in _matmuls_in(pieces)]


def _matmuls_in(pieces: Mapping[str, Json]) -> list[tuple[str, Json]]:
    return [each for entry in pieces.values() for each in entry.get("matmuls", {}).items()]


def _check_options(what: str, options: Json) -> None:
    require_plain_numbers(what, dict(options))
    if (eps := options.get("eps")) is not None:
        require_within(f"eps in {what}", eps, 0.0, 1.0)
    for size in (options.get(key, 0) for key in ("hadamard", "expert_hadamard")):
        require(size in _HADAMARD_SIZES, f"{what} has a Hadamard transform of {shorten(size)}")


def _checked_size(what: str, place: Json, file_size: int) -> int:
    """The bytes of a packed tensor."""
    dtype, shape, offset = place["dtype"], place["shape"], place["offset"]
    require(dtype in _ITEM_BYTES, f"{what} cannot have the type {shorten(dtype)}")
    require(isinstance(shape, list) and len(shape) <= 4, f"{what} has no shape")
    for length in shape:
        require_within(f"a length of {what}", length, 0, file_size)
    size = _ITEM_BYTES[dtype] * math.prod(shape)
    require_within(f"the offset of {what}", offset, 0, file_size)
    require(offset + size <= file_size, f"{what} lies outside its file")
    require(offset % _ALIGNMENT == 0, f"{what} is not aligned to {_ALIGNMENT} bytes")
    return size
