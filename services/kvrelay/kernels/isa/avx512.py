"""x86 with 512-bit vectors: the instructions of AVX2, twice as wide and with 32 registers."""

from kvrelay.kernels.isa.avx2 import Avx2


class Avx512(Avx2):
    name = "avx512"
    lanes = word_lanes = 16
    vpmaddubsw = "llvm.x86.avx512.pmaddubs.w.512"
    vpmaddwd = "llvm.x86.avx512.pmaddw.d.512"
    vpshufb = "llvm.x86.avx512.pshuf.b.512"

    def __init__(self, vnni: bool) -> None:
        super().__init__(vnni)
        self.mr = 8 if vnni else 4
        self.attention_rows = (6 if vnni else 4, 2, 1)

    def attention_columns(self, rows: int) -> int:
        return 64
