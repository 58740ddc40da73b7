"""Writes KV of the other type into a pool, so that a KV file opens whichever type saved it."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvrelay.core.cache_layout import BLOCK_SIZE, CacheLayout, GroupKind, KVDType
from kvrelay.core.layers import Heads
from kvrelay.kernels.attention import Attention, AttentionKernel, Run
from kvrelay.kernels.attention_kernel import HADAMARD_SIZES
from kvrelay.kv.pool import KVPool, gathered_layers
from kvrelay.models.torch_block import hadamard_matrix


def write_converted(
    pool: KVPool,
    kernel: AttentionKernel,
    key_gains: Mapping[int, Tensor],
    source: CacheLayout,
    index: int,
    table: Sequence[int],
    data: bytes,
) -> None:
    """Store all the slots of a group, as a pool of the layout `source` gathered them.

    `key_gains` is what each layer's keys are multiplied by in int8; see `key_balance.py`.
    """
    group, gathered = source.groups[index], np.frombuffer(data, np.uint8)
    if group.kind is GroupKind.RECURRENT:
        return _write_state(pool, source, table, gathered)
    count, power = len(data) // group.slot_bytes, 1 if source.dtype is KVDType.FLOAT16 else -1
    runs = [Run(pool.slabs(table), 0, count)]
    parts = gathered_layers(group, source.dtype, gathered, count)
    for shape, layers in zip(group.shapes, parts, strict=True):
        heads = Heads(shape.heads, shape.heads, shape.size)
        attention = Attention(heads, pool.data, runs, kernel, slab_bytes=pool.slab_bytes)
        for layer, stored in zip(shape.layers, layers, strict=True):
            keys, values = _as_floats(stored, source.dtype)
            if group.kind is GroupKind.FULL and layer in key_gains:
                keys *= key_gains[layer] ** power
            rows = torch.cat([keys, values]).transpose(0, 1).reshape(count, -1)
            attention.store(rows.contiguous(), pool.locations[layer][1])
    return None


def _as_floats(layer: np.void, dtype: KVDType) -> tuple[Tensor, Tensor]:
    """Keys and values as [heads, position, head_dim]."""
    keys, values = (torch.tensor(layer[part], dtype=torch.float32) for part in ("keys", "values"))
    if dtype is KVDType.FLOAT16:
        return keys.transpose(1, 2), values
    keys = (keys - 128) * torch.tensor(layer["key_scales"])
    anchors = keys[:, torch.arange(keys.shape[1]) // BLOCK_SIZE * BLOCK_SIZE]
    keys += anchors * torch.tensor(layer["anchor_shares"])
    values *= torch.tensor(layer["value_log_scales"]).float().exp2()
    hadamard = _hadamard(keys.shape[2])
    return keys @ hadamard, values @ hadamard


def _hadamard(head_dim: int) -> Tensor:
    parts = []
    for size in HADAMARD_SIZES:
        count, head_dim = divmod(head_dim, size)
        parts += [hadamard_matrix(size, size).float()] * count
    return torch.block_diag(*parts)


def _write_state(
    pool: KVPool, source: CacheLayout, table: Sequence[int], gathered: NDArray[np.uint8]
) -> None:
    """The state is float32 in both types, but a block of each holds another number of units."""
    theirs, ours = (it.units_in_a_block * it.unit_bytes for it in (source, pool.layout))
    units = gathered.reshape(-1, BLOCK_SIZE * source.groups[-1].slot_bytes)[:, :theirs].ravel()
    for number, block in enumerate(table):
        own = units[number * ours : (number + 1) * ours]
        pool.data[block] = 0
        pool.data[block, : len(own)] = own
