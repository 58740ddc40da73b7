"""Which blocks hold which prefixes."""

from collections.abc import Iterable
from typing import NamedTuple


class Run(NamedTuple):
    """The tokens at the start of a block, and the key of the block before it."""

    after: bytes
    token_ids: tuple[int, ...]


class PrefixIndex:
    """A one-to-one map between keys and full blocks. Any block can also be listed by its run."""

    def __init__(self) -> None:
        self._blocks: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}
        self._followers: dict[bytes, dict[tuple[int, ...], int]] = {}
        self._runs: dict[int, Run] = {}

    def __contains__(self, block: int) -> bool:
        return block in self._keys or block in self._runs

    def find(self, key: bytes) -> int | None:
        return self._blocks.get(key)

    def key_of(self, block: int) -> bytes | None:
        return self._keys.get(block)

    def match(self, keys: Iterable[bytes]) -> list[int]:
        """The blocks of the longest run of leading keys that are all here."""
        blocks = []
        for key in keys:
            if (block := self._blocks.get(key)) is None:
                break
            blocks.append(block)
        return blocks

    def most_alike(self, run: Run) -> tuple[int, int]:
        """The block that shares most of the run's first tokens, and their count, which may be 0."""
        followers = self._followers.get(run.after, {}).items()
        found = ((block, _shared(token_ids, run.token_ids)) for token_ids, block in followers)
        return max(found, key=lambda pair: pair[1], default=(0, 0))

    def add(self, key: bytes, block: int) -> None:
        """Two sequences can compute the same block; the first to finish it stays."""
        if key not in self._blocks and block not in self._keys:
            self._blocks[key] = block
            self._keys[block] = key

    def add_run(self, run: Run, block: int) -> None:
        if block not in self._runs and self.most_alike(run)[1] < len(run.token_ids):
            self._followers.setdefault(run.after, {})[run.token_ids] = block
            self._runs[block] = run

    def remove(self, block: int) -> None:
        if key := self._keys.pop(block, None):
            del self._blocks[key]
        if run := self._runs.pop(block, None):
            del self._followers[run.after][run.token_ids]
            if not self._followers[run.after]:
                del self._followers[run.after]


def _shared(first: tuple[int, ...], second: tuple[int, ...]) -> int:
    differing = (at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))
