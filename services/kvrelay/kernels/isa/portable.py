"""What an instruction set gives the kernels, in plain LLVM vector code that any CPU runs.

Other instruction sets override it. They may change the speed of a result, but never its bits.
"""

from collections.abc import Sequence
from typing import Any

from kvrelay.kernels.llvm import I8, I32, like, viewed


class Portable:
    name = "portable"
    lanes = 8  # int32 sums in one vector register
    mr = 4  # rows that the matmul takes at once, few enough that their sums stay in registers
    # True if the matmul does not use `dot`, but `multiply_bytes` and `multiply_words`.
    by_nibbles = False
    planes = 1  # how many vectors `split` makes of one
    attention_rows: tuple[int, ...] = (4, 1)  # the heights of the tiles of integer attention

    def attention_columns(self, rows: int) -> int:
        """The widest tile of this many rows whose sums stay in registers."""
        return 32 if rows <= 3 else 16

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
