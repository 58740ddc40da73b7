"""ARM with 128-bit vectors and dot products (Armv8.2), with or without i8mm (Armv8.6).

Neoverse N1 has only the first, as in Graviton 2 and Ampere Altra. Later server cores have both.
"""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir

from kvrelay.kernels.isa.portable import Portable
from kvrelay.kernels.llvm import I8, I32, at, call, like, load, picked, viewed
from kvrelay.kernels.packed import MXFP4


class Neon(Portable):
    name = "neon+dotprod"
    lanes = 4
    word_lanes = 8
    quads_in_a_load = 4
    rows_by_codes = 4
    attention_rows = (4, 2, 1)

    def __init__(self, i8mm: bool) -> None:
        self.name += "+i8mm" * i8mm
        self.by_pairs = i8mm
        self.mr = 8 if i8mm else 4
        self.input_offset = 0 if i8mm else 128  # usdot came with i8mm

    def matmul_vectors(self, rows: int, kind: int) -> int:
        """16 sums at most, which leaves half of the 32 registers for weights and inputs."""
        if kind == MXFP4 or rows > (4 if kind == 8 else 2):
            return 2
        return 8 if rows == 1 else 4

    def attention_columns(self, rows: int) -> int:
        return 32 if rows == 1 else 16

    def everywhere(self, builder: Any, address: Any, index: int, run: int) -> Any:
        """A dot product can name one lane of a register, so one load serves several."""
        count = min(run, self.quads_in_a_load)
        several = load(builder, at(builder, address, I32, index - index % count), count)
        return picked(builder, several, [index % count] * self.lanes)

    def dot(self, builder: Any, total: Any, weights: Any, inputs: Any) -> Any:
        return _add(builder, "udot" if self.input_offset else "usdot", total, weights, inputs)

    def signed_dot(self, builder: Any, total: Any, left: Any, right: Any) -> Any:
        return _add(builder, "sdot", total, right, left)  # only the last can name one lane

    def multiply_pairs(self, builder: Any, total: Any, weights: Any, inputs: Any) -> Any:
        return _add(builder, "usmmla", total, weights, inputs)

    def nibbles(self, builder: Any, pairs: Any) -> list[Any]:
        own = viewed(builder, pairs, I8)
        both = builder.and_(own, like(own, 15)), builder.lshr(own, like(own, 4))
        return [builder.bitcast(each, pairs.type) for each in both]

    def look_up(self, builder: Any, table: Sequence[int], codes: Any) -> Any:
        indices = viewed(builder, codes, I8)
        operands = [indices.type([*table]), indices]
        values = call(builder, "llvm.aarch64.neon.tbl1.v16i8", indices.type, operands)
        return builder.bitcast(values, codes.type)

    def add_words(self, builder: Any, total: Any, left: Any, right: Any) -> Any:
        """smlal and smlal2. Neighbours stay apart until `word_sums`."""
        wide = ir.VectorType(I32, self.word_lanes)
        return builder.add(total, builder.mul(builder.sext(left, wide), builder.sext(right, wide)))

    def word_sums(self, builder: Any, total: Any) -> Any:
        even, odd = (picked(builder, total, [*range(first, 8, 2)]) for first in (0, 1))
        return builder.add(even, odd)


def _add(builder: Any, instruction: str, total: Any, left: Any, right: Any) -> Any:
    operands = [total, viewed(builder, left, I8), viewed(builder, right, I8)]
    return call(builder, f"llvm.aarch64.neon.{instruction}.v4i32.v16i8", total.type, operands)
