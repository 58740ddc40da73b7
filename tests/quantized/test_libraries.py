"""A checkpoint that a format's own library wrote gives that library's logits."""

import warnings

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

from benchmarks.logits import prompt_logits
from kvrelay.core.job import Prompt
from kvrelay.engine.engine import Engine
from kvrelay.export.source import open_source
from kvrelay.hub.options import ExportOptions, ExportWarning
from tests.families.variants import IDS, MOST_KL, copy_with, export
from tests.quantized.libraries import (
    WEIGHTS,
    dequantized,
    library_logits,
    rewritten,
    write_compressed,
    write_fp8,
    write_mxfp4,
)
from tests.quantized.packing import awq_layer
from tests.support.reference import load_reference, mean_kl, reference_logits
from tests.support.tiny_decoders import build_decoder
from tests.support.tiny_models import _randomize

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::kvrelay.hub.options.ExportWarning"),
    pytest.mark.filterwarnings("ignore:You passed `quantization_config`"),
]

GROUPS = {"num_bits": 4, "strategy": "group", "group_size": 32}
FP8 = {"num_bits": 8, "type": "float"}
FP4 = {"num_bits": 4, "type": "float"}
MX = {"strategy": "group", "group_size": 32, "scale_dtype": torch.uint8, "zp_dtype": torch.uint8}
NV = {"strategy": "tensor_group", "group_size": 16, "scale_dtype": torch.float8_e4m3fn}
COMPRESSED = {
    "int4": ("pack-quantized", GROUPS),
    "int4 with zero points": ("pack-quantized", GROUPS | {"symmetric": False}),
    "int3 with zero points": ("pack-quantized", GROUPS | {"symmetric": False, "num_bits": 3}),
    "int8 packed": ("pack-quantized", {"strategy": "channel"}),
    "int8": ("int-quantized", {"strategy": "channel", "symmetric": False}),
    "fp8 by tensor": ("float-quantized", FP8 | {"strategy": "tensor"}),
    "fp8 by channel": ("float-quantized", FP8 | {"strategy": "channel"}),
    "fp8 by block": ("float-quantized", FP8 | {"strategy": "block", "block_structure": [24, 48]}),
    "mxfp8": ("mxfp8-quantized", FP8 | MX),
    "mxfp4": ("mxfp4-pack-quantized", FP4 | MX),
    "nvfp4": ("nvfp4-pack-quantized", FP4 | NV),
}
# Every expert is chosen: a random router has near ties, and those that int8 flips would hide the
# weights' own error.
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 4, "num_hidden_layers": 2}
ROUTED = {
    "gpt_oss": EXPERTS | {"head_dim": 16, "intermediate_size": 96, "sliding_window": 70},
    "qwen3_moe": EXPERTS | {"moe_intermediate_size": 96, "norm_topk_prob": True},
}


def routed(kind, folder, **saving):
    model, tokenizer = build_decoder(kind, ROUTED[kind])
    _randomize(model, 0)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.ndim == 3 and "experts" in name:
                weight *= 4  # or the experts would hardly count
    model.save_pretrained(folder, **saving)
    tokenizer.save_pretrained(folder)
    return folder


def assert_gives(expected, folder, out, eager_kl=MOST_KL["eager"]):
    for backend, most in ("eager", eager_kl), ("executorch", MOST_KL["executorch"]):
        logits = prompt_logits(Engine.load(export(folder, out / backend, backend)), Prompt(IDS))
        assert mean_kl(expected, logits) < most


@pytest.mark.parametrize("case", COMPRESSED)
def test_compressed_tensors(model_of, tmp_path, case):
    layout, weights = COMPRESSED[case]
    folder = write_compressed(model_of("llama"), tmp_path / "model", {"Linear": weights}, layout)
    most = 1e-3 if case == "nvfp4" else MOST_KL["eager"]  # whose weights it rounds to bfloat16
    assert_gives(library_logits(folder), folder, tmp_path, most)


def test_compressed_tensors_with_a_scheme_for_each_kind_of_layer(model_of, tmp_path):
    schemes = {
        "re:.*[qk]_proj": GROUPS,
        "re:.*[vo]_proj": FP8 | {"strategy": "channel"},
        "re:.*down_proj": GROUPS | {"num_bits": 8, "group_size": 16},
        "re:.*up_proj": GROUPS | {"num_bits": 2},
    }
    folder = write_compressed(model_of("llama"), tmp_path / "model", schemes)
    theirs = load_reference(folder)  # which the library decompresses as it first runs
    assert_gives(reference_logits(theirs, IDS), folder, tmp_path)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3", {"weight_block_size": (16, 32)}),
        ("llama", {"weight_block_size": (1, 32), "scale_fmt": "ue8m0"}),
        ("llama", {"weight_block_size": None}),
        ("ministral3", {"weight_block_size": None, "activation_scheme": "static"}),
    ],
)
def test_fp8(model_of, tmp_path, family, options):
    folder = write_fp8(model_of(family), tmp_path / "model", **options)
    assert_gives(library_logits(folder), folder, tmp_path)


def test_fp8_experts_apart_and_stacked(tmp_path):
    """On a CPU, transformers drops the scales of stacked experts. Both have the same blocks."""
    folders = []
    for name in "apart", "stacked":
        model = routed(
            "qwen3_moe", tmp_path / "floats" / name, save_original_format=name == "apart"
        )
        folders.append(write_fp8(model, tmp_path / name, weight_block_size=(16, 32)))
    assert "model.layers.0.mlp.experts.down_proj_scale_inv" in load_file(folders[1] / WEIGHTS)
    for folder in folders:
        assert_gives(library_logits(folders[0]), folder, tmp_path)


def test_compressed_tensors_experts_in_mxfp4_keep_their_values(tmp_path):
    """The library quantizes linear layers, so it is given each expert's matrices in turn."""
    from compressed_tensors.compressors import MXFP4PackedCompressor as Compressor
    from compressed_tensors.quantization import QuantizationScheme
    from compressed_tensors.quantization.utils import calculate_qparams

    scheme, values = QuantizationScheme(targets=["Linear"], weights=FP4 | MX), {}

    def quantize(name, weight):
        scales, _ = calculate_qparams(*weight.unflatten(1, (-1, 32)).aminmax(dim=2), scheme.weights)
        parts = Compressor.compress({"weight": weight, "weight_scale": scales}, scheme)
        values[name] = Compressor.decompress(parts, scheme)["weight"].float()
        return {name.removesuffix("weight") + part: each for part, each in parts.items()}

    settings = {"quant_method": "compressed-tensors", "format": "mxfp4-pack-quantized"}
    settings["config_groups"] = {"group_0": scheme.model_dump(mode="json")}
    model = routed("qwen3_moe", tmp_path / "floats")
    folder = rewritten(model, tmp_path / "model", settings, quantize)
    twin = rewritten(model, tmp_path / "twin", None, lambda name, _: {name: values[name]})
    with pytest.warns(ExportWarning, match="its weights outside the experts become int8"):
        checkpoint = open_source(str(folder), ExportOptions()).checkpoint
    assert checkpoint.is_mxfp4("model.layers.1.mlp.experts.3.up_proj.weight")
    assert_gives(reference_logits(load_reference(twin), IDS), folder, tmp_path)


def test_mxfp4_experts(tmp_path):
    folder = write_mxfp4(routed("gpt_oss", tmp_path / "floats"), tmp_path / "model")
    with warnings.catch_warnings(action="error", category=ExportWarning):  # they keep their values
        checkpoint = open_source(str(folder), ExportOptions()).checkpoint
    theirs = dequantized(folder)
    for name, weight in theirs.state_dict().items():
        assert torch.equal(checkpoint.tensor(name), weight)
        assert checkpoint.is_mxfp4(name) == (weight.ndim == 3)
    assert_gives(reference_logits(theirs, IDS), folder, tmp_path)


def test_fbgemm_fp8(model_of, tmp_path):
    """fbgemm's kernels need a GPU. torchao has the same scale for each row."""
    from torchao.quantization import Float8Tensor, PerRow

    model = load_reference(model_of("llama"))

    def quantize(name, weight):
        rounded = Float8Tensor.from_hp(weight, granularity=PerRow())
        model.get_parameter(name).data = rounded.dequantize()
        return {name: rounded.qdata, f"{name}_scale": rounded.scale}

    folder = rewritten(
        model_of("llama"), tmp_path / "model", hf.FbgemmFp8Config().to_dict(), quantize
    )
    assert_gives(reference_logits(model, IDS), folder, tmp_path)


def test_awq_is_read_as_compressed_tensors_converts_it(model_of, tmp_path):
    from compressed_tensors.entrypoints.convert import AutoAWQConverter

    settings = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm"}
    awq = rewritten(model_of("llama"), tmp_path / "awq", settings, lambda *it: awq_layer(*it)[0])
    converter = AutoAWQConverter.from_autoawq_config(settings)
    config = converter.update_config(None).model_dump(mode="json")
    converted = copy_with(awq, tmp_path / "converted", {"quantization_config": config})
    tensors = converter.process(load_file(awq / WEIGHTS))
    tensors = {name: it.float() if it.is_floating_point() else it for name, it in tensors.items()}
    save_file(tensors, converted / WEIGHTS)
    assert_gives(library_logits(converted), awq, tmp_path)
