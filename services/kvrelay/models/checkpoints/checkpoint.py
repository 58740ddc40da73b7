"""Reads a model's source weights, one tensor at a time, from safetensors or pickle files."""

import json
import math
import pickle
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from kvrelay.core.errors import ModelError
from kvrelay.core.files import read_json
from kvrelay.models.checkpoints.names import unwrapped
from kvrelay.models.pieces import Affine, LazyMatrix

_DTYPES = {
    **{"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16},
    **{"I64": torch.int64, "I32": torch.int32, "I8": torch.int8, "U8": torch.uint8},
    **{"F8_E4M3": torch.float8_e4m3fn, "F8_E4M3FNUZ": torch.float8_e4m3fnuz},
    **{"F8_E5M2": torch.float8_e5m2, "F8_E8M0": torch.float8_e8m0fnu},
}


class SafetensorsFile:
    """Reads rows of a file that may be larger than memory.

    For torch, the library maps a whole file as writable, which Linux refuses past the size of its
    memory, and Gemma 4 comes as one file of 10 or 16 GB. For NumPy it has no bfloat16.
    """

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

    def dtype(self, name: str) -> torch.dtype | None:
        return _DTYPES.get(self._header[name]["dtype"])

    def read(self, name: str, rows: slice) -> Tensor:
        entry, shape = self._header[name], self.shape(name)
        if (dtype := self.dtype(name)) is None:
            raise ModelError(f"{name} is {entry['dtype']}, a type that kvrelay does not read")
        wanted = range(shape[0] if shape else 1)[rows]
        row_bytes = math.prod(shape[1:]) * dtype.itemsize
        offset = self._start + entry["data_offsets"][0] + wanted.start * row_bytes
        data = np.fromfile(self._path, np.uint8, len(wanted) * row_bytes, offset=offset)
        return torch.from_numpy(data).view(dtype).view((len(wanted), *shape[1:]) if shape else ())


def load_pickle(path: Path) -> dict[Any, Any]:
    """The dict that `torch.save` wrote, or {}. None of the code that a pickle can hold is run.

    It is memory-mapped, unless it has the format from before torch 1.6, which is not a zip file.
    """
    try:
        state = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:
        raise ModelError(
            f"{path} is damaged, or holds more than tensors, and kvrelay runs no code from a "
            "checkpoint; save it again with its tensors alone"
        ) from error
    except Exception as error:  # a damaged file raises whatever its reader trips over
        cause = next(iter(str(error).splitlines()), type(error).__name__)
        raise ModelError(f"cannot read the weights in {path}: {cause[:200]}") from error
    return state if isinstance(state, dict) else {}


_MOST_RESIDENT = 16 << 20  # of each file


class PickleFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._load()
        self.names = list(self._tensors)

    def _load(self) -> None:
        state = load_pickle(self._path).items()
        self._tensors = {str(name): each for name, each in state if isinstance(each, Tensor)}
        self._resident = 0

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._tensors[name].shape)

    def dtype(self, name: str) -> torch.dtype | None:
        return self._tensors[name].dtype

    def read(self, name: str, rows: slice) -> Tensor:
        """A copy, since tied tensors share their memory and a recipe may write to what it reads."""
        tensor = self._tensors[name].detach()
        part = tensor[rows] if tensor.ndim else tensor
        self._resident += part.nbytes
        if self._resident > _MOST_RESIDENT and zipfile.is_zipfile(self._path):
            self._load()  # mapping the file anew lets go of the pages that were read
        return part.clone(memory_format=torch.contiguous_format)


ALL_ROWS = slice(None)


class Checkpoint(ABC):
    """Tensors under transformers' names, as float32.

    The fingerprint covers `files`, and `read_options`: any other settings that change the tensors.
    If `tied`, the embeddings and the output head are one matrix, which may be stored as either.
    """

    files: Sequence[Path]
    tied: bool
    read_options: tuple[str, ...] = ()

    @abstractmethod
    def names(self) -> Collection[str]: ...

    @abstractmethod
    def shape(self, name: str) -> tuple[int, ...]: ...

    @abstractmethod
    def read(self, name: str, rows: slice = ALL_ROWS) -> Tensor:
        """Rows of the tensor under a name that `names` lists, in any floating type."""

    def is_mxfp4(self, name: str) -> bool:
        """Whether each run of 32 of the tensor's inputs is MXFP4: codes times a power of two."""
        return False

    def tensor(self, name: str, *shape: int) -> Tensor:
        """If a shape is given, the tensor must have it: native code trusts the config."""
        self._require(name, shape)
        return self._floats(name, ALL_ROWS)

    def matrix(self, name: str, rows: int, columns: int, *, or_more: bool = False) -> LazyMatrix:
        """A tensor with a row for each token, to be read later."""
        stored = self.shape(name)[:1] if or_more and name in self.names() else ()
        shape = max((rows, *stored)), columns
        self._require(name, shape)
        return LazyMatrix(*shape, partial(self._floats, name))

    def stack(self, name: str, *shape: int) -> Callable[[int], Tensor]:
        """A tensor with a slice for each expert, of which one at a time is read later."""
        self._require(name, shape)
        return lambda number: self._floats(name, slice(number, number + 1))[0]

    def affine(self, name: str, *shape: int) -> Affine:
        """A layer's weight, and its bias if it has one."""
        bias = self.tensor(f"{name}.bias") if f"{name}.bias" in self.names() else None
        return Affine(self.tensor(f"{name}.weight", *shape), bias)

    def prefix(self, ending: str) -> str:
        """What comes before `ending` in a name. Releases of transformers differ in it.

        A tower, or Qwen's head for multi-token prediction, can repeat the decoder's names.
        """
        found = (name for name in self.names() if f".{name}".endswith(f".{ending}"))
        names = [name for name in found if "mtp" not in name.split(".")]
        if not names:
            raise ModelError(f"the checkpoint has no tensor whose name ends in {ending}")
        return max(names, key=lambda name: "language_model" in name).removesuffix(ending)

    def _require(self, name: str, shape: tuple[int, ...]) -> None:
        if name not in self.names():
            raise ModelError(f"the checkpoint has no tensor named {name}")
        if shape and (actual := self.shape(name)) != shape:
            raise ModelError(f"{name} has shape {actual}, but the config says {shape}")

    def _floats(self, name: str, rows: slice) -> Tensor:
        tensor = self.read(name, rows)
        # An 8-bit float means little without the scale that is stored beside it.
        if not tensor.is_floating_point() or tensor.element_size() < 2:
            raise ModelError(
                f"{name} is {tensor.dtype}, but config.json does not say how it is quantized"
            )
        return tensor.float()


class FolderCheckpoint(Checkpoint):
    """A Hugging Face folder, with one weights file or an index of shards."""

    def __init__(self, weights: Path, tied: bool) -> None:
        self.files = _shards(weights) if weights.suffix == ".json" else [weights]
        self.tied = tied
        opened = (PickleFile(f) if f.suffix == ".bin" else SafetensorsFile(f) for f in self.files)
        self._homes = {name: file for file in opened for name in file.names}
        self._stored = unwrapped(self._homes)

    def names(self) -> Collection[str]:
        return self._stored

    def shape(self, name: str) -> tuple[int, ...]:
        return self._homes[self._stored[name]].shape(self._stored[name])

    def dtype(self, name: str) -> torch.dtype | None:
        """None for a type that cannot be read."""
        return self._homes[self._stored[name]].dtype(self._stored[name])

    def read(self, name: str, rows: slice = ALL_ROWS) -> Tensor:
        return self._homes[self._stored[name]].read(self._stored[name], rows)


def _shards(index: Path) -> list[Path]:
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict):
        raise ModelError(f"{index} has no weight_map")
    return [index.parent / name for name in sorted(set(map(str, shards.values())))]
