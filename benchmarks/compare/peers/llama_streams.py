"""llama.cpp and ik_llama.cpp on given prompts, through llama_streams.cpp.

Their llama-batched-bench cannot time a mixture of experts fairly. llama.cpp's feeds it random
tokens. ik_llama.cpp's feeds it token 0 everywhere, so all rows choose the same few experts.
Each run is a new process, which loads the model, warms up, and times its forward passes alone.
"""

import json
import operator
import tempfile
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks.compare import work
from benchmarks.compare.peers import batched_bench
from benchmarks.compare.peers.peer import EVERY_KIND, Kind, Peer, Rates, Run, Shape
from benchmarks.compare.processes import Command, output_of
from benchmarks.compare.setup import BenchmarkError, Folder, Setup

# The token ids of each stream's prompt.
Prompts = Callable[[Shape], Sequence[Sequence[int]]]

_SOURCE = Path(__file__).with_suffix(".cpp")
_HEADERS = ("common", "vendor", "include", "ggml/include", "src")


@dataclass(frozen=True)
class Engine:
    """`libraries` are in the order of linking, and relative to the folder of `programs`."""

    name: str
    programs: Folder
    source: Folder
    libraries: tuple[str, ...]
    compiler_flags: tuple[str, ...]
    settings: dict[str, tuple[Kind, ...]]


_LLAMA_CPP = Engine(
    "llama.cpp",
    "--llama-cpp",
    "--llama-cpp-source",
    ("libllama-common.so", "libllama.so", "libggml-base.so"),
    ("-std=c++17",),
    # With 8-bit KV it aborts on Granite's experts, whose graph outgrows the room that it reserves.
    {
        flags: kinds
        for flags, kinds in batched_bench.LLAMA_CPP_SETTINGS.items()
        if "-ctk" not in flags
    },
)
_IK_LLAMA = Engine(
    "ik_llama.cpp",
    "--ik-llama",
    "--ik-llama-source",
    ("../common/libcommon.a", "../src/libllama.so", "../ggml/src/libggml.so"),
    ("-std=c++20", "-DIK_LLAMA"),
    # -muge makes one matrix of each expert's gate and up.
    batched_bench.IK_LLAMA_SETTINGS
    | {
        "-rtr -muge -fa on": EVERY_KIND,
        "-muge -fa on": ("short",),
        f"-muge -fa on {batched_bench.KV_8}": ("short",),
    },
)


class Answers:
    """Reads the driver's answers, and refuses those whose tokens would make the times unfair."""

    def __init__(self) -> None:
        self._first_tokens: dict[Shape, list[int]] = {}

    def rates(self, output: str, shape: Shape) -> Rates:
        answer = json.loads(output.splitlines()[-1])  # the engines print lines of their own first
        if len(set(map(tuple, answer["written"]))) < shape.streams:
            raise BenchmarkError("two streams wrote the same tokens, and so shared their experts")
        # Rounding changes a few tokens. An engine that computes the model wrongly changes them all,
        # and its rows choose other experts than the model's would.
        first = [tokens[0] for tokens in answer["written"]]
        earlier = self._first_tokens.setdefault(shape, first)
        if sum(map(operator.ne, first, earlier)) > (shape.streams + 1) // 2:
            raise BenchmarkError(
                "the peers continue the same prompts differently; ik_llama.cpp is known to compute "
                "Granite wrongly (see 'Mixtures of experts' in docs/performance.md)"
            )
        return shape.rates(answer["prompt_seconds"], answer["step_seconds"])


async def peers(setup: Setup, file: Path, prompts: Prompts) -> list[Peer]:
    opened = partial(_open, setup, file, prompts, Answers())
    return [
        Peer(each.name, each.settings, partial(opened, await _compiled(setup, each)))
        for each in (_LLAMA_CPP, _IK_LLAMA)
    ]


async def _compiled(setup: Setup, engine: Engine) -> Path:
    libraries = [setup.program(engine.programs, name).resolve() for name in engine.libraries]

    async def make(out: Path) -> None:
        command: Command = [
            *("c++", "-O1", _SOURCE, "-o", out),
            *engine.compiler_flags,
            *libraries,
            *(f"-I{setup.program(engine.source, name)}" for name in _HEADERS),
            *(f"-Wl,-rpath,{library.parent}" for library in libraries),
        ]
        await output_of(command, setup, "c++")

    # It is compiled again whenever it or the engine changes, since the structs' layouts may too.
    newest = max(int(file.stat().st_mtime) for file in (_SOURCE, *libraries))
    return await work.made(setup.work.absolute() / f"{engine.name}-streams-{newest}", make)


@asynccontextmanager
async def _open(
    setup: Setup, file: Path, prompts: Prompts, answers: Answers, program: Path, setting: str
) -> AsyncIterator[Run]:
    async def run(shape: Shape) -> Rates:
        with tempfile.NamedTemporaryFile("w") as ids:
            ids.writelines(" ".join(map(str, prompt)) + "\n" for prompt in prompts(shape))
            ids.flush()
            flags = batched_bench.model_flags(setup, file, shape, setting)
            output = await output_of([program, ids.name, shape.steps, *flags], setup, "streams")
        return answers.rates(output, shape)

    yield run
