"""Where exported bundles are kept between runs, and what an export depends on."""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from enum import StrEnum
from pathlib import Path
from typing import Any

from kvrelay.core.bundle import FORMAT_VERSION, BackendName
from kvrelay.core.errors import ModelError

# Raise it whenever export would write other weights or programs for the same model.
RECIPE_VERSION = 1
DEFAULT_CONTEXT = 8192

# What export may read from beside a checkpoint or a tokenizer.
_NEIGHBOURS = ("params.json", "*config.json", "tokenizer.*", "special_tokens_*", "chat_template.*")


class DType(StrEnum):
    FLOAT32 = "float32"
    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"


@dataclass(frozen=True)
class ExportOptions:
    """`max_seq_length` defaults to the model's own context, up to DEFAULT_CONTEXT.

    `params` is a Meta checkpoint's params.json. It and `tokenizer` default to those beside the
    model. `metadata` overrides the tokenizer's BOS and EOS. `dtype` is that of the linear layers,
    float32 by default. `text_only` keeps a vision model's decoder alone.
    """

    backend: BackendName = BackendName.EXECUTORCH
    max_seq_length: int | None = None
    params: Path | None = None
    tokenizer: Path | None = None
    metadata: Mapping[str, Any] | None = None
    dtype: DType | None = None
    text_only: bool = False

    def flags(self) -> list[str]:
        """The flags of `kvrelay export` for each option that is set, apart from the backend."""
        values = {
            "max-seq-length": self.max_seq_length,
            "params": self.params and Path(self.params).absolute(),
            "tokenizer": self.tokenizer and Path(self.tokenizer).absolute(),
            "metadata": json.dumps(dict(self.metadata), sort_keys=True) if self.metadata else None,
            "dtype": self.dtype,
        }
        flags = [f"--{name}={value}" for name, value in values.items() if value is not None]
        return [*flags, "--text-only"] if self.text_only else flags

    def check(self) -> None:
        """Refuse what can be told to be wrong without opening the model."""
        if self.backend == BackendName.EXECUTORCH and self.dtype not in (None, DType.FLOAT32):
            raise ModelError(
                f"--dtype {self.dtype} does not apply to the executorch backend, which has int8 "
                "weights and float32 activations; add --backend exported or --backend eager"
            )
        for name, path in ("params", self.params), ("tokenizer", self.tokenizer):
            if path and not Path(path).exists():
                raise ModelError(f"--{name} names {path}, which does not exist")


def cache_folder() -> Path:
    if folder := os.environ.get("KVRELAY_CACHE"):
        return Path(folder)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kvrelay"


def cached_bundle_path(model: str, options: ExportOptions) -> Path:
    """A local file that has changed gives a new path. A Hub id keeps its first revision."""
    source = Path(model)
    identity = (
        FORMAT_VERSION,
        RECIPE_VERSION,
        (BackendName(options.backend), options.max_seq_length),
        _stamp(source) or model,
        *replace(options, max_seq_length=None).flags(),
        *(_stamp(Path(path)) for path in (options.params, options.tokenizer) if path),
    )
    name = re.sub(r"[^\w.-]+", "-", source.resolve().name)[:60]
    digest = hashlib.sha256(repr(identity).encode()).hexdigest()[:12]
    return cache_folder() / "bundles" / f"{name}-{options.backend}-{digest}"


def _stamp(source: Path) -> list[tuple[str, int, int]]:
    return [
        (str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns)
        for file in sorted(_files_of(source))
        if file.is_file()
    ]


def _files_of(source: Path) -> Iterable[Path]:
    if not source.is_file():
        return source.iterdir() if source.is_dir() else ()
    return {source, *(file for pattern in _NEIGHBOURS for file in source.parent.glob(pattern))}
