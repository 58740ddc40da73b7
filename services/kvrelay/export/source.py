"""Finds a model and opens it for export."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import huggingface_hub
from transformers import AutoConfig

from kvrelay.core.cache import DEFAULT_CONTEXT, ExportOptions
from kvrelay.core.config import ModelConfig
from kvrelay.core.errors import ModelError, shorten
from kvrelay.models.checkpoint import Checkpoint, SafetensorsCheckpoint, read_json
from kvrelay.models.families import family_of
from kvrelay.models.family import require_supported
from kvrelay.prompt.assets import write_assets

_WANTED_FILES = ["*.json", "*.jinja", "tokenizer.model", "model*.safetensors"]


@dataclass(frozen=True)
class Source:
    config: ModelConfig
    checkpoint: Checkpoint
    write_prompt_assets: Callable[[Path], None]


def open_source(model: str, options: ExportOptions) -> Source:
    """`model` is a local folder or a Hugging Face id."""
    local = Path(model).exists()
    # The config comes first, so that an unsupported model is refused before its weights are fetched.
    config = _read_config(Path(model) if local else _download(model, ["config.json"]))
    folder = Path(model) if local else _download(model, _WANTED_FILES)
    config = _with_context(config, options.max_seq_length)
    return Source(config, SafetensorsCheckpoint(folder), partial(write_assets, folder))


def _download(model: str, patterns: list[str]) -> Path:
    try:
        return Path(
            huggingface_hub.snapshot_download(model, allow_patterns=patterns, ignore_patterns="*/*")
        )
    except Exception as error:  # the Hub client also lets its HTTP library's errors through
        cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise ModelError(
            f"{shorten(model, 200)} is neither a local path nor a model that could be "
            f"downloaded from Hugging Face: {cause[:200]}"
        ) from error


def _read_config(folder: Path) -> ModelConfig:
    fields = read_json(folder / "config.json")
    family = family_of(fields.get("model_type"))
    require_supported(fields, "quantization_config", None)
    try:
        return family.read_config(AutoConfig.for_model(**fields).to_dict())
    except ModelError:
        raise
    except Exception as error:  # transformers' validators have error types of their own
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:300]
        raise ModelError(f"cannot use {folder / 'config.json'}: {cause}") from error


def _with_context(config: ModelConfig, wanted: int | None) -> ModelConfig:
    limit = config.text.context
    if wanted is not None and not 2 <= wanted <= limit:
        raise ModelError(f"--max-seq-length must be from 2 to this model's {limit}, not {wanted}")
    return replace(config, text=replace(config.text, context=wanted or min(limit, DEFAULT_CONTEXT)))
