"""Finds out from its configs how a model is quantized, and refuses what kvrelay does not read."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kvrelay.core.errors import ModelError, shorten
from kvrelay.core.files import read_json
from kvrelay.hub.files import AWQ_CONFIG, GPTQ_CONFIG, MODELOPT_CONFIG

if TYPE_CHECKING:
    from kvrelay.models.checkpoints.quantized.formats import Format

# transformers', MLX's, and that of llm-compressor's early releases.
_KEYS = ("quantization_config", "quantization", "compression_config")
Sections = Iterable[tuple[str, Mapping[str, Any]]]  # of config.json, each with its path there


def read_format(model: str, sections: Sections, folder: Path) -> "Format | None":
    """None if the model is not quantized."""
    if settings := read_json(folder / MODELOPT_CONFIG, optional=True).get("quantization"):
        raise _refusal(model, f"{MODELOPT_CONFIG} says {_method(settings)}")
    found = [_parse(model, where, settings) for where, settings in _stated(sections, folder)]
    return found[0] if found else None


def gptq_weights_names(folder: Path) -> list[str]:
    """AutoGPTQ named its weights file after its settings, unless it was given a name."""
    if not (settings := read_json(folder / GPTQ_CONFIG, optional=True)):
        return []
    usual = f"gptq_model-{settings.get('bits')}bit-{settings.get('group_size')}g"
    stems = filter(None, (settings.get("model_file_base_name"), usual))
    return [Path(f"{stem}.{kind}").name for stem in stems for kind in ("safetensors", "bin")]


def _stated(sections: Sections, folder: Path) -> Iterator[tuple[str, Any]]:
    """config.json comes first. AutoGPTQ and AutoAWQ once wrote only files of their own."""
    files = {"gptq": GPTQ_CONFIG, "awq": AWQ_CONFIG}
    beside = {method: read_json(folder / name, optional=True) for method, name in files.items()}
    for prefix, section in sections:
        for key in filter(section.get, _KEYS):
            settings = section[key]
            if isinstance(settings, dict):
                settings = beside.pop(str(settings.get("quant_method")), {}) | settings
            yield f"{prefix}{key}", settings
    for method, settings in beside.items():
        if settings:
            yield files[method], {"quant_method": method} | settings


def _parse(model: str, where: str, settings: object) -> "Format":
    # Imported late: a model that is not quantized should not wait for pydantic.
    from pydantic import ValidationError

    from kvrelay.models.checkpoints.quantized.formats import FORMATS

    method = settings.get("quant_method") if isinstance(settings, dict) else None
    if (kind := FORMATS.get(str(method).lower())) is None:
        raise _refusal(model, f"{where}={_method(settings)}")
    try:
        return kind.model_validate(settings)
    except ValidationError as error:
        first = error.errors()[0]
        field = shorten(".".join(map(str, first["loc"])), 200)
        value = "missing" if first["type"] == "missing" else shorten(first["input"])
        raise _refusal(model, f"{kind.title}, where {field} in {where} is {value}") from error


def _method(settings: object) -> str:
    if isinstance(settings, dict):
        if method := settings.get("quant_method") or settings.get("quant_algo"):
            return shorten(method)
        if isinstance(bits := settings.get("bits"), int):
            return f"{bits} bits"
    return shorten(settings)


def _refusal(model: str, evidence: str) -> ModelError:
    return ModelError(
        f"{model} is quantized already in a way that kvrelay does not read ({evidence}); use the "
        "unquantized model that it was made from, which its model card names, or one in plain "
        "FP8, MXFP4, AWQ, GPTQ or compressed-tensors"
    )
