"""Runs a module as on another x86 CPU: with kernels compiled for it, or libraries held back.

If the host lacks the CPU's instructions, the kernels keep its vectors, tiles and arithmetic, and
each wide instruction is done by narrower ones. `python -m tests.support.cpus` does that part.
"""

import ctypes
import os
import platform
import runpy
import subprocess
import sys
from typing import NamedTuple

from llvmlite import binding, ir

IS_X86 = platform.machine() == "x86_64"
_AVX = "+avx,+f16c"
_AVX2 = f"{_AVX},+fma,+avx2"
_AVX512 = f"{_AVX2},+avx512f,+avx512bw,+avx512dq,+avx512vl"


class Cpu(NamedTuple):
    instruction_set: str
    name: str  # LLVM's
    features: str


CPUS = {
    "unfused": Cpu("portable", "x86-64", _AVX),
    "portable": Cpu("portable", "x86-64", f"{_AVX},+fma"),
    "haswell": Cpu("avx2", "haswell", _AVX2),
    "alderlake": Cpu("avx2+vnni", "alderlake", f"{_AVX2},+avxvnni"),
    "skylake-avx512": Cpu("avx512", "skylake-avx512", _AVX512),
    "icelake-server": Cpu("avx512+vnni", "icelake-server", f"{_AVX512},+avx512vnni"),
}
_NUMPY_AVX512 = "X86_V4 AVX512_ICL AVX512_SPR"
_HELD_BACK = {
    "avx2": {
        "ATEN_CPU_CAPABILITY": "avx2",
        "MKL_ENABLE_INSTRUCTIONS": "AVX2",
        "OPENBLAS_CORETYPE": "Haswell",
        "NPY_DISABLE_CPU_FEATURES": _NUMPY_AVX512,
    },
    "sse4": {
        "ATEN_CPU_CAPABILITY": "default",
        "MKL_CBWR": "COMPATIBLE",
        "OPENBLAS_CORETYPE": "Nehalem",
        "NPY_DISABLE_CPU_FEATURES": f"X86_V3 {_NUMPY_AVX512}",
        "GLIBC_TUNABLES": "glibc.cpu.hwcaps=-AVX2,-FMA",
        "JSIMD_FORCENONE": "1",
    },
}
# XNNPACK has no such setting, but reads the flags in torch's `cpuinfo_isa`. These are what that
# holds under `qemu-x86_64 -cpu Haswell`, and `-cpu Nehalem`.
_CPUINFO = {
    "avx2": "1011010001100000111100101001100000000000000000000000000000001011111011010100100000000",
    "sse4": "0011010001000000111100000000000000000000000000000000000000001001001000000000000000000",
}


def can_run(cpu):
    own = binding.get_host_cpu_features()
    return all(own.get(feature[1:]) for feature in CPUS[cpu].features.split(","))


def compiled_for(cpu):
    """The variables under which kernels are compiled for a CPU that the host `can_run`.

    A CPU's name brings features of its own, so those that the host lacks are taken away.
    """
    lacking = (f"-{name}" for name, has in binding.get_host_cpu_features().items() if not has)
    features = ",".join([*sorted(lacking), CPUS[cpu].features])
    return {"NUMBA_CPU_NAME": CPUS[cpu].name, "NUMBA_CPU_FEATURES": features}


def run_on(cpu, scratch, module, *arguments, libraries=None):
    """What the module prints. With no `cpu`, the kernels are the host's."""
    environment, stand_in = dict(_HELD_BACK.get(libraries, {})), ""
    if cpu and can_run(cpu):
        environment |= compiled_for(cpu)
    elif cpu:
        environment |= compiled_for("haswell") | {"NUMBA_CACHE_DIR": str(scratch / f"as-{cpu}")}
        stand_in = CPUS[cpu].instruction_set
    command = [sys.executable, "-m", __name__, stand_in, libraries or "", module, *arguments]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def _hold_xnnpack(flags):
    import torch

    library = ctypes.CDLL(f"{torch.__path__[0]}/lib/libc10.so")
    library.cpuinfo_initialize()
    own = (ctypes.c_uint8 * len(flags)).in_dll(library, "cpuinfo_isa")
    own[:] = [has & int(flag) for has, flag in zip(own, flags, strict=True)]


def _stand_in_for(instruction_set):
    from kvrelay.kernels import isa
    from kvrelay.kernels.llvm import joined, picked

    narrow, vnni = isa.Avx2(vnni=False), instruction_set.endswith("vnni")
    wide = (isa.Avx512 if instruction_set.startswith("avx512") else isa.Avx2)(vnni)

    def in_parts(operation):
        def run(builder, *vectors):
            def part(index, vector):
                size = vector.type.count * narrow.lanes // wide.lanes
                return picked(builder, vector, [*range(index * size, (index + 1) * size)])

            parts = range(wide.lanes // narrow.lanes)
            results = [operation(builder, *(part(i, it) for it in vectors)) for i in parts]
            return joined(builder, results)

        return run

    def vpdpbusd(builder, total, weights, inputs):
        planes = narrow.split(builder, weights, False), narrow.split(builder, inputs, True)
        for plane in zip(*planes, strict=True):
            total = narrow.dot(builder, total, *plane)
        return total

    def look_up(builder, table, codes):
        return in_parts(lambda _, part: narrow.look_up(builder, table, part))(builder, codes)

    wide.look_up = look_up
    wide.multiply_bytes = in_parts(narrow.multiply_bytes)
    wide.multiply_words = in_parts(narrow.multiply_words)
    if vnni:
        wide.dot = in_parts(vpdpbusd)
    isa.ISA = wide
    ir.IRBuilder.asm = lambda self, kind, text, constraints, values, effects: values[0]


if __name__ == "__main__":
    instruction_set, libraries, *sys.argv = sys.argv[1:]
    if libraries:
        _hold_xnnpack(_CPUINFO[libraries])
    if instruction_set:
        _stand_in_for(instruction_set)
    runpy.run_module(sys.argv[0], run_name="__main__")
