"""Where exported bundles are kept between runs, and what an export depends on."""

import hashlib
import os
import re
from dataclasses import astuple, dataclass
from pathlib import Path

from kvrelay.core.bundle import FORMAT_VERSION, BackendName

# Raise it whenever export would write other weights or programs for the same model.
RECIPE_VERSION = 1
DEFAULT_CONTEXT = 8192


@dataclass(frozen=True)
class ExportOptions:
    """`max_seq_length` defaults to the model's own context, up to DEFAULT_CONTEXT."""

    backend: BackendName = BackendName.EXECUTORCH
    max_seq_length: int | None = None


def cache_folder() -> Path:
    if folder := os.environ.get("KVRELAY_CACHE"):
        return Path(folder)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kvrelay"


def cached_bundle_path(model: str, options: ExportOptions) -> Path:
    """A local model that has changed gets a new path. A Hub id keeps its first revision."""
    source = Path(model)
    identity = repr((FORMAT_VERSION, RECIPE_VERSION, astuple(options), _stamp(source) or model))
    name = re.sub(r"[^\w.-]+", "-", source.resolve().name)[:60]
    digest = hashlib.sha256(identity.encode()).hexdigest()[:12]
    return cache_folder() / "bundles" / f"{name}-{options.backend}-{digest}"


def _stamp(source: Path) -> list[tuple[str, int, int]]:
    files = sorted(source.iterdir()) if source.is_dir() else [source]
    return [
        (str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns)
        for file in files
        if file.is_file()
    ]
