"""One small file for each instruction set. `ISA` is the best one that the kernels can use."""

from kvrelay.kernels import cpu
from kvrelay.kernels.isa.avx2 import Avx2
from kvrelay.kernels.isa.avx512 import Avx512
from kvrelay.kernels.isa.neon import Neon
from kvrelay.kernels.isa.portable import Portable


def _best() -> Portable:
    if cpu.has("avx512bw"):
        return Avx512(vnni=cpu.has("avx512vnni"))
    if cpu.has("avx2"):
        return Avx2(vnni=cpu.has("avxvnni"))
    return Neon(i8mm=cpu.has("i8mm")) if cpu.has("dotprod") else Portable()


ISA = _best()
