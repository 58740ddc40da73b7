"""Prints how fast export reads each format: random codes, in the shape of a gpt-oss expert."""

import tempfile
import timeit
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from kvrelay.models.checkpoints.checkpoint import FolderCheckpoint
from kvrelay.models.checkpoints.quantized.checkpoint import QuantizedCheckpoint
from kvrelay.models.checkpoints.quantized.formats import Awq, Format, Fp8, Gptq, Mxfp4

OUTPUTS, INPUTS, GROUP = 5760, 2880, 32
GROUPS = INPUTS // GROUP


def codes(dtype: torch.dtype, *shape: int) -> torch.Tensor:
    return torch.randint(100, 120, shape).to(dtype)


def layers() -> list[tuple[Format, dict[str, torch.Tensor]]]:
    blocks, powers = (
        codes(torch.uint8, 1, OUTPUTS, GROUPS, 16),
        codes(torch.uint8, 1, OUTPUTS, GROUPS),
    )
    grouped = {"a.scales": codes(torch.half, GROUPS, OUTPUTS)}
    grouped["a.qzeros"] = codes(torch.int32, GROUPS, OUTPUTS // 8)
    fp8 = {"a.weight": codes(torch.float8_e4m3fn, OUTPUTS, INPUTS)}
    return [
        (Mxfp4(), {"a_blocks": blocks, "a_scales": powers}),
        (Fp8(), fp8 | {"a.weight_scale_inv": torch.ones(45, 23)}),
        (Awq(group_size=GROUP), grouped | {"a.qweight": codes(torch.int32, INPUTS, OUTPUTS // 8)}),
        (
            Gptq(bits=4, group_size=GROUP),
            grouped | {"a.qweight": codes(torch.int32, INPUTS // 8, OUTPUTS)},
        ),
    ]


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        readers = {}
        for settings, tensors in layers():
            save_file(tensors, path := Path(scratch) / settings.title)
            checkpoint = QuantizedCheckpoint(FolderCheckpoint(path, tied=False), settings)
            readers[settings.title] = partial(checkpoint.read, next(iter(checkpoint.names())))
            if checkpoint.is_mxfp4("a"):
                theirs = partial(convert_moe_packed_tensors, *tensors.values(), dtype=torch.float32)
                readers["MXFP4 in transformers"] = theirs
        for name, read in readers.items():
            seconds = min(timeit.repeat(read, number=1, repeat=5))
            print(f"{name}: {OUTPUTS * INPUTS / seconds / 1e6:.0f} million weights a second")


if __name__ == "__main__":
    main()
