"""Tells from a bundle's folder that it came from the Hugging Face Hub, and so from a stranger.

Nothing in the bundle could say so, since its author writes all of that. And a path is all that
`serve` hands to its workers.
"""

import re
from pathlib import Path
from typing import NamedTuple

_SNAPSHOT = re.compile(r"/models--([\w.-]+)/snapshots/([0-9a-f]{40})(/|$)")


class HubOrigin(NamedTuple):
    repository: str
    commit: str

    @classmethod
    def of(cls, folder: Path) -> "HubOrigin | None":
        """None unless the folder is in a Hugging Face cache."""
        found = _SNAPSHOT.search(folder.resolve().as_posix())
        return cls(found[1].replace("--", "/"), found[2]) if found else None

    @property
    def download_command(self) -> str:
        return f"hf download {self.repository} --revision {self.commit}"
