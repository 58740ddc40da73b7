"""Counts the instructions in the ARM kernels' inner loops, since an emulator cannot time them.

`python -m tests.arm.loops neoverse-n1` compiles for that core, on any host, and prints each loop.
"""

import json
import re
import sys
from collections import Counter
from functools import partial

from llvmlite import binding, ir

from kvrelay.kernels import isa, llvm

TRIPLE = "aarch64-unknown-linux-gnu"
# The multiplications that each instruction does.
PRODUCTS = {"usmmla": 32, **dict.fromkeys(("udot", "sdot", "usdot", "sudot"), 16)}
PRODUCTS |= dict.fromkeys(("smlal", "smlal2", "fmla"), 4)
# A block that ends by jumping to its own label.
_LOOP = re.compile(r"^(\.LBB\w+):\n((?:\t.*\n)*?)\t(?:b\.\w+|[ct]bn?z)\t.*\1$", re.MULTILINE)
_SPILL = re.compile(r"\t(?:ld|st)u?[rp]\tq\d+.*\[(?:sp|x29)\b")


def emitters(core):
    """By name: a function of a builder and of values, and how many of those are int64 and float."""
    isa.ISA = isa.Neon(i8mm=core != "neoverse-n1")
    llvm.task, llvm.inlined = (lambda function: function), (lambda *types: lambda emit: emit)
    from kvrelay.kernels import attention_int8, delta_net, matmul, text_attention_kernel
    from kvrelay.kernels.packed import MXFP4

    def tile(kind, rows, builder, *values):
        matmul._passes(builder, [kind], kind == MXFP4, llvm.I64(kind), rows, *values)

    kinds = {"int8": 8, "int4": 4, "MXFP4": MXFP4}
    return {
        f"matmul {name}, {rows} rows": (partial(tile, kind, rows), 7, 0)
        for name, kind in kinds.items()
        for rows in (1, isa.ISA.mr)
    } | {
        "attention QK": (attention_int8._multiply_keys, 7, 0),
        "attention PV": (attention_int8._add_values, 8, 0),
        "two-way attention QK": (text_attention_kernel._score, 10, 1),
        "delta rule": (delta_net._delta_rule, 8, 2),
    }


def busiest_loop(machine, emit, integers, floats):
    """Of the innermost loops, the one that multiplies most for its length."""
    kind = ir.FunctionType(ir.VoidType(), [llvm.I64] * integers + [llvm.F32] * floats)
    function = ir.Function(module := ir.Module(), kind, "kernel")
    emit(builder := ir.IRBuilder(function.append_basic_block()), *function.args)
    builder.ret_void()
    module.triple = TRIPLE
    passes = binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(3))
    passes.getModulePassManager().run(code := binding.parse_assembly(str(module)), passes)
    loops = []
    for _, body in _LOOP.findall(machine.emit_assembly(code)):
        counts = Counter(re.findall(r"^\t([\w.]+)", body, re.MULTILINE))
        products = sum(counts[name] * each for name, each in PRODUCTS.items())
        loop = {"products an instruction": round(products / (counts.total() + 1), 1)}
        loops.append(loop | {"spills": len(_SPILL.findall(body)), **dict(counts.most_common(4))})
    return max(loops, key=lambda it: it["products an instruction"])


if __name__ == "__main__":
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    machine = binding.Target.from_triple(TRIPLE).create_target_machine(sys.argv[1], opt=3)
    for name, each in emitters(sys.argv[1]).items():
        print(json.dumps({"loop": name} | busiest_loop(machine, *each)))
