"""Stores how export rewrote a decoder's linear layers, and rewrites an adapter in the same way.

A recipe turns a weight W into L W R, where L and R are scales, Hadamard transforms and rotations.
So an adapter's term B A (Hu et al. 2021) becomes (L B) (A R), which has the same rank.

A bundle's REWRITES file has three vectors for each linear layer, named `PIECE.LINEAR.PART`: the
`places` of its rows among those of its `sources`, and the scales of its `inputs` and `outputs`. The
names of those sources, and the rest of the two maps, are in `Targets.pieces`.
"""

import json
import math
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from torch.nn import functional

from kvrelay.core.bundle import REWRITES, Bundle
from kvrelay.core.stored_values import require
from kvrelay.kernels.low_rank import LowRank
from kvrelay.models.adapters.targets import INDEX, Targets
from kvrelay.models.adapters.tracing import NumberedCheckpoint
from kvrelay.models.channel_maps import ChannelMap, Rewrite
from kvrelay.models.checkpoints.adapter import Adapter
from kvrelay.models.checkpoints.adapter_changes import Change
from kvrelay.models.checkpoints.names import EMBEDDINGS, HEAD, plain_name
from kvrelay.models.pieces import Parts, Piece
from kvrelay.models.rotation import rotate_exactly


def stored_rewrites(
    checkpoint: NumberedCheckpoint,
    traced: Parts,
    rewrites: Mapping[str, Mapping[str, Rewrite]],
    has_vision: bool,
) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors and the metadata of a REWRITES file. `rewrites` are those of each piece."""
    tensors: dict[str, Tensor] = {}
    shapes: dict[str, list[int]] = {}
    pieces: dict[str, dict[str, dict[str, Any]]] = {}
    for name, piece in traced:
        for linear, (weight, _) in piece.linears.items() if isinstance(piece, Piece) else ():
            sources, places, factors = checkpoint.origins(weight)
            shapes |= {plain_name(each): [*checkpoint.shape(each)] for each in sources}
            inputs, outputs = (vars(each).copy() for each in rewrites[name][linear])
            input_scale = torch.as_tensor(inputs.pop("scale"), dtype=torch.float32)
            tensors[f"{name}.{linear}.places"] = places.int()
            tensors[f"{name}.{linear}.inputs"] = input_scale.clone()
            tensors[f"{name}.{linear}.outputs"] = (factors * outputs.pop("scale")).float()
            entry = {"sources": [*map(plain_name, sources)], "inputs": inputs, "outputs": outputs}
            pieces.setdefault(name, {})[linear] = entry
    # A tied head is never unused, whether or not the checkpoint has a copy of it.
    others = set(map(plain_name, checkpoint.names())) - {*shapes, EMBEDDINGS, HEAD}
    fixed = others if has_vision else others.intersection(map(plain_name, checkpoint.used))
    targets = Targets(shapes, sorted(fixed), sorted(others - fixed), pieces)
    return tensors, {INDEX: json.dumps(asdict(targets))}


class RewrittenAdapter:
    """An adapter's terms for the pieces of one bundle. They are read one piece at a time."""

    def __init__(self, adapter: Adapter, bundle: Bundle, targets: Targets) -> None:
        self._adapter, self._bundle, self._targets = adapter, bundle, targets
        self._changes = targets.match(adapter, lambda name: not adapter.tensors.tensor(name).any())

    def terms(self, piece: str) -> dict[str, LowRank]:
        """The term of each of the piece's linear layers that the adapter changes."""
        terms = {}
        blaming = self._bundle.blaming(f"{piece} in {REWRITES}", SafetensorError)
        with blaming, self._bundle.reading(REWRITES) as path, safe_open(path, "pt") as file:
            for linear, entry in self._targets.pieces[piece].items():
                if self._changes.keys().isdisjoint(entry["sources"]):
                    continue
                places, inputs, outputs = (
                    file.get_tensor(f"{piece}.{linear}.{part}")
                    for part in ("places", "inputs", "outputs")
                )
                require(places.dim() == 1 and max(inputs.dim(), outputs.dim()) < 2, "wrong shapes")
                require(inputs.dtype is outputs.dtype is torch.float32, "scales are not float32")
                downs, ups = zip(*map(self._factors, entry["sources"]), strict=True)
                # Place -1 is the row of zeros at the end.
                up = functional.pad(torch.block_diag(*ups), (0, 0, 0, 1))[places]
                terms[linear] = LowRank(
                    _mapped(torch.cat(downs), ChannelMap(inputs, **entry["inputs"])),
                    _mapped(up.T, ChannelMap(outputs, **entry["outputs"])).T.contiguous(),
                )
        return terms

    def _factors(self, source: str) -> LowRank:
        """A layer that the adapter leaves alone has factors of rank 0."""
        change = self._changes.get(source, Change())
        if not (change.down and change.up):
            outputs, inputs = self._targets.shapes[source]
            return LowRank(torch.empty(0, inputs), torch.empty(outputs, 0))
        down, up = map(self._finite, (change.down, change.up))
        return LowRank(down, up * self._adapter.config.scale(change.module))

    def _finite(self, name: str) -> Tensor:
        if not (tensor := self._adapter.tensors.tensor(name)).isfinite().all():
            raise self._adapter.refusal(name, "whose values are not all finite; train it again")
        return tensor


def _mapped(rows: Tensor, by: ChannelMap) -> Tensor:
    """`rows` is [rank, channels]."""
    rows = rows * by.scale
    if by.hadamard:
        rows[:, by.first :] = _hadamard(rows[:, by.first :], by.hadamard)
    return rotate_exactly(rows) if by.rotated else rows


def _hadamard(rows: Tensor, most: int) -> Tensor:
    """The recipes' transform, by butterflies, since BLAS orders its sums by the CPU."""
    size, x = math.gcd(rows.shape[1], most), rows.double()
    for distance in (1 << power for power in range(size.bit_length() - 1)):
        low, high = x.reshape(-1, 2, distance).unbind(1)
        x = torch.stack([low + high, low - high], dim=1)
    return (x.reshape(rows.shape) * (1 / math.sqrt(size))).float()
