"""Models in GGUF, made with llama.cpp's tools."""

import sys
from importlib.resources import files
from pathlib import Path

from benchmarks.compare import work
from benchmarks.compare.peers.source import source_folder
from benchmarks.compare.processes import Command, output_of
from benchmarks.compare.setup import Bits, Model, Setup

KINDS: dict[Bits, str] = {8: "Q8_0", 4: "Q4_K_M"}

# Seven or eight thousand tokens in all.
_PASSAGES, _PASSAGE_CHARACTERS = 32, 900

# A token reads one row of the embeddings, unless they are also the head, and its chosen experts.
_COUNT_BYTES = """
import sys, gguf
reader = gguf.GGUFReader(sys.argv[1])
def fact(name):
    return reader.get_field(name).contents()
def read(tensor):
    if "_exps." not in tensor.name:
        return int(tensor.n_bytes)
    experts = fact("general.architecture") + ".expert"
    return int(tensor.n_bytes) * fact(experts + "_used_count") // fact(experts + "_count")
sizes = {tensor.name: read(tensor) for tensor in reader.tensors}
print(sum(sizes.values()) - ("output.weight" in sizes) * sizes["token_embd.weight"])
"""


async def unquantized(setup: Setup, model: Model) -> Path:
    """In bfloat16, as the models are published."""
    return await converted(setup, model, "BF16.gguf", ["--outtype", "bf16"])


async def vision_tower(setup: Setup, model: Model) -> Path:
    return await converted(setup, model, "mmproj-Q8_0.gguf", ["--outtype", "q8_0", "--mmproj"])


async def quantized(setup: Setup, model: Model, bits: Bits, *, importance: bool = False) -> Path:
    async def make(out: Path) -> None:
        flags = ["--imatrix", str(await _importance_matrix(setup, model))] if importance else []
        source = await unquantized(setup, model)
        await run(setup, "llama-quantize", [*flags, source, out, KINDS[bits], len(setup.cores)])

    name = f"{KINDS[bits]}{'-imatrix' if importance else ''}.gguf"
    return await work.made(work.place(setup, model, name), make)


async def bytes_per_token(setup: Setup, file: Path) -> int:
    """Of weights, by llama.cpp's own reader."""

    async def count() -> int:
        path = {"PYTHONPATH": str(setup.program("--llama-cpp-source", "gguf-py"))}
        command: Command = [sys.executable, "-c", _COUNT_BYTES, file]
        return int(await output_of(command, setup, "gguf-reader", environment=path))

    return await work.remembered(file.with_suffix(".bytes.json"), count)


async def run(setup: Setup, name: str, flags: Command) -> str:
    program = setup.program("--llama-cpp", name)
    return await output_of([program, *flags], setup, name, with_errors=True)


def even_sample(text: str, passages: int, characters: int) -> str:
    if len(text) <= passages * characters:
        return text
    starts = (index * len(text) // passages for index in range(passages))
    return "\n\n".join(text[start : start + characters] for start in starts)


def converter(setup: Setup) -> Path:
    return setup.program("--llama-cpp-source", "convert_hf_to_gguf.py")


async def converted(
    setup: Setup, model: Model, name: str, flags: Command, source: Path | None = None
) -> Path:
    """From the published files, unless there is another `source`."""

    async def make(out: Path) -> None:
        folder = source or source_folder(model)
        command = [sys.executable, converter(setup), folder, "--outfile", out, *flags]
        await output_of([*command, *model.converter_flags], setup, "convert_hf_to_gguf")

    return await work.made(work.place(setup, model, name), make)


async def _importance_matrix(setup: Setup, model: Model) -> Path:
    """From the text that kvrelay calibrates on, so that neither side has seen better text."""

    async def make(out: Path) -> None:
        texts = sorted((files("kvrelay.hub") / "calibration_text").iterdir(), key=str)
        whole = "\n\n".join(text.read_text(encoding="utf-8") for text in texts)
        sample = out.with_name("sample.txt")
        sample.write_text(even_sample(whole, _PASSAGES, _PASSAGE_CHARACTERS), encoding="utf-8")
        flags: Command = ["-m", await unquantized(setup, model), "-f", sample, "-o", out]
        await run(setup, "llama-imatrix", [*flags, "-c", 512, "-t", len(setup.cores), "--no-ppl"])

    return await work.made(work.place(setup, model, "imatrix.gguf"), make)
