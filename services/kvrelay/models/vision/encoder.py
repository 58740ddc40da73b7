"""The vision transformer (Dosovitskiy et al. 2021) that every image family is built around."""

import math
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from kvrelay.core.cache_layout import BLOCK_SIZE, blocks_for
from kvrelay.core.config import VisionConfig, require_supported
from kvrelay.core.layers import Heads
from kvrelay.kernels.attention import Attention, AttentionKernel, Run
from kvrelay.kernels.elementary import standardized
from kvrelay.models.backend import Backend
from kvrelay.models.checkpoints.checkpoint import Checkpoint
from kvrelay.models.pieces import Affine, Parts, Piece, stacked
from kvrelay.models.rotation import reading, rotate_exactly, writing
from kvrelay.models.torch_block import ACTIVATIONS

_MOST_ROWS_IN_A_SLICE = 1024
_PAIRS_IN_A_SLICE = 4 << 20  # of a query and a key


def read_vision_config(
    source: Mapping[str, Any], positions_per_tile: int, **options: Any
) -> VisionConfig:
    """Read the config of a SigLIP or CLIP tower."""
    heads = source["num_attention_heads"]
    require_supported(source, "num_channels", 3)
    options["activation"] = require_supported(source, "hidden_act", *ACTIVATIONS)
    options["eps"] = source["layer_norm_eps"]
    config = VisionConfig(
        hidden_size=source["hidden_size"],
        layers=source["num_hidden_layers"],
        heads=heads,
        tile_size=source["image_size"],
        patch_size=source["patch_size"],
        positions_per_tile=positions_per_tile,
        options=options,
    )
    _heads(config)  # refused now, before any weights are fetched
    return config


def _heads(config: VisionConfig) -> Heads:
    return Heads(config.heads, config.heads, config.hidden_size // config.heads)


class LayerNames(NamedTuple):
    """What a checkpoint calls the parts of a layer. The defaults are SigLIP's and CLIP's."""

    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    out: str = "self_attn.out_proj"
    norms: tuple[str, str] = ("layer_norm1", "layer_norm2")
    mlp: tuple[str, str] = ("mlp.fc1", "mlp.fc2")
    gates: tuple[str, ...] = ()  # their tanh multiplies what attention and the MLP add


def read_gate(checkpoint: Checkpoint, name: str) -> float:
    return math.tanh(checkpoint.tensor(name, 1).item())


def encoder_parts(
    name: str,
    layers: int,
    config: VisionConfig,
    checkpoint: Checkpoint,
    prefix: str,
    names: LayerNames,
) -> Parts:
    """The checkpoint has layer 3 under `prefix` + "3.". Its norms are folded into the matrices."""

    def read(index: int, part: str) -> Affine:
        return checkpoint.affine(f"{prefix}{index}.{part}")

    def qkv(index: int) -> Affine:
        fused = stacked(*(read(index, part) for part in names.qkv))
        return reading(fused, read(index, names.norms[0]))

    norm = {"eps": config.options["eps"], "layer_norm": True}
    yield f"{name}.in", Piece("projection", {"project": qkv(0)}, norm)
    for index in range(layers):
        gates = [read_gate(checkpoint, f"{prefix}{index}.{each}") for each in names.gates] or [1, 1]
        linears = {
            "out": writing(read(index, names.out), gates[0]),
            "up": reading(read(index, names.mlp[0]), read(index, names.norms[1])),
            "down": writing(read(index, names.mlp[1]), gates[1]),
        }
        if index + 1 < layers:
            linears["next"] = qkv(index + 1)
        options = norm | {"activation": config.options["activation"]}
        yield f"{name}.{index}", Piece("layer", linears, options)


def patches(tile: NDArray[np.float32], size: int) -> Tensor:
    """A [3, height, width] tile as one row a patch, to go with a flattened convolution weight."""
    grid = torch.from_numpy(tile).unfold(1, size, size).unfold(2, size, size)
    return grid.permute(1, 2, 0, 3, 4).reshape(-1, 3 * size * size)


class Encoder:
    """Runs the pieces of `encoder_parts` on a rotated residual. Every row attends to all."""

    def __init__(
        self,
        name: str,
        layers: int,
        config: VisionConfig,
        backend: Backend,
        kernel: AttentionKernel,
    ) -> None:
        self._heads = _heads(config)
        self._kernel = kernel
        self._project = backend.piece(f"{name}.in")
        self._layers = [backend.piece(f"{name}.{index}") for index in range(layers)]

    def run(
        self, x: Tensor, padding: int = 0, taps: Sequence[int] = ()
    ) -> Generator[None, None, list[Tensor]]:
        """Yield after each layer. Return the last residual, then that after each layer in `taps`.

        The tap -1 is x itself. The last `padding` rows do not attend to one another.
        """
        slabs, storage = self._kv_storage(x)
        real = len(x) - padding
        runs = [Run(slabs, 0, real, visible=len(x)), Run(slabs, real, padding, visible=real)]
        attention = Attention(self._heads, storage, runs, self._kernel)
        qkv, tapped = self._project(x), {-1: x}
        for index, finish in enumerate(self._layers):
            attention.store(qkv[0])
            x, *qkv = finish(x, attention.attend(qkv[0]))
            if index in taps:
                tapped[index] = x
            yield
        return [x, *(tapped[tap] for tap in taps)]

    def sliced_layers(self, x: Tensor, rope: NDArray[np.float32]) -> Iterator[int | None]:
        """Update `x` in place, in slices of rows, since one layer of a large picture takes seconds.

        Yields None before each slice, and the layer's index after its last. `rope` has x's rows.
        """
        slabs, storage = self._kv_storage(x)
        size = min(max(_PAIRS_IN_A_SLICE // len(x), BLOCK_SIZE), _MOST_ROWS_IN_A_SLICE)
        parts = [slice(first, min(first + size, len(x))) for first in range(0, len(x), size)]

        def attention(part: slice) -> Attention:
            run = Run(slabs, part.start, part.stop - part.start, visible=len(x))
            return Attention(self._heads, storage, [run], self._kernel, rope)

        qkv = x.new_empty(len(x), 3 * x.shape[1])
        for part in parts:
            yield None
            (qkv[part],) = self._project(x[part])
        for index, finish in enumerate(self._layers):
            for part in parts:
                attention(part).store(qkv[part])
            for part in parts:
                yield None
                x[part], *following = finish(x[part], attention(part).attend(qkv[part]))
                if following:
                    qkv[part] = following[0]
            yield index

    def _kv_storage(self, x: Tensor) -> tuple[range, NDArray[np.uint8]]:
        """The slabs and the memory for one layer's keys and values, which every layer reuses."""
        slabs = range(blocks_for(len(x)))
        return slabs, self._kernel.storage(self._heads, len(slabs))


# A CLIP-style tower puts a class token before each tile's patches, and applies LayerNorm to the
# residual itself. That norm has no linear layer to be folded into, so its weights are a table.


def patch_piece(checkpoint: Checkpoint, name: str, config: VisionConfig) -> Piece:
    """The patch convolution as a linear layer. Its output is not rotated: a norm comes first."""
    size = config.patch_size
    weight, bias = checkpoint.affine(name, config.hidden_size, 3, size, size)
    linear = Affine(weight.flatten(1), torch.zeros(len(weight)) if bias is None else bias)
    return Piece("projection", {"project": linear})


def with_class_row(patch_rows: Tensor) -> Tensor:
    """Make room for the class token, whose embedding is part of the first position's."""
    return functional.pad(patch_rows, (0, 0, 1, 0))


def norm_table(checkpoint: Checkpoint, name: str, config: VisionConfig) -> Tensor:
    parts = ("weight", "bias")
    return torch.stack([checkpoint.tensor(f"{name}.{part}", config.hidden_size) for part in parts])


def normalised(x: Tensor, table: Tensor, eps: float, shift: Tensor | float = 0.0) -> Tensor:
    """Apply LayerNorm to an unrotated residual, add `shift`, and rotate the result."""
    weight, bias = table.float()
    return rotate_exactly(layer_norm(x, eps) * weight + bias + shift)


def layer_norm(x: Tensor, eps: float) -> Tensor:
    return torch.from_numpy(standardized(x.contiguous().numpy(), eps))
