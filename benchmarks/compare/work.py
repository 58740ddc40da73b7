"""The work folder: what is slow to make is made once. To have it made again, delete it."""

import asyncio
import json
import tempfile
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from benchmarks.compare.setup import Model, Setup, progress

Make = Callable[[Path], Awaitable[object]]


def place(setup: Setup, model: Model, name: str) -> Path:
    return setup.work / model.name.strip("/.").replace("/", "--") / name


async def made(path: Path, make: Make) -> Path:
    """`make` writes a file or folder where it is told to, which becomes `path` once it is whole."""
    if not await asyncio.to_thread(path.exists):
        progress(f"  making {path}")
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            await make(draft := Path(scratch) / path.name)
            draft.rename(path)
    return path


async def remembered(path: Path, compute: Callable[[], Awaitable[Any]]) -> Any:
    """What `compute` gave, kept as JSON."""

    async def make(draft: Path) -> None:
        await asyncio.to_thread(draft.write_text, json.dumps(await compute(), indent=1) + "\n")

    return json.loads((await made(path, make)).read_text())
