"""The memory that holds every sequence's keys and values."""

import mmap
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from kvrelay.core.config import BLOCK_SIZE, TextConfig


def blocks_for(positions: int) -> int:
    return -(-positions // BLOCK_SIZE)


class KVPool:
    """Blocks of BLOCK_SIZE positions, each with one slab for every layer.

    As bytes, `count` positions are float16 [layer][keys, values], with keys as
    [kv_heads, head_dim, count] and values as [kv_heads, count, head_dim]. For a whole block that
    is its layout in memory, so relaying it is one copy.
    """

    def __init__(self, config: TextConfig, blocks: int) -> None:
        self.blocks = blocks
        self._shape = config.kv_shape
        self._position_bytes = config.kv_bytes_per_position
        # Anonymous pages cost nothing until they are written.
        size = blocks * BLOCK_SIZE * self._position_bytes
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        with suppress(AttributeError, OSError):  # huge pages are Linux's, and optional there
            memory.madvise(mmap.MADV_HUGEPAGE)
        self.data = np.frombuffer(memory, np.float16).reshape(blocks, self._shape.layers, 2, -1)

    def slabs(self, blocks: Sequence[int]) -> list[int]:
        """The slab of each block's first layer."""
        layers = self._shape.layers
        return [block * layers for block in blocks]

    def all_slabs(self, blocks: Sequence[int]) -> list[int]:
        """Every slab of the blocks. Cross-attention spreads its own layers over them."""
        return [
            first + layer for first in self.slabs(blocks) for layer in range(self._shape.layers)
        ]

    def read(self, blocks: Sequence[int], start: int, count: int) -> bytes:
        if count == BLOCK_SIZE and start % BLOCK_SIZE == 0:
            return self.data[blocks[start // BLOCK_SIZE]].tobytes()
        wire = np.empty(count * self._position_bytes // 2, np.float16)
        for stored, sent in self._pairs(blocks, start, wire):
            sent[...] = stored
        return wire.tobytes()

    def write(self, blocks: Sequence[int], start: int, data: bytes) -> None:
        for stored, sent in self._pairs(blocks, start, np.frombuffer(data, np.float16)):
            stored[...] = sent

    def _pairs(
        self, blocks: Sequence[int], start: int, wire: NDArray[np.float16]
    ) -> Iterator[tuple[NDArray[np.float16], NDArray[np.float16]]]:
        """Matching views of the pool and of `wire`, block by block."""
        keys, values = self._split(wire)
        stop = start + keys.shape[-1]
        for index in range(start // BLOCK_SIZE, blocks_for(stop)):
            base = index * BLOCK_SIZE
            first, last = max(start, base), min(stop, base + BLOCK_SIZE)
            here, there = slice(first - base, last - base), slice(first - start, last - start)
            block_keys, block_values = self._split(self.data[blocks[index]])
            yield block_keys[..., here], keys[..., there]
            yield block_values[..., here, :], values[..., there, :]

    def _split(self, flat: NDArray[np.float16]) -> tuple[NDArray[np.float16], NDArray[np.float16]]:
        layers, heads, size = self._shape
        keys = flat.reshape(layers, 2, heads, size, -1)[:, 0]
        values = flat.reshape(layers, 2, heads, -1, size)[:, 1]
        return keys, values
