"""What int4 costs: its accuracy and size against Q4_K_M with an importance matrix, and its export.

Both sides are scored against the same stored log probabilities of the unquantized model, on 1,020
positions of each of two texts that neither was calibrated on. The importance matrix is from an even
sample of kvrelay's calibration text. The export is measured once, when the benchmark makes the
bundle.
"""

import sys
from typing import Literal

from benchmarks.compare import arithmetic, bundles
from benchmarks.compare.arena import Arena
from benchmarks.compare.peers import gguf, perplexity
from benchmarks.compare.processes import Command, output_of
from benchmarks.compare.results import Goal, Line, Side
from benchmarks.compare.setup import Bits, Model, Setup

_MINUTES, _GIGABYTES = 30, 6
_MOST_KL: dict[Bits, float] = {8: 1.5, 4: 1.0}  # as a multiple of the GGUF's


async def quality(arena: Arena, which: Literal["large", "other"]) -> list[Line]:
    setup = arena.setup
    model = setup.large if which == "large" else setup.quality
    return await against_gguf(setup, model, 4)


async def against_gguf(
    setup: Setup, model: Model, bits: Bits, *, float32: bool = False
) -> list[Line]:
    """With `float32`, the reference is transformers, and not llama.cpp in bfloat16."""
    bundle = await bundles.bundle_of(setup, model, bits)
    file = await gguf.quantized(setup, model, bits, importance=bits == 4)
    references = {
        text: await perplexity.reference(setup, model, text, float32=float32)
        for text in perplexity.TEXTS
    }
    command: Command = [sys.executable, "-m", "benchmarks.divergence", bundle.path]
    scores = await output_of([*command, *references.values()], setup, "divergence")

    def line(title: str, unit: str, ours: float, theirs: float, most: float) -> Line:
        sides = Side(f"int{bits}", [ours]), Side(gguf.KINDS[bits], [theirs])
        return Line(f"{model.title}: {title}", unit, *sides, Goal(at_most=most))

    lines = []
    for (text, stored), score in zip(references.items(), scores.split(), strict=True):
        kl = float(score), await perplexity.mean_kl(setup, file, stored)
        lines.append(line(f"KL on the {text}", "nats", *kl, _MOST_KL[bits]))
    ours, theirs = arithmetic.weights_read(bundle), await gguf.bytes_per_token(setup, file)
    return [*lines, line("weights read for a token", "MB", ours / 1e6, theirs / 1e6, 1.0)]


async def export(arena: Arena) -> list[Line]:
    return await export_cost(arena.setup, arena.setup.large, 4)


async def export_cost(setup: Setup, model: Model, bits: Bits) -> list[Line]:
    cost = await bundles.export_cost(setup, model, bits)
    return [
        Line(
            f"{model.title}: {title} of the int{bits} export",
            unit,
            Side("measured", [value]),
            Side("allowed", [limit]),
            Goal(at_most=1.0),
        )
        for title, unit, value, limit in (
            ("time", "min", cost["seconds"] / 60, _MINUTES),
            ("peak memory", "GB", cost["bytes"] / 1e9, _GIGABYTES),
        )
    ]
