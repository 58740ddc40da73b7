"""What an instruction set gives the kernels, in plain LLVM vector code that any CPU runs.

Other instruction sets override it. They may change the speed of a result, but never its bits.
"""

from collections.abc import Sequence
from typing import Any

from kvrelay.kernels.llvm import I8, I32, at, like, splat, viewed


class Portable:
    name = "portable"
    lanes = 8  # int32 sums in one vector register
    mr = 4  # rows that the matmul takes at once, few enough that their sums stay in registers
    # True if the matmul does not use `dot`, but `multiply_bytes` and `multiply_words`.
    by_nibbles = False
    by_pairs = False  # true if the matmul takes two rows at a time, with `multiply_pairs`
    rows_by_codes = 0  # up to so many rows, `dot` takes 4-bit codes and not their bytes
    # 128 if no instruction multiplies unsigned bytes by signed ones. `dot` then takes its inputs as
    # unsigned too. They are stored with this added, and each kernel takes it out of its sums.
    input_offset = 0
    quads_in_a_load = 1  # how many neighbours `everywhere` can serve with one load
    word_lanes = 8  # int32 lanes in a total of `add_words`
    planes = 1  # how many vectors `split` makes of one
    attention_rows: tuple[int, ...] = (4, 1)  # the heights of the tiles of integer attention

    def matmul_vectors(self, rows: int, kind: int) -> int:
        """How many vectors of outputs one pass over a panel of 32 computes for this many rows."""
        return 32 // self.lanes if rows <= 2 else 2

    def attention_columns(self, rows: int) -> int:
        """The widest tile of this many rows whose sums stay in registers."""
        return 32 if rows <= 3 else 16

    def everywhere(self, builder: Any, address: Any, index: int, run: int) -> Any:
        """The int32 with this index, among the `run` at an address, in every lane."""
        return splat(builder, builder.load(at(builder, address, I32, index)), self.lanes)

    def flipped(self, builder: Any, quads: Any) -> Any:
        """With an `input_offset`, add it to signed bytes, or take it from unsigned ones."""
        return builder.xor(quads, like(quads, 0x80808080 - 2**32)) if self.input_offset else quads

    def split(self, builder: Any, quads: Any, signed: bool) -> list[Any]:
        """Turn int32 lanes of four bytes into the planes that `dot` takes, one after another."""
        return [quads]

    def dot(self, builder: Any, total: Any, weights: Any, inputs: Any) -> Any:
        """To each int32 lane, add its unsigned weights times its signed inputs, of one plane."""
        weights = viewed(builder, weights, I32)
        for shift in range(0, 32, 8):
            weight = builder.and_(builder.lshr(weights, like(total, shift)), like(total, 255))
            value = builder.ashr(builder.shl(inputs, like(total, 24 - shift)), like(total, 24))
            total = builder.add(total, builder.mul(weight, value))
        return total

    def signed_dot(self, builder: Any, total: Any, left: Any, right: Any) -> Any:
        """`dot` of two vectors of signed bytes, for an instruction set with an `input_offset`."""
        raise NotImplementedError

    def multiply_pairs(self, builder: Any, total: Any, weights: Any, inputs: Any) -> Any:
        """int32 total[2, 2] += unsigned weights[2, 8] @ signed inputs[2, 8].T"""
        raise NotImplementedError

    def nibbles(self, builder: Any, pairs: Any) -> list[Any]:
        """The low and the high four bits of each byte, in 16-bit lanes."""
        shifted = builder.lshr(pairs, like(pairs, 4))
        return [builder.and_(each, like(pairs, 0x0F0F)) for each in (pairs, shifted)]

    def look_up(self, builder: Any, table: Sequence[int], codes: Any) -> Any:
        """Replace each byte, which is under 16, by that entry of a table of bytes."""
        values = indices = viewed(builder, codes, I8)
        for index, entry in enumerate(table):
            is_it = builder.icmp_unsigned("==", indices, like(indices, index))
            values = builder.select(is_it, like(indices, entry), values)
        return builder.bitcast(values, codes.type)

    def multiply_bytes(self, builder: Any, unsigned: Any, signed: Any) -> Any:
        """Multiply bytes, and add neighbouring products into int16 lanes."""
        raise NotImplementedError

    def multiply_words(self, builder: Any, left: Any, right: Any) -> Any:
        """Multiply int16 lanes, and add neighbouring products into int32 lanes."""
        pairs = [viewed(builder, each, I32) for each in (left, right)]
        half = like(pairs[0], 16)
        low = builder.mul(*(builder.ashr(builder.shl(each, half), half) for each in pairs))
        return builder.add(low, builder.mul(*(builder.ashr(each, half) for each in pairs)))

    def add_words(self, builder: Any, total: Any, left: Any, right: Any) -> Any:
        """Add `multiply_words` to a total, which only `word_sums` can read."""
        return builder.add(total, self.multiply_words(builder, left, right))

    def word_sums(self, builder: Any, total: Any) -> Any:
        return total
