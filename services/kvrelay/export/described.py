"""The child process that lowers the programs of a bundle from the Hub, from their descriptions.

Standard input is a JSON object from each folder to write to a description. On failure, standard
output has the cause.
"""

import json
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from kvrelay.backends.described_programs import CANNOT_WRITE, INDEX, PROGRAM, SIZE
from kvrelay.core.files import write_file
from kvrelay.export.quantization import Int8Scheme
from kvrelay.export.xnnpack import lowered_program, write_weights
from kvrelay.hub.bundle_cache import lock_for
from kvrelay.models.pieces import Piece

# Where a .ptd's header says at which byte its data begins.
_DATA_START = slice(32, 40)


def write_described(description: dict[str, Any], folder: Path) -> None:
    """Write the program, and what any weights file for it must begin with and how long it is."""
    zeros = {name: torch.zeros(shape) for name, shape in description["shapes"].items()}
    piece = Piece.from_tensors(description["kind"], zeros, description["options"])
    piece, scheme = replace(piece, max_rows=description["max_rows"]), Int8Scheme()
    with lock_for(folder), tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        if folder.exists():
            return
        lowered, draft = lowered_program(piece, scheme), Path(scratch) / "draft"
        write_weights(piece, scheme, lowered, weights := Path(scratch) / "weights.ptd")
        data = weights.read_bytes()
        draft.mkdir()
        write_file(draft / PROGRAM, (lowered / PROGRAM).read_bytes())
        write_file(draft / INDEX, data[: int.from_bytes(data[_DATA_START], "little")])
        write_file(draft / SIZE, str(len(data)).encode())
        draft.rename(folder)


def main() -> int:
    try:
        for folder, description in json.load(sys.stdin).items():
            write_described(description, Path(folder))
    except OSError as error:
        print(f"the cache cannot be written to ({error})")
        return CANNOT_WRITE
    except Exception as error:  # a description that is no block's fails anywhere in the tracer
        print(repr(error))
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
