"""What a worker is told beside its engine's settings. Light to import, for the command line."""

from dataclasses import dataclass, field
from pathlib import Path

from kvrelay.rpc.settings import ServerSettings


@dataclass(frozen=True)
class DiskSettings:
    """Where KV blocks outlive eviction and restarts. The limit is on the whole folder."""

    folder: Path
    max_bytes: int = 10 << 30


@dataclass(frozen=True)
class WorkerSettings:
    """`name` reaches clients in stats. An engine step longer than `hang_seconds` is a hang."""

    name: str
    server: ServerSettings = field(default_factory=ServerSettings)
    hang_seconds: float = 60.0
    disk: DiskSettings | None = None
