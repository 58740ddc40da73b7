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

_MINUTES, _GIGABYTES = 30, 6


async def quality(arena: Arena, which: Literal["large", "other"]) -> list[Line]:
    setup = arena.setup
    model = setup.large if which == "large" else setup.quality
    bundle = await bundles.bundle_of(setup, model, 4)
    file = await gguf.quantized(setup, model, 4, importance=True)
    references = {text: await perplexity.reference(setup, model, text) for text in perplexity.TEXTS}
    command: Command = [sys.executable, "-m", "benchmarks.divergence", bundle.path]
    scores = await output_of([*command, *references.values()], setup, "divergence")

    def line(title: str, unit: str, ours: float, theirs: float) -> Line:
        sides = Side("int4", [ours]), Side("Q4_K_M", [theirs])
        return Line(f"{model.title}: {title}", unit, *sides, Goal(at_most=1.0))

    lines = [
        line(
            f"KL on the {text}", "nats", float(ours), await perplexity.mean_kl(setup, file, stored)
        )
        for (text, stored), ours in zip(references.items(), scores.split(), strict=True)
    ]
    ours, theirs = arithmetic.weights_read(bundle), await gguf.bytes_per_token(setup, file)
    return [*lines, line("weights read for a token", "MB", ours / 1e6, theirs / 1e6)]


async def export(arena: Arena) -> list[Line]:
    model = arena.setup.large
    cost = await bundles.export_cost(arena.setup, model, 4)
    return [
        Line(
            f"{model.title}: {title} of the int4 export",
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
