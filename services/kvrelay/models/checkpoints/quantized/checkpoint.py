"""A quantized checkpoint, under the names and shapes of the unquantized model."""

import re
from collections.abc import Collection, Iterator

import torch
from torch import Tensor

from kvrelay.core.errors import ModelError, shorten
from kvrelay.models.checkpoints.checkpoint import ALL_ROWS, Checkpoint, FolderCheckpoint
from kvrelay.models.checkpoints.quantized.formats import (
    Awq,
    CompressedTensors,
    CompressedWeights,
    Format,
    Fp8,
    Gptq,
)
from kvrelay.models.checkpoints.quantized.fp4 import Mxfp4Experts, PackedFp4
from kvrelay.models.checkpoints.quantized.grouped import AwqTensor, GptqTensor
from kvrelay.models.checkpoints.quantized.scaled import CompressedTensor, Fp8Tensor
from kvrelay.models.checkpoints.quantized.tensor import FP8, QuantizedTensor

# kvrelay rounds activations and KV in its own way, with scales that it finds at run time.
_OF_ACTIVATIONS = re.compile(
    r"[._](input|output|activation|[qkv]|kv)_(scale|scale_ub|global_scale|zero_point)$"
)


class QuantizedCheckpoint(Checkpoint):
    """Which tensors are quantized is told by what is stored. The others pass through.

    A config's lists of modules would not do: they use the names that some release of transformers
    gave them in memory.
    """

    def __init__(self, stored: FolderCheckpoint, settings: Format) -> None:
        self.files, self.tied, self._stored = stored.files, stored.tied, stored
        self.read_options = settings.title, settings.model_dump_json()
        self._settings = settings
        self.quantized = {name: self._open(name) for name in dict.fromkeys(self._quantized_names())}
        parts = {part for tensor in self.quantized.values() for part in tensor.parts}
        rest = [n for n in stored.names() if n not in parts and not _OF_ACTIVATIONS.search(n)]
        for name in rest:
            self._refuse_unapplied(name)
        self._names = dict.fromkeys([*rest, *self.quantized])

    def names(self) -> Collection[str]:
        return self._names

    def shape(self, name: str) -> tuple[int, ...]:
        return self.quantized[name].shape if name in self.quantized else self._stored.shape(name)

    def is_mxfp4(self, name: str) -> bool:
        return name in self.quantized and self.quantized[name].is_mxfp4

    def read(self, name: str, rows: slice = ALL_ROWS) -> Tensor:
        if (tensor := self.quantized.get(name)) is None:
            return self._stored.read(name, rows)
        values = tensor.read(rows)
        if not values.sum().isfinite():
            raise ModelError(
                f"{name} has weights that are NaN or infinite, so one of "
                f"{', '.join(tensor.parts)} is damaged"
            )
        return values

    def _quantized_names(self) -> Iterator[str]:
        """Any one part counts, so that opening the tensor names the parts that are missing."""
        if isinstance(self._settings, Awq | Gptq):
            ending, instead = r"\.(qweight|qzeros|scales|g_idx)$", ".weight"
        elif isinstance(self._settings, Fp8 | CompressedTensors):
            ending, instead = r"(?:(?<=\.weight)|(?<=_proj))_(scale|scale_inv|packed)$", ""
        else:
            ending, instead = r"_(blocks|scales)$", ""
        for name in self._stored.names():
            plain, is_part = re.subn(ending, instead, name)
            is_coded = self._stored.dtype(name) in (torch.int8, *FP8)
            if is_part or (is_coded and name.endswith((".weight", "_proj"))):
                yield plain

    def _open(self, name: str) -> QuantizedTensor:
        match settings := self._settings:
            case Awq():
                return AwqTensor(self._stored, name, settings)
            case Gptq():
                return GptqTensor(self._stored, name, settings)
            case Fp8():
                return Fp8Tensor(self._stored, name, settings)
            case CompressedTensors():
                return self._open_compressed(name, settings.schemes)
        return Mxfp4Experts(self._stored, name)

    def _open_compressed(self, name: str, schemes: list[CompressedWeights]) -> QuantizedTensor:
        """By the first of the config's schemes that the stored tensors' types and shapes fit."""
        errors = []
        for scheme in schemes:
            try:
                if scheme.type == "float" and scheme.num_bits == 4:
                    return PackedFp4(self._stored, name, scheme.group_size)
                return CompressedTensor(self._stored, name, scheme)
            except ModelError as error:
                errors.append(str(error))
        causes = "; by another of the config's groups, ".join(dict.fromkeys(errors))
        raise ModelError(causes or f"{name} is quantized, but the config quantizes no weights")

    def _refuse_unapplied(self, name: str) -> None:
        """A quantized layer's other tensors, such as a scale on its inputs, would change it."""
        module, _, last = name.rpartition(".")
        weight = name if name in self.quantized else f"{module}.weight"
        if weight in self.quantized and last != "bias":
            raise ModelError(
                f"the checkpoint has {shorten(name, 200)} beside that layer's "
                f"{self._settings.title} weights, and kvrelay does not apply it"
            )
