"""Tells a PEFT adapter from a whole model, and finds the model that it adapts. Loads no torch."""

from collections.abc import Collection
from pathlib import Path

from kvrelay.core.config_files import read_json
from kvrelay.export.formats import ADAPTER_CONFIG, CONFIG, weights_names

BASE_KEY = "base_model_name_or_path"


def named_base(folder: Path) -> tuple[str, str | None]:
    """The base's name, which is empty if the adapter has none, and its revision."""
    fields = read_json(folder / ADAPTER_CONFIG)
    revision = fields.get("revision")
    return str(fields.get(BASE_KEY) or ""), str(revision) if revision else None


def local_base(folder: Path) -> Path | None:
    """A relative path is tried from the working directory, as in PEFT, and then from `folder`."""
    name, _ = named_base(folder)
    candidates = (Path(name), folder / name) if name else ()
    return next((path for path in candidates if path.is_dir()), None)


def is_adapter(folder: Path, file_names: Collection[str]) -> bool:
    """For a folder with an adapter's config. `file_names` includes any files yet to be fetched.

    Whole weights beside an adapter have it merged in as a rule, and must not get it twice. They
    are known to lack it only where the adapter names them as its base.
    """
    if CONFIG not in file_names:
        return True
    if not any(name in file_names for name in weights_names(read_json(folder / CONFIG))):
        return True
    base = local_base(folder)
    return base is not None and base.samefile(folder)
