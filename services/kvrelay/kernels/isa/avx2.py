"""x86 with 256-bit vectors, with or without AVX-VNNI."""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir

from kvrelay.kernels.isa.portable import Portable
from kvrelay.kernels.llvm import I8, I16, I32, call, like, viewed


class Avx2(Portable):
    name = "avx2"
    vpmaddubsw = "llvm.x86.avx2.pmadd.ub.sw"
    vpmaddwd = "llvm.x86.avx2.pmadd.wd"
    vpshufb = "llvm.x86.avx2.pshuf.b"

    def __init__(self, vnni: bool) -> None:
        self.name += "+vnni" * vnni
        # vpmaddubsw saturates on whole bytes. So without VNNI, the matmul multiplies each nibble
        # apart, and attention widens the even and the odd bytes to two planes of int16.
        self.by_nibbles = not vnni
        self.planes = 1 if vnni else 2

    def split(self, builder: Any, quads: Any, signed: bool) -> list[Any]:
        if self.planes == 1:
            return [quads]
        words = viewed(builder, quads, I16)
        shift, eight = builder.ashr if signed else builder.lshr, like(words, 8)
        halves = shift(builder.shl(words, eight), eight), shift(words, eight)
        return [viewed(builder, each, I32) for each in halves]

    def dot(self, builder: Any, total: Any, weights: Any, inputs: Any) -> Any:
        if self.planes == 2:
            words = (viewed(builder, each, I16) for each in (weights, inputs))
            return builder.add(total, self.multiply_words(builder, *words))
        operands = [total, viewed(builder, weights, I8), viewed(builder, inputs, I8)]
        return call(builder, f"llvm.x86.avx512.vpdpbusd.{32 * self.lanes}", total.type, operands)

    def look_up(self, builder: Any, table: Sequence[int], codes: Any) -> Any:
        indices = viewed(builder, codes, I8)
        tables = indices.type([*table] * (self.lanes // 4))  # one in each 128 bits
        values = call(builder, self.vpshufb, indices.type, [tables, indices])
        return builder.bitcast(values, codes.type)

    def multiply_bytes(self, builder: Any, unsigned: Any, signed: Any) -> Any:
        words = ir.VectorType(I16, 2 * self.lanes)
        return call(builder, self.vpmaddubsw, words, [unsigned, signed])

    def multiply_words(self, builder: Any, left: Any, right: Any) -> Any:
        return call(builder, self.vpmaddwd, ir.VectorType(I32, self.lanes), [left, right])
