"""OpenVINO, in a process of its own Python that stays loaded between runs."""

import asyncio
import base64
import json
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.compare import work
from benchmarks.compare.peers.peer import EVERY_KIND, Kind, Peer, Rates, Run, Shape
from benchmarks.compare.peers.source import source_folder
from benchmarks.compare.processes import Command, output_of, pinned
from benchmarks.compare.setup import BenchmarkError, Bits, Model, Setup
from kvrelay.bench.workloads import Query

# Unless told otherwise, OpenVINO and NNCF report their use to Intel.
_NO_TELEMETRY = {"OPENVINO_TELEMETRY_OPTOUT": "1"}
_FORMATS: dict[Bits, Command] = {
    8: ["int8"],
    # The 135M model's width is no multiple of 128.
    4: ["int4", "--group-size", 128, "--group-size-fallback", "adjust", "--ratio", 1],
}
# It rounds rows to int8 in groups, and its default of 32 is slower. PA is paged attention.
_GROUPS = "DYNAMIC_QUANTIZATION_GROUP_SIZE"
_KV_8, _KV_16 = "KV_CACHE_PRECISION=u8", "KV_CACHE_PRECISION=f16"
_FLOAT32 = "INFERENCE_PRECISION_HINT=f32"
_SETTINGS: dict[str, tuple[Kind, ...]] = {
    f"ATTENTION_BACKEND=PA {_GROUPS}=128 {_KV_8}": EVERY_KIND,
    f"ATTENTION_BACKEND=PA {_GROUPS}=128 {_KV_16}": EVERY_KIND,
    f"ATTENTION_BACKEND=PA {_GROUPS}=64": EVERY_KIND,
    f"ATTENTION_BACKEND=PA {_GROUPS}=512": EVERY_KIND,
    f"ATTENTION_BACKEND=PA {_GROUPS}=128 {_FLOAT32}": EVERY_KIND,
    f"ATTENTION_BACKEND=SDPA {_GROUPS}=128": EVERY_KIND,
}
# A group size of 0 leaves the rows unrounded.
PHOTO_SETTINGS = (
    f"{_GROUPS}=128 {_KV_8}",
    f"{_GROUPS}=128 {_KV_16}",
    f"{_GROUPS}=128 {_FLOAT32}",
    *(f"{_GROUPS}={size}" for size in (0, 64, 256)),
)

# At a setting, the seconds to a query's first token, and the length of its prompt.
FirstToken = Callable[[str, Query], Awaitable[tuple[float, int]]]
_Ask = Callable[[object], Awaitable[Any]]


async def peer(setup: Setup, model: Model, bits: Bits) -> Peer:
    return Peer("OpenVINO", _SETTINGS, partial(_open, setup, await converted(setup, model, bits)))


async def converted(setup: Setup, model: Model, bits: Bits) -> Path:
    async def make(out: Path) -> None:
        task = "image-text-to-text" if model.sees else "text-generation-with-past"
        command: Command = [
            *(setup.program("--openvino", "optimum-cli"), "export", "openvino"),
            *("--model", source_folder(model), "--task", task),
            *("--weight-format", *_FORMATS[bits], out),
        ]
        await output_of(command, setup, "optimum-cli", environment=_NO_TELEMETRY)

    return await work.made(work.place(setup, model, f"openvino-int{bits}"), make)


@asynccontextmanager
async def open_for_photos(setup: Setup, model: Model) -> AsyncIterator[FirstToken]:
    async with _script(setup, "optimum_photo.py", await converted(setup, model, 8)) as ask:

        async def first_token(setting: str, query: Query) -> tuple[float, int]:
            assert query.image
            picture = base64.b64encode(query.image).decode()
            answer = await ask({"setting": setting, "picture": picture, "question": query.prompt})
            return answer["seconds"], answer["prompt_tokens"]

        yield first_token


@asynccontextmanager
async def _open(setup: Setup, folder: Path, setting: str) -> AsyncIterator[Run]:
    async with _script(setup, "genai.py", folder, *setting.split()) as ask:

        async def run(shape: Shape) -> Rates:
            return shape.rates(**await ask(asdict(shape)))

        yield run


@asynccontextmanager
async def _script(setup: Setup, name: str, folder: Path, *arguments: str) -> AsyncIterator[_Ask]:
    """A script in this folder, which prints a line when ready and then answers lines of JSON."""
    # -P keeps this folder off the path, where this file would hide the real package.
    python, script = setup.program("--openvino", "python"), Path(__file__).with_name(name)
    command: Command = [python, "-P", script, folder, len(setup.cores), *arguments]
    log = setup.logs / "openvino.log"
    async with pinned(command, setup.cores, log, environment=_NO_TELEMETRY) as process:

        async def reply() -> bytes:
            assert process.stdout
            if not (line := await asyncio.to_thread(process.stdout.readline)):
                raise BenchmarkError(f"OpenVINO failed; see {log}")
            return line

        async def ask(request: object) -> Any:
            assert process.stdin
            process.stdin.write(json.dumps(request).encode() + b"\n")
            process.stdin.flush()
            return json.loads(await reply())

        await reply()
        yield ask
