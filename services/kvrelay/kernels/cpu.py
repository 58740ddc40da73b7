"""What the kernels need of the CPU, and which of its features they may use.

These functions ask the compiler and not the CPU, because `NUMBA_CPU_FEATURES` can name another.
"""

from llvmlite import binding
from numba.core.registry import cpu_target

from kvrelay.core.errors import KvrelayError

_WIDEN = "define float @widen(half %x) { %y = fpext half %x to float  ret float %y }"


def _target() -> tuple[str, str, str]:
    return cpu_target.target_context.codegen().magic_tuple()


def has(feature: str) -> bool:
    """Whether the kernels are compiled for an instruction set, by LLVM's name for it."""
    return f"+{feature}" in _target()[2].split(",")


def is_zen() -> bool:
    return _target()[1].startswith("znver")


def require_half_floats() -> None:
    """Without F16C, LLVM calls a helper that Numba does not link, and aborts the process."""
    triple, cpu, features = _target()
    if not triple.startswith("x86_64"):
        return
    machine = binding.Target.from_triple(triple).create_target_machine(cpu, features)
    if "vcvt" not in machine.emit_assembly(binding.parse_assembly(_WIDEN)):
        raise KvrelayError(
            f"this CPU ({cpu}) lacks F16C, the instructions that the KV cache needs; "
            "use a newer one, or in a virtual machine choose the CPU type host or x86-64-v3"
        )
