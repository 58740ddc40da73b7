"""Quantizes a model with another library, loads the result with it, and saves its logits.

    OTHER_VENV/bin/python -m benchmarks.quantized.write MODEL OUT CASE...

These libraries pin other releases of torch and transformers, so this imports nothing of kvrelay.
Each case becomes a folder in OUT, for `benchmarks.quantized.compare`.
"""

import argparse
import os
import tempfile
from collections.abc import Callable
from contextlib import chdir
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

LOGITS = "logits.pt"
PROSE = Path(__file__).parents[1] / "prose.txt"
Rows = list[list[int]]  # of token ids, to calibrate on


def unquantized(model: str, out: str, rows: Rows, group: int) -> Any:
    """For the error that int8 has anyway."""
    loaded = AutoModelForCausalLM.from_pretrained(model, torch_dtype=torch.float32)
    loaded.save_pretrained(out)
    return loaded


def autoawq(model: str, out: str, rows: Rows, group: int) -> Any:
    from awq import AutoAWQForCausalLM

    source = AutoAWQForCausalLM.from_pretrained(model, torch_dtype=torch.float32, device_map="cpu")
    settings = {"zero_point": True, "q_group_size": group, "w_bit": 4, "version": "GEMM"}
    tokenizer, length = AutoTokenizer.from_pretrained(model), len(rows[0])
    # Its search keeps the first weights with `cpu()`, which on a CPU makes no copy.
    with mock.patch.object(torch.Tensor, "cpu", lambda tensor: tensor.clone()):
        source.quantize(tokenizer, settings, rows, max_calib_seq_len=length, apply_clip=False)
    source.save_quantized(out)
    return source.model  # with the packed layers that it saved: on a CPU its loader needs IPEX


def gptqmodel(model: str, out: str, rows: Rows, group: int, **settings: Any) -> Any:
    os.environ.setdefault("GPTQMODEL_CPU_WORKERS", "2")  # or it fails to start on two cores
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    config = QuantizeConfig(group_size=group, device="cpu", offload_to_disk=False, **settings)
    source = GPTQModel.load(model, config, dtype=torch.float16)
    source.quantize([{"input_ids": row, "attention_mask": [1] * len(row)} for row in rows])
    source.save(out)
    return GPTQModel.load(out, device="cpu", backend=BACKEND.TORCH, dtype=torch.float16).model


def llm_compressor(model: str, out: str, rows: Rows, group: int, scheme: str | None = None) -> Any:
    """Without a `scheme` it is GPTQ with activation order, which needs llmcompressor 0.5."""
    from compressed_tensors.quantization import disable_quantization
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import GPTQModifier, QuantizationModifier
    from transformers import CompressedTensorsConfig

    ignore = ["lm_head", "re:.*mlp.gate$"]
    if scheme in (None, "W4A16", "W4A16_ASYM"):  # whose presets' groups of 128 fit few small models
        weights = {"num_bits": 4, "strategy": "group", "group_size": group}
        weights |= {"symmetric": scheme != "W4A16_ASYM"} if scheme else {"actorder": "group"}
        modifier = QuantizationModifier if scheme else GPTQModifier
        groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
        recipe = modifier(config_groups=groups, ignore=ignore)
    else:
        recipe = QuantizationModifier(scheme=scheme, targets="Linear", ignore=ignore)
    source = AutoModelForCausalLM.from_pretrained(model, torch_dtype=torch.float32)
    data = Dataset.from_dict({"input_ids": rows, "attention_mask": [[1] * len(r) for r in rows]})
    oneshot(model=source, dataset=data, recipe=recipe, num_calibration_samples=len(rows))
    source.save_pretrained(out, save_compressed=True)
    as_floats = CompressedTensorsConfig(run_compressed=False)
    loaded = AutoModelForCausalLM.from_pretrained(
        out, torch_dtype=torch.float32, quantization_config=as_floats
    )
    torch.nn.Module.float(loaded)  # it decompresses FP4 as bfloat16
    return loaded.apply(disable_quantization)  # of activations, which kvrelay does its way


_SCHEMES = "W4A16", "W4A16_ASYM", "W8A16", "W8A8", "FP8", "FP8_DYNAMIC", "FP8_BLOCK", "NVFP4"
CASES: dict[str, Callable[[str, str, Rows, int], Any]] = {
    "none": unquantized,
    "awq": autoawq,
    "gptq4": partial(gptqmodel, bits=4, desc_act=False),
    "gptq4-order": partial(gptqmodel, bits=4, desc_act=True, sym=False),
    "gptq4-v2": partial(gptqmodel, bits=4, sym=False, format="gptq_v2"),
    "gptq8": partial(gptqmodel, bits=8),
    "gptq3": partial(gptqmodel, bits=3, sym=False),
    "gptq2": partial(gptqmodel, bits=2, sym=False),
    "gptq-mixed": partial(
        gptqmodel, bits=4, dynamic={r".*down_proj": {"bits": 8}, "-:.*o_proj": {}}
    ),
    "gptqmodel-awq": partial(gptqmodel, bits=4, sym=False, quant_method="awq", format="gemm"),
    "W4A16-order": llm_compressor,
    **{name: partial(llm_compressor, scheme=name) for name in (*_SCHEMES, "MXFP4", "MXFP8")},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("out", type=Path)
    parser.add_argument("cases", nargs="+", choices=CASES)
    parser.add_argument("--group-size", type=int, default=64)
    arguments = parser.parse_args()
    torch.compiler.set_stance("force_eager")  # or two of them compile for minutes
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    ids = tokenizer.encode(PROSE.read_text(encoding="utf-8"))
    scored, *rows = (ids[start : start + 256] for start in (0, 256, 512))
    model = (
        str(Path(arguments.model).resolve()) if Path(arguments.model).exists() else arguments.model
    )
    folder = arguments.out.resolve()
    for case in arguments.cases:
        out = folder / case
        with tempfile.TemporaryDirectory() as scratch, chdir(scratch):  # where they leave logs
            loaded = CASES[case](model, str(out), rows, arguments.group_size)
        tokenizer.save_pretrained(out)
        with torch.no_grad():
            logits = loaded.eval()(input_ids=torch.tensor([scored])).logits[0]
        torch.save({"ids": scored, "logits": logits}, out / LOGITS)


if __name__ == "__main__":
    main()
