"""Reads a state dict that `torch.save` wrote, and runs none of the code that a pickle can hold."""

import zipfile
from pathlib import Path

import torch
from torch import Tensor

from kvrelay.core.errors import ModelError


class PickleFile:
    """Memory-mapped, unless it has the format from before torch 1.6."""

    def __init__(self, path: Path) -> None:
        try:
            state = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
            tensors = {str(name): each for name, each in state.items() if torch.is_tensor(each)}
        except OSError as error:
            raise ModelError(f"cannot read the weights in {path}: {error}") from error
        except Exception as error:  # a damaged file raises whatever its reader trips over
            raise ModelError(
                f"{path} is damaged, or holds more than tensors, and kvrelay runs no code from a "
                "checkpoint; save it again as safetensors"
            ) from error
        self._tensors: dict[str, Tensor] = tensors
        self.names = list(tensors)

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._tensors[name].shape)

    def read(self, name: str, rows: slice) -> Tensor:
        """A copy, since tied tensors share their memory and a recipe may write to what it reads."""
        tensor = self._tensors[name].detach()
        return (tensor[rows] if tensor.ndim else tensor).clone(
            memory_format=torch.contiguous_format
        )
