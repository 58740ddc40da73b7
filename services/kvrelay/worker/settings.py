"""What a worker is told beside its engine's settings. Light to import, for the command line."""

from dataclasses import dataclass, field

from kvrelay.rpc.settings import ServerSettings


@dataclass(frozen=True)
class WorkerSettings:
    """`name` reaches clients in stats. An engine step longer than `hang_seconds` is a hang."""

    name: str
    server: ServerSettings = field(default_factory=ServerSettings)
    hang_seconds: float = 60.0
