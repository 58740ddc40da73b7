"""Stands between a stranger's ExecuTorch files and the runtime, which trusts all that it reads.

Such a bundle's .pte is never opened. Each piece has a `description`: its block and the shapes of
its tensors. The same program is lowered from that on this machine, once, into the cache. A .ptd is
an index followed by plain numbers, and is used only if its index is, byte for byte, the one that
export writes here for that program.
"""

import json
import math
import re
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Any

from kvrelay.core.bundle import Bundle
from kvrelay.core.cache_folder import cache_folder
from kvrelay.core.config_limits import MAX_WIDTH
from kvrelay.core.errors import ModelError, shorten
from kvrelay.core.fingerprint import digest_of
from kvrelay.core.manifest_checks import programs_in
from kvrelay.core.stored_values import require, require_within
from kvrelay.core.version import VERSION
from kvrelay.models.blocks import BLOCKS
from kvrelay.models.torch_block import ACTIVATIONS

PROGRAM, INDEX, SIZE = "program.pte", "index.bin", "size.json"  # in a described program's folder
CANNOT_WRITE = 3  # an exit status of the child

_TENSOR_NAME = re.compile(r"[a-z][a-z_]{0,63}(\.weight|\.bias|_gain)")
_MOST_PROGRAMS = 64  # each takes seconds to lower, and a model has about ten at most
_MOST_TENSORS = 64
_MOST_ROWS = 2048


def lower_described(bundle: Bundle) -> None:
    """Lower the programs that the cache lacks, in a child, since that takes 1 GB of memory."""
    with bundle.blaming("its programs"):
        entries = programs_in(bundle.pieces)
        for entry in entries:
            _check_description(entry, bundle.files[entry["weights"]].size)
        wanted = {str(_folder(entry)): _identity(entry) for entry in entries}
        require_within("their number", len(wanted), 0, _MOST_PROGRAMS)
    if not (missing := {key: each for key, each in wanted.items() if not Path(key).exists()}):
        return
    # -P: a folder named kvrelay in the working directory must not shadow the package.
    command = [sys.executable, "-P", "-m", "kvrelay.export.described"]
    child = subprocess.run(
        command, input=json.dumps(missing), capture_output=True, text=True, check=False
    )
    if child.returncode == CANNOT_WRITE:
        raise ModelError(
            f"{bundle.name} has programs to build, and {child.stdout.strip()}; "
            "set KVRELAY_CACHE to another folder"
        )
    if child.returncode:
        cause = child.stdout.strip() or f"exit status {child.returncode}"
        raise bundle.damaged(f"its programs cannot be built here ({shorten(cause, 200)})")


def described_program(folder: Path, entry: dict[str, Any]) -> Path:
    """The program that `lower_described` built for a piece, if the piece's weights fit it."""
    own, weights = _folder(entry), folder / entry["weights"]
    index = (own / INDEX).read_bytes()
    with weights.open("rb") as file:
        is_same = file.read(len(index)) == index
    require(
        is_same and weights.stat().st_size == json.loads((own / SIZE).read_bytes()),
        f"{weights.name} is not laid out as its description says; another release may have "
        "written it",
    )
    return own / PROGRAM


def _identity(entry: dict[str, Any]) -> dict[str, Any]:
    return entry["description"] | {"max_rows": entry["max_rows"]}


def _folder(entry: dict[str, Any]) -> Path:
    parts = VERSION, version("executorch"), json.dumps(_identity(entry), sort_keys=True)
    return cache_folder() / "programs" / f"described-{digest_of(parts)[:16]}"


def _check_description(entry: dict[str, Any], file_size: int) -> None:
    """Lowering makes a tensor of each shape, so the file must really have so many weights."""
    kind, options, shapes = (entry["description"][key] for key in ("kind", "options", "shapes"))
    require(kind in BLOCKS, f"there is no kind of piece called {shorten(kind)}")
    for value in options.values():
        is_plain = isinstance(value, int | float) or value in ACTIVATIONS
        require(is_plain, f"a program cannot have the option {shorten(value)}")
    require_within("max_rows", entry["max_rows"], 3, _MOST_ROWS)
    require_within("the number of a piece's tensors", len(shapes), 1, _MOST_TENSORS)
    for name, shape in shapes.items():
        # Tracing writes these names into Python source, which it runs.
        require(_TENSOR_NAME.fullmatch(name), f"a tensor cannot be called {shorten(name)}")
        require_within(f"the rank of {name}", len(shape), 1, 2)
        require_within(f"the outputs of {name}", shape[0], 1, file_size)
        for inputs in shape[1:]:
            require_within(f"the inputs of {name}", inputs, 1, MAX_WIDTH)
    weights = sum(map(math.prod, shapes.values()))
    require_within(f"the number of weights in {entry['weights']}", weights, 1, file_size)
