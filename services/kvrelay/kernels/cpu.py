"""What the kernels need of the CPU, and which of its features they may use.

These functions ask the compiler and not the CPU, because `NUMBA_CPU_FEATURES` can name another.
"""

import hashlib
import platform
from functools import cache

from llvmlite import binding
from numba.core.registry import cpu_target

from kvrelay.core.errors import KvrelayError

_WIDEN = "define float @widen(half %x) { %y = fpext half %x to float  ret float %y }"
_MULTIPLY_ADD = """define float @multiply_add(float %x, float %y, float %z) {
  %sum = call float @llvm.fmuladd.f32(float %x, float %y, float %z)  ret float %sum }"""
_DOT = """define i32 @total(<16 x i8> %x, <16 x i8> %y) {
  %left = zext <16 x i8> %x to <16 x i32>  %right = EXTEND <16 x i8> %y to <16 x i32>
  %products = mul <16 x i32> %left, %right
  %sum = call i32 @llvm.vector.reduce.add.v16i32(<16 x i32> %products)  ret i32 %sum }"""
# On ARM a core's name implies features that its list leaves out. So these are known by an
# instruction, and the code that compiles to it.
_ARM_PROBES = {
    "dotprod": ("udot", _DOT.replace("EXTEND", "zext")),
    "i8mm": ("usdot", _DOT.replace("EXTEND", "sext")),
}


def _target() -> tuple[str, str, str]:
    return cpu_target.target_context.codegen().magic_tuple()


@cache
def _compiles_to(instruction: str, code: str) -> bool:
    triple, cpu, features = _target()
    machine = binding.Target.from_triple(triple).create_target_machine(cpu, features)
    return instruction in machine.emit_assembly(binding.parse_assembly(code))


def has(feature: str) -> bool:
    """Whether the kernels are compiled for an instruction set, by LLVM's name for it."""
    if feature in _ARM_PROBES:
        return _compiles_to(*_ARM_PROBES[feature])
    return f"+{feature}" in _target()[2].split(",")


def has_fma() -> bool:
    """Whether a * b + c is rounded once, as on all of aarch64 and on x86 since AVX2."""
    return _compiles_to("fmadd", _MULTIPLY_ADD)


def is_tuned_for() -> bool:
    """Whether an instruction set in `isa` other than the portable one fits."""
    return has("avx2") or has("dotprod")


def is_zen() -> bool:
    return _target()[1].startswith("znver")


def host_type() -> str:
    """The real CPU and a digest of its features, by which libraries choose their code."""
    features = hashlib.sha256(binding.get_host_cpu_features().flatten().encode()).hexdigest()
    return f"{platform.machine()}-{binding.get_host_cpu_name()}-{features[:6]}"


def require_half_floats() -> None:
    """Without F16C, LLVM calls a helper that Numba does not link, and aborts the process."""
    triple, cpu, _ = _target()
    if triple.startswith("x86_64") and not _compiles_to("vcvt", _WIDEN):
        raise KvrelayError(
            f"this CPU ({cpu}) lacks F16C, the instructions that the KV cache needs; "
            "use a newer one, or in a virtual machine choose the CPU type host or x86-64-v3"
        )
