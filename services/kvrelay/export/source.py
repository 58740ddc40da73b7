"""Finds a model and opens it for export."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from transformers import AutoConfig

from kvrelay.core.config import ModelConfig, VisionConfig
from kvrelay.core.config_files import read_json, require_supported
from kvrelay.core.errors import ModelError, shorten
from kvrelay.export import hub
from kvrelay.export.formats import missing_file, refuse_other_file, weights_names
from kvrelay.export.options import ExportOptions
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
    generation_config: dict[str, Any] = field(default_factory=dict)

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
    # The config comes first, to refuse an unsupported model before its weights are fetched.
    config_file = _find_file(model, ["config.json"])
    family, whole = read_config(config_file.parent)
    config = _with_context(whole, options.max_seq_length, whole.text.context)
    if options.text_only or config.vision is None:
        config = family.without_images(config)
    weights = _find_file(model, weights_names(read_json(config_file)), _WANTED_FILES)
    folder = weights.parent
    checkpoint = SafetensorsCheckpoint(weights, _is_tied(_read_fields(config_file)))
    images = family.image_settings(folder, whole)
    write = partial(_write_prompt_assets, folder, images, config, options)
    generation = read_json(folder / "generation_config.json", optional=True)
    return Source(family, checkpoint, whole, config, write, generation)


def _find_file(model: str, names: list[str], others: Sequence[str] = ()) -> Path:
    """The first of `names` that the model has. From the Hub, `others` are fetched with it."""
    local = Path(model).exists()
    folder = Path(model) if local else hub.download(model, [*names, *others])
    for name in names:
        if (folder / name).is_file():
            return folder / name
    present = [path.name for path in folder.iterdir()] if local else hub.file_names(model)
    raise missing_file(model, names[0], present)


def _is_tied(fields: dict[str, Any]) -> bool:
    """Releases of transformers differ in which of a vision model's two configs says so."""
    return any(each.get("tie_word_embeddings") for each in (fields, fields.get("text_config", {})))


def _find_meta_checkpoint(model: str) -> Path | None:
    path = Path(model)
    if path.is_file():
        refuse_other_file(path)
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


def read_config(folder: Path) -> tuple[Family, ModelConfig]:
    path = folder / "config.json"
    saved = read_json(path)
    family = family_of(saved.get("model_type"))
    require_supported(saved, "quantization_config", None)
    try:
        return family, family.read_config(_read_fields(path))
    except ModelError:
        raise
    except Exception as error:  # transformers' validators have error types of their own
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:300]
        raise ModelError(f"cannot use {path}: {cause}") from error


def _read_fields(path: Path) -> dict[str, Any]:
    """config.json, with the defaults of its class filled in."""
    return AutoConfig.for_model(**read_json(path)).to_dict()


def _with_context(config: ModelConfig, wanted: int | None, limit: int) -> ModelConfig:
    if wanted is not None and not 2 <= wanted <= limit:
        raise ModelError(f"--max-seq-length must be from 2 to this model's {limit}, not {wanted}")
    context = wanted or config.text.context
    return replace(config, text=replace(config.text, context=context))
