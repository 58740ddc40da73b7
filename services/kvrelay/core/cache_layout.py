"""How a decoder's KV and recurrent state are laid out in the blocks of the KV pool.

Layers that keep the same kind of memory form a group, and a sequence has one block table for each
group. Every block has the same size, so that one pool serves them all. vLLM calls this a hybrid KV
cache.

Most models have one group, whose blocks hold 64 positions of every layer. Gemma 3 1B has 4 layers
of full attention and 22 with a sliding window. Its blocks hold 4 layers, in one full group and six
window groups.
"""

import math
from collections.abc import Iterable, Sequence
from enum import StrEnum
from functools import cached_property
from itertools import accumulate, combinations
from typing import NamedTuple

from kvrelay.core.layers import AttentionLayer, CrossAttentionLayer, Layer, RecurrentLayer

BLOCK_SIZE = 64  # positions in a KV block
NO_BLOCK = -1  # in a block table, where a sliding window has moved on

# A block's size is chosen for a sequence that is this many times as long as its window.
_TYPICAL_WINDOWS = 8
# Each group adds work to a step, so fewer groups are worth this much more memory.
_PADDING_ALLOWED = 1.05


def blocks_for(positions: int) -> int:
    return -(-positions // BLOCK_SIZE)


class KVDType(StrEnum):
    """The type in which keys and values are kept."""

    INT8 = "int8"
    FLOAT16 = "float16"

    def position_bytes(self, head_dim: int) -> int:
        """Of one KV head's key and value. In int8, their scales take eight bytes."""
        return 2 * head_dim + 8 if self is KVDType.INT8 else 2 * 2 * head_dim


class KVShape(NamedTuple):
    """Layers that each keep `heads` keys and values of `size` channels for a position."""

    layers: tuple[int, ...]
    heads: int
    size: int


class GroupKind(StrEnum):
    """What a group's blocks hold, in the words that error messages use."""

    FULL = "self-attention KV"
    WINDOW = "sliding-window KV"
    CROSS = "cross-attention KV"
    RECURRENT = "recurrent state"


class CacheGroup(NamedTuple):
    """Layers that share a block table.

    A block is read and relayed as 64 slots of `slot_bytes`, and any rest of it is padding. In full
    and window groups a slot is a position.
    """

    kind: GroupKind
    slot_bytes: int
    shapes: tuple[KVShape, ...] = ()  # in the order in which a block holds them
    window_blocks: int = 0  # how many earlier blocks a position can attend to

    def first_block(self, number: int) -> int:
        """The first block that attention reads for the positions in block `number`."""
        return max(number - self.window_blocks, 0) if self.kind is GroupKind.WINDOW else 0


class CacheLayout:
    """A decoder's groups, and the sizes that follow from its layers.

    Given a `context`, sliding windows get groups of their own if that saves memory at that length.
    Without one, all self-attention layers are one full group. That is the layout of KV files,
    and in float16 it is `TextConfig.cache`.

    `full`, `windows` and `attention` (the two together) are ranges of indices into `groups`.
    `cross` and `recurrent` are an index or None.
    """

    def __init__(self, layers: Sequence[Layer], dtype: KVDType, context: int | None = None) -> None:
        self.dtype = dtype
        self._attention = {i: it for i, it in enumerate(layers) if isinstance(it, AttentionLayer)}
        self._recurrent = [layer for layer in layers if isinstance(layer, RecurrentLayer)]
        whole = self._group(i for i, it in self._attention.items() if it.kv_from in (None, i))
        self.shapes = whole.shapes
        self.position_bytes = whole.slot_bytes  # of every layer together
        # A model's config is refused unless a unit of state fits a float16 block.
        is_small = dtype is KVDType.INT8 and BLOCK_SIZE * whole.slot_bytes < self.unit_bytes
        self._widest_slot = whole.slot_bytes * (1 + is_small)
        has_cross = any(isinstance(layer, CrossAttentionLayer) for layer in layers)

        split = self._split(context) if context and not has_cross else None
        slot_bytes, groups = split or (self._widest_slot, [whole])
        self.block_bytes = BLOCK_SIZE * slot_bytes
        self.attention = range(len(groups))
        self.full = range(sum(group.kind is GroupKind.FULL for group in groups))
        self.windows = self.attention[len(self.full) :]
        self.cross = len(groups) if has_cross else None
        if has_cross:
            groups.append(whole._replace(kind=GroupKind.CROSS))
        self.recurrent = len(groups) if self._recurrent else None
        if self._recurrent:
            groups.append(CacheGroup(GroupKind.RECURRENT, slot_bytes))
        self.groups = tuple(groups)
        # A window or a state cannot go back to any position, so a hit must end at a checkpoint.
        self.needs_checkpoints = bool(self.windows or self._recurrent)

    @property
    def units_in_a_block(self) -> int:
        """Recurrent state lies in blocks of the pool as float32, and no unit spans two blocks."""
        return BLOCK_SIZE * self._widest_slot // self.unit_bytes if self._recurrent else 0

    @cached_property
    def state_blocks(self) -> int:
        """How many blocks hold one sequence's recurrent state."""
        return -(-self._units // self.units_in_a_block) if self._recurrent else 0

    @property
    def kv_layout(self) -> str:
        """The layout's name in fingerprints. Stored bundles and KV files hold this string."""
        shapes = (f"{len(layers)}x{heads}x{size}" for layers, heads, size in self.shapes)
        state = f":state{self.state_blocks}" if self.state_blocks else ""
        return f"v1:{self.dtype}:{'+'.join(shapes)}:block{BLOCK_SIZE}{state}"

    @property
    def _units(self) -> int:
        return sum(layer.units for layer in self._recurrent)

    @property
    def unit_bytes(self) -> int:
        """Of recurrent state: one head's, or one strip of a convolution's."""
        return next((4 * it.state_size // it.units for it in self._recurrent), 0)

    def _split(self, context: int) -> tuple[int, list[CacheGroup]] | None:
        """A slot's bytes and the groups, full ones first. None if windows would save nothing."""
        by_window = self._layers_by_window(context)
        if not any(by_window):
            return None
        sizes = [self._layer_bytes(index) for own in by_window.values() for index in own]
        least = max(sizes)
        if self._recurrent:  # a block holds the same units in every layout
            state_bytes = min(self._units, self.units_in_a_block) * self.unit_bytes
            least = max(least, -(-state_bytes // BLOCK_SIZE))
        # A slot is a whole number of slabs, and no use unless some layers fill it.
        candidates = {least + -least % math.gcd(*sizes)}
        for own in by_window.values():
            ends = [0, *accumulate(map(self._layer_bytes, own))]
            candidates |= {end - start for start, end in combinations(ends, 2)}
        options = {
            size: [it for window, own in by_window.items() for it in self._pack(own, window, size)]
            for size in candidates
            if size >= least
        }

        def typical_bytes(size: int) -> int:
            kinds = (group.kind for group in options[size])
            return size * sum(_TYPICAL_WINDOWS if it is GroupKind.FULL else 1 for it in kinds)

        allowed = _PADDING_ALLOWED * min(map(typical_bytes, options))
        fitting = (size for size in options if typical_bytes(size) <= allowed)
        size = min(fitting, key=lambda size: (len(options[size]), size))
        last = blocks_for(context)
        blocks = sum(last - group.first_block(last - 1) for group in options[size])
        return (size, options[size]) if blocks * size < last * self._widest_slot else None

    def _layers_by_window(self, context: int) -> dict[int, list[int]]:
        """The layers that keep KV, by the widest window that reads it. 0, for none, comes first."""
        widest: dict[int, int] = {}
        for index, layer in self._attention.items():
            source = index if layer.kv_from is None else layer.kv_from
            widest[source] = max(widest.get(source, 0), min(layer.window or context, context))
        by_window: dict[int, list[int]] = {}
        for index, window in widest.items():
            by_window.setdefault(0 if window == context else window, []).append(index)
        return dict(sorted(by_window.items()))

    def _pack(self, layers: list[int], window: int, slot_bytes: int) -> list[CacheGroup]:
        """Groups of as many consecutive layers as fit in a block."""
        parts: list[list[int]] = []
        room = 0
        for index in layers:
            if room < self._layer_bytes(index):
                parts.append([])
                room = slot_bytes
            parts[-1].append(index)
            room -= self._layer_bytes(index)
        return [self._group(part, window) for part in parts]

    def _group(self, layers: Iterable[int], window: int = 0) -> CacheGroup:
        by_shape: dict[tuple[int, int], list[int]] = {}
        for index in layers:
            heads = self._attention[index].heads
            by_shape.setdefault((heads.kv, heads.size), []).append(index)
        shapes = tuple(KVShape(tuple(own), *shape) for shape, own in by_shape.items())
        size = sum(self._layer_bytes(index) for shape in shapes for index in shape.layers)
        if window:
            return CacheGroup(GroupKind.WINDOW, size, shapes, blocks_for(window - 1))
        return CacheGroup(GroupKind.FULL, size, shapes)

    def _layer_bytes(self, index: int) -> int:
        """One position's keys and values."""
        heads = self._attention[index].heads
        return heads.kv * self.dtype.position_bytes(heads.size)
