"""Finds a model and opens it for export."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import huggingface_hub
from transformers import AutoConfig

from kvrelay.core.config import ModelConfig, VisionConfig
from kvrelay.core.config_files import read_json, require_supported
from kvrelay.core.errors import ModelError, shorten
from kvrelay.export.options import DEFAULT_CONTEXT, ExportOptions
from kvrelay.models.checkpoints.checkpoint import Checkpoint, SafetensorsCheckpoint
from kvrelay.models.checkpoints.meta import MetaCheckpoint
from kvrelay.models.checkpoints.meta_params import LONGEST_CONTEXT
from kvrelay.models.families import family_named, family_of
from kvrelay.models.family import Family
from kvrelay.models.pieces import Parts
from kvrelay.prompt.assets import write_assets
from kvrelay.prompt.folder import ImageSettings, PromptSettings

_WANTED_FILES = ["*.json", "*.jinja", "tokenizer.model", "model*.safetensors"]
_META_SHARDS = "consolidated.[0-9][0-9].pth"


@dataclass(frozen=True)
class Source:
    """`whole` describes the checkpoint, and `config` as much of it as is exported."""

    family: Family
    checkpoint: Checkpoint
    whole: ModelConfig
    config: ModelConfig
    write_prompt_assets: Callable[[Path], None]

    def parts(self) -> Parts:
        return self.family.parts(self.checkpoint, self.whole, self.config)


def open_source(model: str, options: ExportOptions) -> Source:
    """`model` is a Hugging Face id or folder, or a Meta checkpoint or its folder."""
    if checkpoint := _find_meta_checkpoint(model):
        return _open_meta(checkpoint, options)
    if options.params:
        raise ModelError(f"--params is for a Meta checkpoint, and {shorten(model, 200)} is not one")
    return _open_hugging_face(model, options)


def _open_hugging_face(model: str, options: ExportOptions) -> Source:
    local = Path(model).exists()
    # The config comes first, to refuse an unsupported model before its weights are fetched.
    family, whole = read_config(Path(model) if local else _download(model, ["config.json"]))
    config = _with_context(whole, options.max_seq_length, whole.text.context)
    if options.text_only or config.vision is None:
        config = family.without_images(config)
    folder = Path(model) if local else _download(model, _WANTED_FILES)
    checkpoint = SafetensorsCheckpoint(folder)
    images = family.image_settings(folder, whole)
    write = partial(_write_prompt_assets, folder, images, config, options)
    return Source(family, checkpoint, whole, config, write)


def _find_meta_checkpoint(model: str) -> Path | None:
    path = Path(model)
    if path.suffix in (".pth", ".pt") and not path.exists():
        raise ModelError(f"the checkpoint {shorten(model, 200)} does not exist")
    if path.is_file() and not path.match(_META_SHARDS):
        return path
    folder = path.parent if path.is_file() else path
    if len(shards := sorted(folder.glob(_META_SHARDS))) > 1:
        raise ModelError(
            f"{folder} holds a checkpoint in {len(shards)} model-parallel parts, which is not "
            "supported; use the model's Hugging Face form"
        )
    if path.is_file():
        return path
    found = shards or sorted(folder.glob("consolidated.pth"))
    return found[0] if found and not (folder / "config.json").exists() else None


def _open_meta(path: Path, options: ExportOptions) -> Source:
    params = Path(options.params or path.with_name("params.json"))
    if not params.exists():
        raise ModelError(
            f"{path} is taken for a Meta checkpoint, but has no params.json beside it; "
            "name that file with --params, or give a Hugging Face model as its folder"
        )
    checkpoint = MetaCheckpoint(path, read_json(params))
    # The format does not record the context that the model was trained for.
    config = _with_context(checkpoint.config, options.max_seq_length, LONGEST_CONTEXT)
    write = partial(_write_prompt_assets, path, None, config, options)
    return Source(family_named(config.family), checkpoint, config, config, write)


def _write_prompt_assets(
    source: Path,
    images: ImageSettings | None,
    config: ModelConfig,
    options: ExportOptions,
    out: Path,
) -> None:
    tokenizer = Path(options.tokenizer) if options.tokenizer else None
    write_assets(source, out, tokenizer=tokenizer, metadata=options.metadata, images=images)
    settings = PromptSettings.read(out)
    if config.vision is None:
        replace(settings, images=None).write(out)
    elif settings.images:
        _require_same_tiles(settings.images, config.vision)
    for token in (settings.tokenizer.bos_id or 0, *settings.tokenizer.eos_ids):
        if token >= config.text.vocab_size:
            raise ModelError(
                f"the BOS or EOS id {token} is outside the model's {config.text.vocab_size} "
                "tokens; check --tokenizer and --metadata"
            )


def _require_same_tiles(images: ImageSettings, vision: VisionConfig) -> None:
    for name, theirs, ours in (
        ("tile size", images.tile_size, vision.tile_size),
        ("max_image_tiles", images.max_tiles, vision.options.get("max_tiles", images.max_tiles)),
    ):
        if theirs != ours:
            raise ModelError(f"the image processor's {name} is {theirs}, but the model's is {ours}")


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


def read_config(folder: Path) -> tuple[Family, ModelConfig]:
    fields = read_json(folder / "config.json")
    family = family_of(fields.get("model_type"))
    require_supported(fields, "quantization_config", None)
    try:
        return family, family.read_config(AutoConfig.for_model(**fields).to_dict())
    except ModelError:
        raise
    except Exception as error:  # transformers' validators have error types of their own
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:300]
        raise ModelError(f"cannot use {folder / 'config.json'}: {cause}") from error


def _with_context(config: ModelConfig, wanted: int | None, limit: int) -> ModelConfig:
    if wanted is not None and not 2 <= wanted <= limit:
        raise ModelError(f"--max-seq-length must be from 2 to this model's {limit}, not {wanted}")
    context = wanted or min(config.text.context, DEFAULT_CONTEXT)
    return replace(config, text=replace(config.text, context=context))
