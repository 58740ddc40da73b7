"""llama.cpp and ik_llama.cpp, through the llama-batched-bench that each has.

That program loads the model and warms up, and then times its forward passes alone: it neither
tokenizes nor samples. Each run is a new process.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

from benchmarks.compare.peers import gguf
from benchmarks.compare.peers.peer import EVERY_KIND, Kind, Peer, Rates, Run, Shape
from benchmarks.compare.processes import Command, output_of
from benchmarks.compare.setup import BenchmarkError, Bits, Folder, Model, Setup

_PROGRAM = "llama-batched-bench"
_KV_PADDING = 256

KV_8 = "-ctk q8_0 -ctv q8_0"
LLAMA_CPP_SETTINGS: dict[str, tuple[Kind, ...]] = {
    "-fa on": EVERY_KIND,
    f"-fa on {KV_8}": EVERY_KIND,
    "-fa off": EVERY_KIND,
    "-fa on --kv-unified": ("batch",),
}
# -rtr repacks the weights as they are loaded. Without it, ik_llama.cpp converts them for each large
# batch, which only a prompt can gain from. Its flash attention pulls ahead as the context grows.
IK_LLAMA_SETTINGS: dict[str, tuple[Kind, ...]] = {
    "-rtr -fa on": EVERY_KIND,
    f"-rtr -fa on {KV_8}": EVERY_KIND,
    "-rtr -fa off": ("short", "batch"),
    "-fa on": ("short", "long"),
    f"-fa on {KV_8}": ("long",),
}


async def peers(setup: Setup, model: Model, bits: Bits) -> list[Peer]:
    file = await gguf.quantized(setup, model, bits)
    return [
        Peer("llama.cpp", LLAMA_CPP_SETTINGS, partial(_open, setup, "--llama-cpp", file)),
        Peer("ik_llama.cpp", IK_LLAMA_SETTINGS, partial(_open, setup, "--ik-llama", file)),
    ]


def model_flags(setup: Setup, file: Path, shape: Shape, setting: str) -> Command:
    context = shape.streams * (shape.prompt + shape.steps) + _KV_PADDING
    return ["-m", file, "-t", len(setup.cores), "-c", context, *setting.split()]


def parse_rates(output: str, shape: Shape) -> Rates:
    """The table's columns are PP, TG, B, N_KV, T_PP, S_PP, T_TG and more."""
    wanted = [str(shape.prompt), str(shape.steps), str(shape.streams)]
    for line in output.splitlines():
        cells = line.replace("|", " ").split()
        if line.startswith("|") and cells[:3] == wanted:
            return shape.rates(float(cells[4]), float(cells[6]))
    raise BenchmarkError(f"{_PROGRAM} printed no times for {shape}")


@asynccontextmanager
async def _open(setup: Setup, folder: Folder, file: Path, setting: str) -> AsyncIterator[Run]:
    async def run(shape: Shape) -> Rates:
        command: Command = [
            *(setup.program(folder, _PROGRAM), *model_flags(setup, file, shape, setting)),
            *("-npp", shape.prompt, "-ntg", shape.steps, "-npl", shape.streams),
        ]
        output = await output_of(command, setup, folder.removeprefix("--"), with_errors=True)
        return parse_rates(output, shape)

    yield run
