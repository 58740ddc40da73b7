"""Reads a vision model's preprocessing settings from its Hugging Face folder."""

from pathlib import Path
from typing import Any

from PIL.Image import Resampling

from kvrelay.core.errors import ModelError
from kvrelay.prompt.folder import ImageSettings
from kvrelay.prompt.model_files import read_json

_CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
_CLIP_STD = (0.26862954, 0.26130258, 0.27577711)


def read_image_settings(folder: Path) -> ImageSettings | None:
    """None for a text model."""
    config = read_json(folder / "config.json")
    read = _READERS.get(config.get("model_type", ""))
    if read is None:
        return None
    processor = read_json(folder / "processor_config.json")
    images = processor.get("image_processor") or read_json(folder / "preprocessor_config.json")
    if not images:
        raise ModelError(f"{folder} has no preprocessor_config.json, which a vision model needs")
    _require(images, "do_resize", True)
    try:
        return read(config, images)
    except (KeyError, TypeError) as error:
        raise ModelError(f"the image settings in {folder} are incomplete: {error!r}") from error


def _smolvlm(config: dict[str, Any], images: dict[str, Any]) -> ImageSettings:
    tile = images["max_image_size"]["longest_edge"]
    side = tile // config["vision_config"].get("patch_size", 32) // config.get("scale_factor", 2)
    return ImageSettings(
        "smolvlm",
        "<image>",
        tile,
        positions_per_tile=side**2,
        edge=images["size"]["longest_edge"],
        splits=images.get("do_image_splitting", True),
        **_colors(images, Resampling.LANCZOS),
    )


def _llava(config: dict[str, Any], images: dict[str, Any]) -> ImageSettings:
    _require(images, "do_center_crop", True)
    _require(images, "do_pad", False)
    tile, size = _square(images["crop_size"]), images["size"]
    edge = size if isinstance(size, int) else size["shortest_edge"]
    if edge < tile:
        raise ModelError(f"unsupported image setting: size {edge} is below crop_size {tile}")
    patches = (tile // config["vision_config"].get("patch_size", 14)) ** 2
    keeps_class_token = config.get("vision_feature_select_strategy") == "full"
    return ImageSettings(
        "llava",
        "<image>",
        tile,
        positions_per_tile=patches + keeps_class_token,
        edge=edge,
        **_colors({"image_mean": _CLIP_MEAN, "image_std": _CLIP_STD} | images, Resampling.BICUBIC),
    )


def _mllama(config: dict[str, Any], images: dict[str, Any]) -> ImageSettings:
    return ImageSettings(
        "mllama",
        "<|image|>",
        _square(images["size"]),
        positions_per_tile=1,  # one position for the whole image
        max_tiles=images.get("max_image_tiles", 4),
        **_colors(images, Resampling.BILINEAR),
    )


_READERS = {"idefics3": _smolvlm, "smolvlm": _smolvlm, "llava": _llava, "mllama": _mllama}


def _colors(images: dict[str, Any], resample: Resampling) -> dict[str, Any]:
    normalizes = images.get("do_normalize", True)
    return {
        "resample": int(images.get("resample", resample)),
        "scale": images.get("rescale_factor", 1 / 255) if images.get("do_rescale", True) else 1.0,
        "mean": _per_channel(images.get("image_mean", 0.5) if normalizes else 0.0),
        "std": _per_channel(images.get("image_std", 0.5) if normalizes else 1.0),
    }


def _per_channel(value: Any) -> tuple[float, ...]:
    return (value,) * 3 if isinstance(value, int | float) else tuple(value)


def _square(size: int | dict[str, int]) -> int:
    if isinstance(size, int):
        return size
    if size["width"] != size["height"]:
        raise ModelError(f"unsupported image setting: tiles of {size} are not square")
    return size["width"]


def _require(images: dict[str, Any], name: str, supported: bool) -> None:
    if images.get(name) not in (None, supported):
        raise ModelError(f"unsupported image setting: {name} is {images[name]}")
