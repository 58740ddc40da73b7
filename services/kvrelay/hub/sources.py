"""Decides what a MODEL argument names: a whole model, a LoRA adapter or a Meta checkpoint.

Models that kvrelay cannot run are refused here from config.json alone, before any weights are
downloaded and before torch is imported.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kvrelay.core.errors import ModelError, shorten
from kvrelay.core.files import read_json
from kvrelay.hub.adapters import local_base, named_base, refuse_ambiguous
from kvrelay.hub.files import (
    ADAPTER_CONFIG,
    Location,
    find_meta_checkpoint,
    is_id,
    weights_names,
)
from kvrelay.hub.options import ExportOptions
from kvrelay.hub.quantized import gptq_weights_names, read_format
from kvrelay.models.checkpoints.adapter_config import AdapterConfig
from kvrelay.models.families import module_of

if TYPE_CHECKING:
    from kvrelay.models.checkpoints.quantized.formats import Format

# Dense models of the same architectures have these too, as 0, null or false.
_EXPERT_SWITCH = "enable_moe_block"
_EXPERT_KEYS = (
    *("num_experts", "num_local_experts", "n_routed_experts", "num_routed_experts", "n_experts"),
    *("moe_num_experts", "num_moe_experts", "is_moe", _EXPERT_SWITCH),
)
_DECODER_SECTIONS = ("text_config", "llm_config", "language_config", "thinker_config", "ffn_config")
_QWEN4 = ("qwen4", "qwen4_moe", "qwen4_exp")


@dataclass(frozen=True)
class Adapted:
    adapter: Location
    config: AdapterConfig
    base: Location


def find_model(model: str, options: ExportOptions) -> Location | Adapted | Path:
    """A whole model, an adapter with its base, or the file of a Meta checkpoint.

    It refuses most of what kvrelay cannot run, before the export stack takes seconds to import.
    """
    options.check_applies_to(model)
    found = find_meta_checkpoint(model) or _find_on_hugging_face(model, options)
    if options.base is not None and not isinstance(found, Adapted):
        raise ModelError(f"--base is for a LoRA adapter, and {model} is not one; leave it out")
    return found


def weights_of(model: Location) -> Path:
    names = weights_names(read_json(model.config()))
    return model.weights([*names, *gptq_weights_names(model.folder)])


def format_of(model: Location) -> "Format | None":
    """How the model's weights are quantized, if they are."""
    return read_format(model.model, _sections(read_json(model.config())), model.folder)


@contextmanager
def blaming_the_base(adapter: Location) -> Iterator[None]:
    """The user may never have typed the base's name, so an error must say where it is from."""
    try:
        yield
    except ModelError as error:
        raise ModelError(
            f"{adapter.model} is an adapter whose base cannot be used: {error}. "
            "On serve, run or export, name the id or folder of its base with --base MODEL"
        ) from error


def _find_on_hugging_face(model: str, options: ExportOptions) -> Location | Adapted:
    if options.params:
        raise ModelError(f"--params is for a Meta checkpoint, and {shorten(model, 200)} is not one")
    given = Location.of(model, options.revision)
    if not (given.folder / ADAPTER_CONFIG).is_file():
        return _supported(given)
    if options.base is None:
        refuse_ambiguous(model, given.folder, given.file_names())
    config = AdapterConfig.read(given.folder / ADAPTER_CONFIG)
    with blaming_the_base(given):
        return Adapted(given, config, _supported(_find_base(given, options.base)))


def _supported(model: Location) -> Location:
    refuse_unsupported(model.model, model.config())
    if model.commit is None:  # so that nothing is downloaded
        weights_of(model)
    return model


def _find_base(adapter: Location, chosen: str | None) -> Location:
    if chosen == adapter.model:
        return adapter
    # A path in an adapter from the Hub is one on its author's machine.
    if (chosen or adapter.commit is None) and (folder := local_base(adapter.folder, chosen)):
        return Location(str(folder), folder)
    recorded, revision = named_base(adapter.folder)
    if not (name := chosen or recorded):
        raise ModelError("the adapter does not name it")
    if not is_id(name):
        raise ModelError(f"{shorten(name, 200)} is neither a folder here nor a Hugging Face id")
    return Location.on_hub(name, revision if name == recorded else None)


def refuse_unsupported(model: str, path: Path) -> None:
    """Check the config.json at `path`. The model's family makes further checks during export."""
    config = read_json(path)
    read_format(model, _sections(config), path.parent)
    if str(config.get("model_type")).removesuffix("_text") in _QWEN4:
        raise ModelError(
            f"{model} is a Qwen4, which needs two things that kvrelay lacks: hyper-connections, "
            "which keep several residual streams (hc_count), and sparse attention to the keys "
            "that an indexer chooses (indexer_budget); Qwen3.5 is the latest Qwen that it runs"
        )
    module_of(config.get("model_type"))
    if isinstance(kinds := config.get("layer_types"), list) and "mamba" in kinds:
        raise ModelError(
            f"{model} has Mamba layers, which kvrelay does not run; choose a model of its family "
            "that has no recurrent layers"
        )


def refuse_experts(model: str, config: Mapping[str, Any]) -> None:
    """For a config in which its family has found no experts, and so would ignore any."""
    for prefix, section in _sections(config):
        if section.get(_EXPERT_SWITCH) is False:
            continue
        for key in _EXPERT_KEYS:
            if section.get(key):
                raise ModelError(
                    f"{model} is a mixture of experts ({prefix}{key}={shorten(section[key])}), "
                    f"but kvrelay runs {shorten(config.get('model_type'))} as a dense model only"
                )


def _sections(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    yield prefix, config
    for name in _DECODER_SECTIONS:
        if isinstance(config.get(name), dict):
            yield from _sections(config[name], f"{prefix}{name}.")
