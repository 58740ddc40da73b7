"""Reads rows of a safetensors file that may be larger than memory.

For torch, the library maps a whole file as writable, which Linux refuses past the size of its
memory, and Gemma 4 comes as one file of 10 or 16 GB. For NumPy it has no bfloat16.
"""

import json
import math
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from kvrelay.core.errors import ModelError

_FLOATS = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class SafetensorsFile:
    def __init__(self, path: Path) -> None:
        try:
            # The library checks the header against the file.
            with safe_open(path, "np") as checked, path.open("rb") as file:
                self.names: list[str] = checked.keys()
                self._header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
                self._start = file.tell()
        except (OSError, SafetensorError) as error:
            raise ModelError(f"cannot read the weights in {path}: {error}") from error
        self._path = path

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._header[name]["shape"])

    def read(self, name: str, rows: slice) -> Tensor:
        entry, shape = self._header[name], self.shape(name)
        if (dtype := _FLOATS.get(entry["dtype"])) is None:
            raise ModelError(f"{name} is {entry['dtype']}; quantized checkpoints are not supported")
        wanted = range(shape[0] if shape else 1)[rows]
        row_bytes = math.prod(shape[1:]) * dtype.itemsize
        offset = self._start + entry["data_offsets"][0] + wanted.start * row_bytes
        data = np.fromfile(self._path, np.uint8, len(wanted) * row_bytes, offset=offset)
        return torch.from_numpy(data).view(dtype).view((len(wanted), *shape[1:]) if shape else ())
