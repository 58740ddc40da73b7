"""Compiles a grammar in a child process first, under limits on time, memory and stack.

llguidance's own limits leave gaps: a long chain of `$ref` overflows its stack, and thousands of
optional parts keep it busy for minutes. Run as a script, this file is that child.
"""

import resource
import subprocess
import sys
import threading

CPU_SECONDS = 2
_MEMORY_BYTES = 512 << 20
_STACK_BYTES = 1 << 20  # well under any thread's, so that what passes here is safe on all of them


def compiles_safely(grammar: str) -> bool:
    """Whether compiling ends within the limits. The grammar may still turn out to be wrong."""
    command = [sys.executable, "-P", __file__]
    return subprocess.run(command, input=grammar.encode(), capture_output=True).returncode == 0


def _compile(grammar: str) -> None:
    from llguidance import LLMatcher, LLTokenizer

    LLMatcher(LLTokenizer("byte"), grammar, log_level=0).compute_bitmask()


def _lower(limit: int, value: int) -> None:
    _, hard = resource.getrlimit(limit)
    if hard == resource.RLIM_INFINITY or value < hard:
        resource.setrlimit(limit, (value, value))


if __name__ == "__main__":
    _lower(resource.RLIMIT_CORE, 0)
    _lower(resource.RLIMIT_CPU, CPU_SECONDS)
    if sys.platform == "linux":  # macOS refuses a limit below what it has already mapped
        _lower(resource.RLIMIT_DATA, _MEMORY_BYTES)
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_compile, args=(sys.stdin.buffer.read().decode(),)).start()
