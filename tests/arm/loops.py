"""Counts the instructions in the ARM kernels' inner loops, since an emulator cannot time them.

`python -m tests.arm.loops FILE` reads what Numba prints under NUMBA_DUMP_ASSEMBLY=1.
"""

import re
import sys
from collections import Counter
from pathlib import Path
from typing import NamedTuple

MULTIPLIES = {"udot", "sdot", "usdot", "sudot", "usmmla", "smlal", "smlal2", "fmla"}
# A block that ends by jumping to its own label.
_LOOP = re.compile(r"^(\.LBB\w+):\n((?:\t.*\n)*?)\t(?:b\.\w+|[ct]bn?z)\t.*\1$", re.MULTILINE)


class Loop(NamedTuple):
    kernel: str
    instructions: Counter
    spills: int  # loads and stores of vector registers on the stack

    @property
    def multiplies(self):
        return sum(self.instructions[name] for name in MULTIPLIES)

    @property
    def length(self):
        return self.instructions.total() + 1


def inner_loops(dump):
    """The innermost loops that multiply."""
    for kernel, code in re.findall(
        r"^-+ASSEMBLY (\w+).*?$(.*?)^=+$", dump, re.MULTILINE | re.DOTALL
    ):
        for _, body in _LOOP.findall(code):
            spills = len(re.findall(r"\t(?:ld|st)u?[rp]\t[qd]\d+.*\[(?:sp|x29|x19)\b", body))
            loop = Loop(kernel, Counter(re.findall(r"^\t([\w.]+)", body, re.MULTILINE)), spills)
            if loop.multiplies:
                yield loop


if __name__ == "__main__":
    for loop in inner_loops(Path(sys.argv[1]).read_text(errors="replace")):
        counts = " ".join(f"{count} {name}" for name, count in loop.instructions.most_common(7))
        print(f"{loop.kernel}: {loop.multiplies} of {loop.length}, {loop.spills} spills: {counts}")
