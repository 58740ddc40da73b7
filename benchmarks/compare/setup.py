"""What a comparison is given, how it reports progress, and how it fails."""

import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from kvrelay.core.errors import KvrelayError

# The flags that say where the peers are.
Folder = Literal[
    "--llama-cpp", "--llama-cpp-source", "--ik-llama", "--ik-llama-source", "--openvino"
]
Bits = Literal[8, 4]


class BenchmarkError(KvrelayError):
    """A figure cannot be measured, or would not be a fair one."""


@dataclass(frozen=True)
class Model:
    """`name` is a Hugging Face id or folder. llama-server takes `gguf` and `mmproj`, if given."""

    name: str
    sees: bool = False
    gguf: Path | None = None
    mmproj: Path | None = None
    converter_flags: tuple[str, ...] = ()  # for llama.cpp's

    @property
    def title(self) -> str:
        return Path(self.name).name.removesuffix("-Instruct")


@dataclass(frozen=True)
class Setup:
    folders: Mapping[Folder, Path]
    work: Path
    text: Model
    vision: Model
    large: Model
    quality: Model
    experts: Model
    small_embedder: Model
    base_embedder: Model
    gpt_oss_layers: int
    cores: tuple[int, ...]
    logs: Path
    runs: int
    long_runs: int
    goodput_runs: int
    trial_requests: int
    max_trials: int
    tune: bool
    drop_below: float
    kvrelay_flags: tuple[str, ...]
    llama_server: Path | None = None

    def program(self, folder: Folder, name: str) -> Path:
        if folder not in self.folders:
            raise BenchmarkError(f"{name} is needed; give {folder}")
        if not (path := self.folders[folder] / name).exists():
            raise BenchmarkError(f"{folder} is {path.parent}, which holds no {name}")
        return path


def progress(message: str) -> None:
    print(time.strftime("%H:%M:%S"), message, file=sys.stderr)
