"""OpenVINO, in a process of its own Python that stays loaded between runs."""

import base64
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path

from benchmarks.compare import work
from benchmarks.compare.peers import scripts
from benchmarks.compare.peers.peer import EVERY_KIND, Kind, Peer, Rates, Run, Shape
from benchmarks.compare.peers.source import source_folder
from benchmarks.compare.processes import Command, output_of
from benchmarks.compare.setup import Bits, Model, Setup
from kvrelay.bench.workloads import Query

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
        await output_of(command, setup, "optimum-cli", environment=scripts.NO_TELEMETRY)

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


def _script(
    setup: Setup, name: str, folder: Path, *arguments: str
) -> AbstractAsyncContextManager[scripts.Ask]:
    return scripts.answering(setup, "OpenVINO", name, [folder, len(setup.cores), *arguments])
