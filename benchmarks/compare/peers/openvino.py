"""OpenVINO GenAI, in a process of its own Python that stays loaded between runs."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path

from benchmarks.compare import work
from benchmarks.compare.peers.peer import EIGHT, ONE, Peer, Rates, Run, Shape, rates
from benchmarks.compare.peers.source import source_folder
from benchmarks.compare.processes import Command, output_of, pinned
from benchmarks.compare.setup import BenchmarkError, Bits, Model, Setup

# Unless told otherwise, OpenVINO and NNCF report their use to Intel.
_NO_TELEMETRY = {"OPENVINO_TELEMETRY_OPTOUT": "1"}
_FORMATS: dict[Bits, Command] = {
    8: ["int8"],
    # The 135M model's width is no multiple of 128.
    4: ["int4", "--group-size", 128, "--group-size-fallback", "adjust", "--ratio", 1],
}
# It rounds rows to int8 in groups, and its default of 32 is slower. PA is paged attention.
_GROUPS = "DYNAMIC_QUANTIZATION_GROUP_SIZE"
_SETTINGS = dict.fromkeys(
    (
        f"ATTENTION_BACKEND=PA {_GROUPS}=64",
        f"ATTENTION_BACKEND=PA {_GROUPS}=128",
        f"ATTENTION_BACKEND=PA {_GROUPS}=512",
        f"ATTENTION_BACKEND=PA {_GROUPS}=128 INFERENCE_PRECISION_HINT=f32",
        f"ATTENTION_BACKEND=SDPA {_GROUPS}=128",
    ),
    (ONE, EIGHT),
)


async def peer(setup: Setup, model: Model, bits: Bits) -> Peer:
    async def make(out: Path) -> None:
        command: Command = [
            *(setup.program("--openvino", "optimum-cli"), "export", "openvino"),
            *("--model", source_folder(model), "--task", "text-generation-with-past"),
            *("--weight-format", *_FORMATS[bits], out),
        ]
        await output_of(command, setup, "optimum-cli", environment=_NO_TELEMETRY)

    folder = await work.made(work.place(setup, model, f"openvino-int{bits}"), make)
    return Peer("OpenVINO", _SETTINGS, partial(_open, setup, folder))


@asynccontextmanager
async def _open(setup: Setup, folder: Path, setting: str) -> AsyncIterator[Run]:
    # -P keeps this folder off the path, where this file would hide the real package.
    python, script = setup.program("--openvino", "python"), Path(__file__).with_name("genai.py")
    command: Command = [python, "-P", script, folder, len(setup.cores), *setting.split()]
    log = setup.logs / "openvino.log"
    async with pinned(command, setup.cores, log, environment=_NO_TELEMETRY) as process:

        async def reply() -> bytes:
            assert process.stdout
            if not (line := await asyncio.to_thread(process.stdout.readline)):
                raise BenchmarkError(f"OpenVINO failed; see {log}")
            return line

        async def run(shape: Shape) -> Rates:
            assert process.stdin
            process.stdin.write(json.dumps(asdict(shape)).encode() + b"\n")
            process.stdin.flush()
            return rates(shape, **json.loads(await reply()))

        await reply()
        yield run
