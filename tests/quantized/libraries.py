"""Tiny checkpoints as transformers, torchao and compressed-tensors write and run them."""

import re
from types import SimpleNamespace

import torch
import transformers as hf
from safetensors.torch import load_file, save_file

from tests.families.variants import IDS, copy_with
from tests.support.reference import reference_logits

WEIGHTS = "model.safetensors"
LINEARS = re.compile(r".*layers?\.\d+\..*(_proj|query|value|dense)(\.weight)?")


@torch.compiler.set_stance("force_eager")  # or compressed-tensors compiles for most of a minute
def rewritten(model, folder, settings, quantize):
    """A copy in which `quantize(name, weight)` gives the tensors of each decoder's linear layer."""
    copy_with(model, folder, {"quantization_config": settings} if settings else {})
    tensors = load_file(model / WEIGHTS)
    for name in filter(LINEARS.fullmatch, sorted(tensors)):
        tensors |= quantize(name, tensors.pop(name))
    save_file({name: each.contiguous() for name, each in tensors.items()}, folder / WEIGHTS)
    return folder


def write_fp8(model, folder, **options):
    """transformers quantizes a whole model only on a GPU, but its operator runs anywhere."""
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    config = hf.FineGrainedFP8Config(**options)
    operator = Fp8Quantize(SimpleNamespace(quantization_config=config))

    def quantize(name, weight):
        tensors = operator.convert({name: weight})
        if config.activation_scheme == "static":  # as in Ministral 3, whose scales are scalars
            tensors[f"{name}_scale_inv"] = tensors[f"{name}_scale_inv"].squeeze().bfloat16()
            tensors[name.replace(".weight", ".activation_scale")] = torch.tensor(0.1).bfloat16()
        return tensors

    return rewritten(model, folder, config.to_dict(), quantize)


def write_mxfp4(model, folder):
    """gpt-oss's layout, with torchao's codes: transformers' own writer needs Triton."""
    from torchao.prototype.mx_formats.mx_tensor import to_mx

    def quantize(name, weight):
        if ".experts." not in name:
            return {name: weight}
        scales, codes = to_mx(weight.mT.contiguous(), torch.float4_e2m1fn_x2, 32)
        blocks = codes.view(torch.uint8).unflatten(-1, (-1, 16))
        scales = scales.view(torch.uint8).reshape(blocks.shape[:-1])
        return {f"{name}_blocks": blocks, f"{name}_scales": scales}

    return rewritten(model, folder, hf.Mxfp4Config().to_dict(), quantize)


@torch.compiler.set_stance("force_eager")
def write_compressed(model, folder, schemes, layout=None):
    """`schemes` are the weights' settings by target. Scales come from each block's extremes."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    loaded = hf.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    groups = {
        f"group_{number}": {"targets": [target], "weights": weights}
        for number, (target, weights) in enumerate(schemes.items())
    }
    config = QuantizationConfig(config_groups=groups, ignore=["lm_head"])
    apply_quantization_config(loaded, config)
    for layer in loaded.modules():
        if hasattr(layer, "weight_scale"):
            _observe(layer, layer.quantization_scheme.weights)
    compressor = ModelCompressor.from_pretrained_model(loaded, quantization_format=layout)
    compressor.compress_model(loaded)
    loaded.save_pretrained(copy_with(model, folder))
    compressor.update_config(folder)
    return folder


@torch.no_grad()
def _observe(layer, settings):
    """llm-compressor's part, which cannot be installed beside our transformers."""
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    weight, overall = layer.weight, None
    rows, columns = settings.block_structure or (1, settings.group_size or weight.shape[1])
    rows = len(weight) if settings.strategy == "tensor" else rows
    low, high = (
        sign * torch.max_pool2d(sign * weight[None], (rows, columns), ceil_mode=True)[0]
        for sign in (-1, 1)
    )
    if hasattr(layer, "weight_global_scale"):
        overall = layer.weight_global_scale.copy_(generate_gparam(weight.min(), weight.max()))
    scales, zeros = calculate_qparams(low, high, settings, overall)
    layer.weight_scale.copy_(scales.view_as(layer.weight_scale))
    if not settings.symmetric:
        layer.weight_zero_point.copy_(zeros.view_as(layer.weight_zero_point))


@torch.compiler.set_stance("force_eager")
def dequantized(folder):
    """The model as transformers and the format's library load it, with float weights."""
    method = hf.AutoConfig.from_pretrained(folder).quantization_config["quant_method"]
    kinds = {"fp8": hf.FineGrainedFP8Config, "mxfp4": hf.Mxfp4Config}
    settings = kinds.get(method, hf.CompressedTensorsConfig)(dequantize=True)
    loader = hf.AutoModelForCausalLM
    return loader.from_pretrained(folder, dtype=torch.float32, quantization_config=settings).eval()


def library_logits(folder):
    return reference_logits(dequantized(folder), IDS)
