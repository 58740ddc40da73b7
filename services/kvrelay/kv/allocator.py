"""Who holds which KV blocks. It never touches their contents."""

from collections import Counter, OrderedDict
from collections.abc import Sequence

from kvrelay.kv.prefix_index import PrefixIndex


class BlockAllocator:
    """Each block is in use, cached or free.

    A cached block is one that nobody holds and that `index` still names. It is handed out
    again, least recently used first, only when no block is free. A block costs memory once it has
    been used, so those past the first `usual` are first used only when none is cached.
    """

    def __init__(self, total: int, usual: int | None = None) -> None:
        self.total = total
        self.index = PrefixIndex()
        self._holders: Counter[int] = Counter()
        self._cached: OrderedDict[int, None] = OrderedDict()
        # A stack, so that pages already touched are used before new ones.
        self._free = list(reversed(range(usual or total)))
        self._reserve = list(reversed(range(usual or total, total)))

    @property
    def in_use(self) -> int:
        return len(self._holders)

    @property
    def cached(self) -> int:
        return len(self._cached)

    def can_allocate(self, count: int, shared: Sequence[int] = ()) -> bool:
        revived = sum(block in self._cached for block in shared)
        return count + revived <= self.total - self.in_use

    def allocate(self, count: int, shared: Sequence[int] = ()) -> list[int]:
        """Hold `shared`, which came from the index, and `count` more; returned in that order."""
        if not self.can_allocate(count, shared):
            raise MemoryError(f"{count} KV blocks are not available")
        for block in shared:
            self._cached.pop(block, None)
        blocks = [*shared, *(self._take() for _ in range(count))]
        self._holders.update(blocks)
        return blocks

    def release(self, blocks: Sequence[int]) -> None:
        # Last block first: a prefix is of use without its tail, but not the other way round.
        for block in reversed(blocks):
            holders = self._holders.pop(block) - 1
            if holders:
                self._holders[block] = holders
            elif block in self.index:
                self._cached[block] = None
            else:
                self._free.append(block)

    def _take(self) -> int:
        if self._free:
            return self._free.pop()
        if not self._cached:
            return self._reserve.pop()
        block, _ = self._cached.popitem(last=False)
        self.index.remove(block)
        return block
