"""Opens a model for export: its config, its weights and the files for its prompts."""

import warnings
from collections.abc import Callable, Container
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from transformers import AutoConfig, PreTrainedConfig

from kvrelay.core.bundle import BackendName, Kernels
from kvrelay.core.config import ModelConfig, Recipe
from kvrelay.core.errors import ModelError
from kvrelay.core.files import read_json
from kvrelay.core.prompt_settings import ImageSettings, PromptSettings
from kvrelay.core.sampling_defaults import with_model_card
from kvrelay.export.encoders.modules import Modules, is_encoder, read_modules
from kvrelay.hub.adapters import overlaid
from kvrelay.hub.files import ADAPTER_WEIGHTS, CONFIG, MODULES, VOCABULARIES, Location
from kvrelay.hub.options import ExportOptions, ExportWarning
from kvrelay.hub.sources import (
    Adapted,
    blaming_the_base,
    find_model,
    format_of,
    refuse_experts,
    weights_of,
)
from kvrelay.models.checkpoints.adapter import AdaptedCheckpoint, Adapter
from kvrelay.models.checkpoints.checkpoint import Checkpoint, FolderCheckpoint
from kvrelay.models.checkpoints.meta import LONGEST_CONTEXT, MetaCheckpoint
from kvrelay.models.checkpoints.quantized.checkpoint import QuantizedCheckpoint
from kvrelay.models.encoders.parts import require_encodable
from kvrelay.models.families import family_named, family_of
from kvrelay.models.family import Family
from kvrelay.models.pieces import Parts
from kvrelay.prompt.assets import write_assets


def read_config(folder: Path, model: str | None = None) -> tuple[Family, ModelConfig]:
    """Read config.json with transformers' own classes only, whatever its `auto_map` says.

    `model` is what errors call it, by default its folder.
    """
    path, model = folder / CONFIG, model or str(folder)
    family = family_of(read_json(path).get("model_type"))
    try:
        fields = _read_fields(path)
        config = family.read_config(fields)
        if not config.text.experts:
            refuse_experts(model, fields)
        return family, config
    except ModelError:
        raise
    except Exception as error:  # transformers' validators have error types of their own
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:300]
        raise ModelError(f"cannot use {path}: {cause}") from error


def _read_fields(path: Path) -> dict[str, Any]:
    """config.json, with the defaults of its class filled in."""
    # transformers saves infinity as an object, and has no public way to read a dict with one.
    fields = PreTrainedConfig._decode_special_floats(read_json(path))
    return AutoConfig.for_model(**fields).to_dict()


def write_prompt_folder(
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
        settings.images.require_fit(config.vision)
    for token in (settings.tokenizer.bos_id or 0, *settings.tokenizer.eos_ids):
        if token >= config.text.vocab_size:
            raise ModelError(
                f"the BOS or EOS id {token} is outside the model's {config.text.vocab_size} "
                "tokens; check --tokenizer and --metadata"
            )


@dataclass(frozen=True)
class Source:
    """`whole` describes the checkpoint, and `config` as much of it as is exported."""

    family: Family
    checkpoint: Checkpoint
    whole: ModelConfig
    config: ModelConfig
    write_prompt_assets: Callable[[Path], None]
    generation_config: dict[str, Any] = field(default_factory=dict)
    modules: Modules | None = None  # of an embedder or a reranker

    @property
    def weight_files(self) -> list[Path]:
        return [*self.checkpoint.files, *(self.modules.files if self.modules else ())]

    def parts(self, finished: Container[str] = ()) -> Parts:
        head = self.modules.head if self.modules else ()
        return self.family.parts(self.checkpoint, self.whole, self.config, head, finished)


# Told what will be exported before any weights are fetched, and where any Hugging Face ones are.
Foresee = Callable[[Family, ModelConfig, Location | None], None]


def open_source(model: str, options: ExportOptions, foresee: Foresee = lambda *_: None) -> Source:
    """`model` is a Hugging Face model or adapter, by id or folder, or a Meta checkpoint."""
    found = find_model(model, options)
    if isinstance(found, Path):
        source = _open_meta(found, options)
        foresee(source.family, source.config, None)
        return source
    if isinstance(found, Adapted):
        return _open_adapted(found, options, foresee)
    # The config comes first, to refuse an unsupported model before its weights are fetched.
    family, whole = read_config(found.folder, model)
    config = _exported_part(family, whole, options)
    foresee(family, config, found)
    checkpoint = _open_weights(found, options)
    if encoder := _open_encoder(found, found.folder, family, checkpoint, whole, options):
        return encoder
    images = family.image_settings(found.folder, whole, optional=not config.vision)
    write = partial(write_prompt_folder, found.folder, images, config, options)
    return Source(family, checkpoint, whole, config, write, _generation(config, found.folder))


def _open_adapted(found: Adapted, options: ExportOptions, foresee: Foresee) -> Source:
    given, base = found.adapter, found.base
    with blaming_the_base(given):
        family, whole = read_config(base.folder, base.model)
    config = _exported_part(family, whole, options)
    adapter = Adapter(found.config, given.weights(ADAPTER_WEIGHTS))
    foresee(family, config, base)
    with blaming_the_base(given):
        weights = _open_weights(base, options)
    checkpoint = AdaptedCheckpoint(weights, adapter)
    size = checkpoint.vocab_size(whole.text.vocab_size)
    whole, config = (replace(c, text=replace(c.text, vocab_size=size)) for c in (whole, config))
    described = given if (given.folder / MODULES).is_file() else base
    if encoder := _open_encoder(described, base.folder, family, checkpoint, whole, options):
        return encoder

    def write(out: Path) -> None:
        with overlaid(base.folder, given.folder) as folder:
            images = family.image_settings(folder, whole, optional=not config.vision)
            write_prompt_folder(folder, images, config, options, out)

    generation = _generation(config, given.folder, base.folder)
    return Source(family, checkpoint, whole, config, write, generation)


def _open_encoder(
    model: Location,
    base: Path,
    family: Family,
    checkpoint: Checkpoint,
    whole: ModelConfig,
    options: ExportOptions,
) -> Source | None:
    """None for a model that generates. `base` is the folder with its config.json."""
    fields = _read_fields(base / CONFIG)
    if not is_encoder(model.folder, fields, whole.text):
        return None
    for flag in options.flags():
        if flag.startswith(("--quantization", "--tokenizer", "--metadata")):
            name = flag.partition("=")[0]
            raise ModelError(f"{model.model} embeds or reranks, so {name} cannot apply to it")
    if "AutoModel" in (fields.get("auto_map") or ()) and not whole.text.is_two_way:
        raise ModelError(
            f"{model.model} has code of its own (auto_map), which kvrelay does not run, and such "
            "embedders often attend both ways; if it is the plain model, delete auto_map from its "
            "config.json, and there set is_causal to false if it does"
        )
    from kvrelay.export.encoders.texts import TextSource  # which takes a second to import

    config = family.without_images(whole)
    require_encodable(config.text)
    modules = read_modules(model, fields, family.weights(checkpoint, whole.text))
    if not (model.folder / "tokenizer.json").is_file():
        model.fetch(VOCABULARIES)
    texts = TextSource(model.folder, AutoConfig.for_model(**fields))
    limit = config.text.context
    if not config.text.learned_positions:  # RoPE has no end, and Nomic BERT's files go further
        limit = max(limit, texts.stated_length or 0)
    config = _with_context(config, options.max_seq_length or min(texts.max_length, limit), limit)
    text = replace(config.text, recipe=Recipe.SMOOTHQUANT, head_slices=1)
    config = replace(config, text=text, encoder=modules.config)
    return Source(family, checkpoint, whole, config, partial(texts.write, config), modules=modules)


def _open_weights(model: Location, options: ExportOptions) -> Checkpoint:
    weights, fields = weights_of(model), _read_fields(model.folder / CONFIG)
    # Releases of transformers differ in which of a vision model's two configs says so.
    tied = any(each.get("tie_word_embeddings") for each in (fields, fields.get("text_config", {})))
    stored = FolderCheckpoint(weights, tied)
    if (settings := format_of(model)) is None:
        return stored
    checkpoint = QuantizedCheckpoint(stored, settings)
    kept = [checkpoint.is_mxfp4(name) and ".experts." in name for name in checkpoint.quantized]
    if options.backend == BackendName.EXECUTORCH and not all(kept):
        which = "its weights outside the experts" if any(kept) else "its weights"
        message = f"{model.model} is quantized already ({settings.title}). "
        warnings.warn(message + _second_rounding(which, options), ExportWarning, stacklevel=1)
    return checkpoint


def _second_rounding(which: str, options: ExportOptions) -> str:
    if options.is_int4:
        return (
            f"--quantization int4 rounds {which} a second time, and the two errors add up. "
            "For a better int4, export the unquantized model."
        )
    return (
        f"kvrelay's kernels cannot keep that format, so {which} become int8. "
        "--quantization int4 would be smaller, but rounds them a second time."
    )


def _generation(config: ModelConfig, *folders: Path) -> dict[str, Any]:
    """From the first of the folders that has a generation_config.json."""
    files = (read_json(folder / "generation_config.json", optional=True) for folder in folders)
    return with_model_card(next(filter(None, files), {}), config.family)


def _exported_part(family: Family, whole: ModelConfig, options: ExportOptions) -> ModelConfig:
    is_traced = options.backend == BackendName.EXPORTED or options.kernels == Kernels.XNNPACK
    if whole.text.experts and is_traced:
        raise ModelError(
            "this model is a mixture of experts, whose routing a traced program cannot follow; "
            "use the default backend and kernels, or --backend eager"
        )
    config = _with_context(whole, options.max_seq_length, whole.text.context)
    return family.without_images(config) if options.text_only or not config.vision else config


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
    write = partial(write_prompt_folder, path, None, config, options)
    return Source(family_named(config.family), checkpoint, config, config, write)


def _with_context(config: ModelConfig, wanted: int | None, limit: int) -> ModelConfig:
    if wanted is not None and not 2 <= wanted <= limit:
        raise ModelError(f"--max-seq-length must be from 2 to this model's {limit}, not {wanted}")
    context = wanted or config.text.context
    return replace(config, text=replace(config.text, context=context))
