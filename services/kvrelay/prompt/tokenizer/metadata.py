"""Applies `--metadata`, which overrides what a tokenizer says about BOS and EOS."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from kvrelay.core.errors import ModelError, shorten
from kvrelay.prompt.folder import TokenizerSettings

METADATA_KEYS = (
    "get_bos_id",
    "get_eos_id",
    "get_eos_ids",
    "get_n_bos",
    "get_n_eos",
    "append_eos_to_prompt",
)
_MOST_REPEATS = 16


def apply_metadata(settings: TokenizerSettings, metadata: Mapping[str, Any]) -> TokenizerSettings:
    """A raw prompt ends with `get_n_eos` EOS tokens only if `append_eos_to_prompt` is set."""
    values = {key: _numbers(key, value) for key, value in metadata.items()}
    bos_id = values["get_bos_id"][0] if "get_bos_id" in values else settings.bos_id
    eos_ids = values.get("get_eos_ids") or values.get("get_eos_id") or settings.eos_ids
    (bos_count,) = values.get("get_n_bos", (settings.bos_count,))
    (appends,) = values.get("append_eos_to_prompt", (settings.eos_count,))
    (eos_count,) = values.get("get_n_eos", (1,)) if appends else (0,)
    if max(bos_count, eos_count) > _MOST_REPEATS:
        raise ModelError(f"get_n_bos and get_n_eos in the metadata must be at most {_MOST_REPEATS}")
    if (bos_count and bos_id is None) or (eos_count and not eos_ids):
        raise ModelError("the metadata adds a BOS or EOS token without get_bos_id or get_eos_ids")
    return replace(
        settings, bos_id=bos_id, eos_ids=eos_ids, bos_count=bos_count, eos_count=eos_count
    )


def _numbers(key: str, value: Any) -> tuple[int, ...]:
    if key not in METADATA_KEYS:
        raise ModelError(
            f"unknown metadata key {shorten(key)}; the keys are {', '.join(METADATA_KEYS)}"
        )
    numbers = value if key == "get_eos_ids" and isinstance(value, list | tuple) else [value]
    if not numbers or not all(isinstance(number, int) and number >= 0 for number in numbers):
        raise ModelError(f"{key} in the metadata must be whole and not negative: {shorten(value)}")
    return tuple(map(int, numbers))
