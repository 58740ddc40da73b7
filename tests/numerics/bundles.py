"""Bundles of every family whose numbers are the same wherever they are exported.

The tiny models' weights come from torch's random numbers, and calibration from BLAS, whose last
bits depend on the CPU. So here the weights come from a hash, and nothing is calibrated.
"""

import hashlib
import math
import shutil
from contextlib import ExitStack
from unittest.mock import patch

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from kvrelay.core.bundle import is_bundle
from kvrelay.export.exporter import export_bundle
from kvrelay.export.quantization import Int8Scheme
from kvrelay.hub.options import ExportOptions
from kvrelay.kernels.packed import GROUP, NR, ZERO_POINT, PackedMatrix, scales_and_offsets
from tests.adapters.serving import ALL_LINEAR
from tests.families.adapters import write_adapter
from tests.support.tiny_decoders import DECODERS
from tests.support.tiny_encoders import TINY_ENCODERS
from tests.support.tiny_models import FAMILIES

# A family, and then its weights' type. These words may follow: float16 for its KV, or adapter.
CASES = [
    *(f"{family}-{bits}" for family in (*FAMILIES, *DECODERS) for bits in ("int8", "int4")),
    *(f"{family}-int8-float16" for family in ("smolvlm", "mllama", "gemma4", "gpt_oss")),
    *("llama-int8-adapter", "llama-int4-adapter", "qwen3-int8-adapter"),
    *(f"{name}-encoder" for name in TINY_ENCODERS),
]


def prepared(case, folder, model_of, encoder_of):
    """Export what the case needs, unless that is there. Returns the arguments of `digest_of`."""
    family, kind, *more = case.split("-")
    model = folder / f"{family}-{'encoder' if kind == 'encoder' else 'decoder'}-model"
    if not model.exists():
        source = encoder_of(family) if kind == "encoder" else model_of(family)
        _with_fixed_numbers(shutil.copytree(source, folder / "draft")).rename(model)
    if not is_bundle(bundle := folder / f"{family}-{kind}"):
        _export(model, bundle, kind)
    adapter = folder / f"{family}-adapter"
    if "adapter" in more and not adapter.exists():
        write_adapter(model, folder / "draft", **ALL_LINEAR)
        _with_fixed_numbers(folder / "draft").rename(adapter)
    options = {"kv_dtype": "float16"} if "float16" in more else {}
    return {
        "path": str(bundle),
        **options,
        **({"adapter": str(adapter)} if "adapter" in more else {}),
    }


def _with_fixed_numbers(folder):
    for path in folder.rglob("*.safetensors"):
        tensors = {
            name: _fixed(name, each.shape).to(each.dtype) if each.is_floating_point() else each
            for name, each in load_file(path).items()
        }
        path.unlink()
        save_file(tensors, path, {"format": "pt"})
    return folder


def _fixed(name, shape):
    data = hashlib.shake_128(name.encode()).digest(2 * math.prod(shape))
    noise = torch.from_numpy(np.frombuffer(data, "<i2") / 2**15).reshape(shape)  # within ±1
    if name.endswith("bias"):
        return noise / 4
    if len(shape) < 2:
        return 1 + noise / 2
    inputs = shape[-1] if ".experts." in name else math.prod(shape[1:])
    return noise / 2 if "embed" in name and len(shape) == 2 else noise * (2 / math.sqrt(inputs))


def _export(model, out, kind):
    with ExitStack() as stack:
        scheme = Int8Scheme()
        if kind == "int4":
            scheme = Int8Scheme("int4-nearest", tolerance=0.5)
            stack.enter_context(patch.object(PackedMatrix, "of_int8", _to_nearest_int4))
        uncalibrated = "kvrelay.export.encoders.calibration.Calibration.applied_to"
        stack.enter_context(patch(uncalibrated, lambda self, parts: parts))
        export_bundle(str(model), out, ExportOptions(), scheme=scheme)


def _to_nearest_int4(values, scale, bias=None):
    """Each group takes the narrowest range around zero that holds it. Some panels keep 8 bits."""
    outputs, inputs = values.shape
    sizes = np.abs(np.pad(values.astype(int), ((0, 0), (0, -inputs % GROUP))))
    steps = (sizes.reshape(outputs, -1, GROUP).max(2) // 8 + 1).clip(1, 16)
    groups = (steps - 1 + 16 * 7).astype(np.uint8)
    scales, offsets = (np.repeat(it, GROUP, 1)[:, :inputs] for it in scales_and_offsets(groups))
    whole = values.astype(int) + ZERO_POINT
    codes = ((whole - offsets + scales // 2) // scales).clip(0, 15)
    bits = np.resize(np.uint8([4, 4, 8]), -(-outputs // NR))
    codes = np.where(np.repeat(bits, NR)[:outputs, None] == 8, whole, codes).astype(np.uint8)
    return PackedMatrix.pack(codes, groups, bits, scale, bias)
