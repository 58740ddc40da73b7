"""The memory that holds every sequence's keys, values and recurrent state."""

import math
import mmap
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvrelay.core.cache_layout import (
    BLOCK_SIZE,
    CacheGroup,
    CacheLayout,
    KVDType,
    KVShape,
    blocks_for,
)
from kvrelay.kernels.memory import huge_pages

Bytes = NDArray[np.uint8]
_Views = Iterator[NDArray[Any]]

_QUARTER = BLOCK_SIZE // 4  # an int8 block interleaves the values of its four quarters
_SCALES = {"key_scales": "<f4", "anchor_shares": "<f2", "value_log_scales": "<f2"}


class KVPool:
    """Blocks of one size, as in PagedAttention (Kwon et al., 2023). Any group can use any block.

    A block divides into slabs of `slab_bytes`: one for a layer, or several for a layer that is
    wider than others. Each KV type's attention kernel gives the layout inside a layer.
    """

    def __init__(self, layout: CacheLayout, blocks: int) -> None:
        self.layout = layout
        self.blocks = blocks
        self.slab_bytes = math.gcd(*map(self._layer_bytes, layout.shapes))
        # For each layer that keeps KV: its group, and its first slab within a block.
        self.locations: dict[int, tuple[int, int]] = {}
        for group in layout.attention:
            slab = 0
            for shape in layout.groups[group].shapes:
                for layer in shape.layers:
                    self.locations[layer] = group, slab
                    slab += self._layer_bytes(shape) // self.slab_bytes
        memory = huge_pages(blocks * layout.block_bytes)
        self.data = np.frombuffer(memory, np.uint8).reshape(blocks, -1)
        self._block_slabs = layout.block_bytes // self.slab_bytes

    def slabs(self, blocks: Sequence[int]) -> list[int]:
        """The first slab of each block."""
        return [block * self._block_slabs for block in blocks]

    def all_slabs(self, blocks: Sequence[int]) -> list[int]:
        """Every slab of the blocks. Cross-attention spreads its own layers over them."""
        return [first + slab for first in self.slabs(blocks) for slab in range(self._block_slabs)]

    def copy(self, source: int, target: int) -> None:
        self.data[target] = self.data[source]

    def fault_in(self, block: int) -> None:
        """Take now the page faults of a first write to this block. Its contents are lost."""
        self.data[block, :: mmap.PAGESIZE] = 0

    def read(self, group: int, table: Sequence[int], start: int, count: int) -> memoryview:
        """As `gather`, but a whole block comes as it lies, uncopied: use it while it is held."""
        if (block := self._whole_block(group, table, start, count)) is not None:
            return block.data
        return self.gather(group, table, start, count).data

    def write(self, group: int, table: Sequence[int], start: int, data: bytes) -> None:
        """Store what `read` gave."""
        count = len(data) // self.layout.groups[group].slot_bytes
        if (block := self._whole_block(group, table, start, count)) is None:
            self.scatter(group, table, start, data)
        else:
            block[:] = np.frombuffer(data, np.uint8)

    def gather(self, group: int, table: Sequence[int], start: int, count: int) -> Bytes:
        """`count` slots of a block table, in the layout of `gathered_type`."""
        gathered = np.empty(count * self.layout.groups[group].slot_bytes, np.uint8)
        for stored, own in self._pairs(self.layout.groups[group], table, start, gathered):
            own[...] = stored
        return gathered

    def scatter(self, group: int, table: Sequence[int], start: int, data: bytes) -> None:
        """Store what `gather` gave."""
        gathered = np.frombuffer(data, np.uint8)
        for stored, own in self._pairs(self.layout.groups[group], table, start, gathered):
            stored[...] = own

    def _layer_bytes(self, shape: KVShape) -> int:
        return shape.heads * BLOCK_SIZE * self.layout.dtype.position_bytes(shape.size)

    def _whole_block(
        self, group: int, table: Sequence[int], start: int, count: int
    ) -> Bytes | None:
        if count != BLOCK_SIZE or start % BLOCK_SIZE:
            return None
        return self.data[table[start // BLOCK_SIZE], : count * self.layout.groups[group].slot_bytes]

    def _pairs(
        self, group: CacheGroup, table: Sequence[int], start: int, gathered: Bytes
    ) -> Iterator[tuple[NDArray[Any], NDArray[Any]]]:
        """Matching views of the pool and of `gathered`, for each quarter of a block."""
        count, dtype = len(gathered) // group.slot_bytes, self.layout.dtype
        stop, ours = start + count, list(_by_slot(group, dtype, gathered, count))
        for number in range(start // BLOCK_SIZE, blocks_for(stop)):
            stored = list(_by_quarter(group, dtype, self.data[table[number]]))
            for quarter, base in enumerate(range(number * BLOCK_SIZE, stop, _QUARTER)[:4]):
                if (first := max(start, base)) < (last := min(stop, base + _QUARTER)):
                    here, there = (
                        slice(first - base, last - base),
                        slice(first - start, last - start),
                    )
                    for in_block, own in zip(stored, ours, strict=True):
                        yield in_block[..., quarter, here, :], own[..., there, :]


def gathered_type(shape: KVShape, dtype: KVDType, count: int) -> np.dtype[np.void]:
    """One layer's KV for `count` positions outside the pool. KV files hold it, layer by layer."""
    heads, size = shape.heads, shape.size
    if dtype is KVDType.FLOAT16:
        return np.dtype(
            [("keys", "<f2", (heads, size, count)), ("values", "<f2", (heads, count, size))]
        )
    return np.dtype(
        [
            ("keys", "u1", (heads, count, size)),
            ("values", "i1", (heads, count, size)),
            *((name, kind, (heads, count, 1)) for name, kind in _SCALES.items()),
        ]
    )


def gathered_layers(
    group: CacheGroup, dtype: KVDType, gathered: Bytes, count: int
) -> Iterator[NDArray[np.void]]:
    """For each of the group's shapes, its layers as `gathered_type`."""
    for shape in group.shapes:
        layer = gathered_type(shape, dtype, count)
        length = len(shape.layers) * layer.itemsize
        yield gathered[:length].view(layer)
        gathered = gathered[length:]


def _by_slot(group: CacheGroup, dtype: KVDType, gathered: Bytes, count: int) -> _Views:
    """Views of each part of `count` gathered slots, as [..., slot, channel]."""
    if not group.shapes:
        yield gathered.reshape(count, -1)
    for own in gathered_layers(group, dtype, gathered, count):
        if dtype is KVDType.FLOAT16:
            yield from (own["keys"].swapaxes(2, 3), own["values"])
        else:
            yield from (own["keys"].view("u4"), own["values"], *(own[name] for name in _SCALES))


def _by_quarter(group: CacheGroup, dtype: KVDType, block: Bytes) -> _Views:
    """Views of the same parts of a block, as [..., quarter, slot, channel]."""

    def quartered(view: NDArray[Any]) -> NDArray[Any]:
        return view.reshape(*view.shape[:-2], 4, _QUARTER, -1)

    block = block[: BLOCK_SIZE * group.slot_bytes]
    if dtype is KVDType.FLOAT16 or not group.shapes:
        yield from map(quartered, _by_slot(group, dtype, block, BLOCK_SIZE))
        return
    for layers, heads, size in group.shapes:
        scales = ((name, kind, (BLOCK_SIZE, 1)) for name, kind in _SCALES.items())
        keys = "keys", "u4", (size // 4, BLOCK_SIZE)
        head = np.dtype([("values", "i1", (_QUARTER, size, 4)), *scales, keys])
        length = len(layers) * heads * head.itemsize
        own, block = block[:length].view(head).reshape(len(layers), heads), block[length:]
        yield quartered(own["keys"].swapaxes(2, 3))
        yield own["values"].transpose(0, 1, 4, 2, 3)
        yield from (quartered(own[name]) for name in _SCALES)
