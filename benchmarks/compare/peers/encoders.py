"""The bare engines that embed text: their files, their settings, and the process that runs each."""

import json
import sys
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

from benchmarks.compare import work
from benchmarks.compare.embedders import Embed, Embedded, unpack
from benchmarks.compare.peers import gguf, scripts
from benchmarks.compare.peers.encoder_host import Encoder
from benchmarks.compare.peers.source import source_folder
from benchmarks.compare.processes import Command, output_of
from benchmarks.compare.setup import BenchmarkError, Model, Setup
from benchmarks.embedding_reference import Pipeline
from benchmarks.embedding_texts import SHORT, passages

_GROUPS = "DYNAMIC_QUANTIZATION_GROUP_SIZE"
_FLOAT32 = "INFERENCE_PRECISION_HINT=f32"
_FLASH_ATTENTION = ("-fa on", "-fa off")


@dataclass(frozen=True)
class Setting:
    """The `streams` share the threads, and each takes one batch after another."""

    streams: int
    batch_tokens: int
    option: str


@dataclass(frozen=True)
class EncoderPeer:
    """A `file` of None means that the engine cannot run the model."""

    engine: str
    precision: str
    file: Path | None
    options: tuple[str, ...] = ("",)  # the engine's own, with the likeliest best first

    @property
    def name(self) -> str:
        return f"{self.engine} {self.precision}"


async def peers(setup: Setup, model: Model, pipeline: Pipeline) -> list[EncoderPeer]:
    if pipeline.pooling not in ("mean", "cls"):
        raise BenchmarkError(f"the peers do not pool by {pipeline.pooling}, as {model.title} does")
    export = partial(_exported, setup, model)
    bare = await export("bare", source_folder(model))
    openvino, onnx = await export("openvino-float", bare), await export("onnx-float", bare)
    weights = await export("openvino-int8-weights", openvino)
    calibrated = await export("openvino-int8", openvino, await _sample(setup, model, pipeline))
    rounded_rows = f"{_GROUPS}=128", f"{_GROUPS}=128 {_FLOAT32}", f"{_GROUPS}=0"
    in_gguf = partial(_in_gguf, setup, model, bare)
    return [
        EncoderPeer("OpenVINO", "float", openvino / "model.xml"),
        EncoderPeer("OpenVINO", "int8 weights", weights / "model.xml", rounded_rows),
        EncoderPeer("OpenVINO", "int8", calibrated / "model.xml", ("", _FLOAT32)),
        EncoderPeer("ONNX Runtime", "float", onnx / "model.onnx"),
        EncoderPeer("ONNX Runtime", "int8", await export("onnx-int8", onnx) / "model.onnx"),
        EncoderPeer("llama.cpp", "F16", await in_gguf("F16"), _FLASH_ATTENTION),
        EncoderPeer("llama.cpp", "Q8_0", await in_gguf("Q8_0"), _FLASH_ATTENTION),
    ]


@asynccontextmanager
async def start(
    setup: Setup, peer: EncoderPeer, pipeline: Pipeline
) -> AsyncIterator[Callable[[Setting], Embed]]:
    library = str(await _llama_library(setup)) if peer.engine == "llama.cpp" else ""
    mean = pipeline.pooling == "mean"
    encoder = Encoder(
        peer.engine, str(peer.file), len(setup.cores), mean, pipeline.padding, library
    )
    arguments = [json.dumps(asdict(encoder))]
    async with scripts.answering(setup, peer.engine, "encoder_host.py", arguments) as ask:

        async def embed(setting: Setting, jobs: Sequence[list[str]]) -> Embedded:
            tokens = list(map(pipeline.tokens, jobs))
            answer = await ask({"setting": asdict(setting), "jobs": tokens})
            lengths = [len(text) for job in tokens for text in job]
            vectors = unpack(answer["vectors"]).reshape(len(lengths), -1)
            return Embedded(answer["seconds"], sum(lengths), vectors)

        yield lambda setting: partial(embed, setting)


async def _exported(setup: Setup, model: Model, form: str, source: Path, *sample: Path) -> Path:
    async def make(out: Path) -> None:
        command = [*scripts.command(setup, "encoder_export.py"), form, source, out, *sample]
        await output_of(command, setup, "encoder-export", environment=scripts.NO_TELEMETRY)

    return await work.made(work.place(setup, model, form), make)


async def _sample(setup: Setup, model: Model, pipeline: Pipeline) -> Path:
    """Of the kinds of text that are measured, which favours the peer that calibrates on it."""

    async def tokens() -> list[list[int]]:
        texts = passages(96, SHORT, "calibration") + passages(8, (200, 400), "calibration")
        return pipeline.tokens(texts)

    await work.remembered(file := work.place(setup, model, "calibration.json"), tokens)
    return file


async def _in_gguf(setup: Setup, model: Model, bare: Path, kind: str) -> Path | None:
    async def supported() -> bool:
        (architecture,) = json.loads((bare / "config.json").read_text())["architectures"]
        command: Command = [sys.executable, gguf.converter(setup), "--print-supported-models"]
        listed = await output_of(command, setup, "convert_hf_to_gguf", with_errors=True)
        return architecture in listed.split()

    if not await work.remembered(work.place(setup, model, "llama.cpp-runs-it.json"), supported):
        return None
    return await gguf.converted(setup, model, f"{kind}.gguf", ["--outtype", kind.lower()], bare)


async def _llama_library(setup: Setup) -> Path:
    """Compiled on every run, which takes a moment, so that it always fits llama.cpp's build."""
    libraries = setup.program("--llama-cpp", "libllama.so").parent
    headers = (setup.program("--llama-cpp-source", name) for name in ("include", "ggml/include"))
    out = setup.work.absolute() / "llama_encoder.so"
    command: Command = [
        *("cc", "-O2", "-shared", "-fPIC", Path(__file__).with_name("llama_encoder.c"), "-o", out),
        *(f"-I{folder}" for folder in headers),
        *(f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lllama"),
    ]
    await output_of(command, setup, "cc")
    return out
