"""Which full blocks hold which prefixes."""

from collections.abc import Iterable


class PrefixIndex:
    """A one-to-one map between block keys and blocks."""

    def __init__(self) -> None:
        self._blocks: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    def __contains__(self, block: int) -> bool:
        return block in self._keys

    def match(self, keys: Iterable[bytes]) -> list[int]:
        """The blocks of the longest run of leading keys that are all here."""
        blocks = []
        for key in keys:
            if (block := self._blocks.get(key)) is None:
                break
            blocks.append(block)
        return blocks

    def add(self, key: bytes, block: int) -> None:
        """Two sequences can compute the same block; the first to finish it stays."""
        if key not in self._blocks and block not in self._keys:
            self._blocks[key] = block
            self._keys[block] = key

    def remove(self, block: int) -> None:
        del self._blocks[self._keys.pop(block)]
