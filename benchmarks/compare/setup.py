"""What a comparison is given, and how it fails."""

from dataclasses import dataclass
from pathlib import Path

from kvrelay.core.errors import KvrelayError


class BenchmarkError(KvrelayError):
    """A figure cannot be measured, or would not be a fair one."""


@dataclass(frozen=True)
class Model:
    """One model in both forms: what kvrelay is told, and the peer's files."""

    name: str
    gguf: Path | None = None
    mmproj: Path | None = None


@dataclass(frozen=True)
class Setup:
    llama_server: Path | None
    text: Model
    vision: Model
    large: Model
    cores: tuple[int, ...]
    logs: Path
    runs: int
    goodput_runs: int
    trial_requests: int
    max_trials: int
    tune: bool
    kvrelay_flags: tuple[str, ...]
