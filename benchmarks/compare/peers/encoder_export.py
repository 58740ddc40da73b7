"""Run by the peers' Python, which has none of kvrelay: encoder_export.py FORM SOURCE OUT [SAMPLE]

Makes the folder OUT, with an encoder in one of the `FORMS`. SOURCE is the folder of the form that
it is made from. SAMPLE is a JSON file of texts' tokens, to calibrate on.
"""

import json
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import nncf  # type: ignore[import-not-found]
import numpy as np
import openvino
import torch
from onnxruntime.quantization import quantize_dynamic  # type: ignore[import-not-found]
from onnxruntime.transformers.optimizer import optimize_model  # type: ignore[import-not-found]
from transformers import AutoModel

_INPUTS = ("input_ids", "attention_mask")
_ONNX_FLOAT = 1


class HiddenStates(torch.nn.Module):
    def __init__(self, folder: Path, **options: str) -> None:
        super().__init__()
        self.model = AutoModel.from_pretrained(folder, **options)
        self.eval()

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids=input_ids, attention_mask=attention_mask)[0]


def example() -> tuple[torch.Tensor, torch.Tensor]:
    """With padding, or else the trace could leave out the mask."""
    mask = torch.ones(2, 16, dtype=torch.int64)
    mask[1, 10:] = 0
    return torch.full_like(mask, 100), mask


def bare(source: Path, out: Path) -> None:
    """Without a head for masked words, which llama.cpp's converter refuses."""
    AutoModel.from_pretrained(source, dtype=torch.float32).save_pretrained(out)
    for file in (*source.glob("*token*.json"), *source.glob("*.model")):
        shutil.copyfile(file, out / file.name)


def openvino_float(source: Path, out: Path) -> None:
    shapes = [(name, [-1, -1], np.int64) for name in _INPUTS]
    model = openvino.convert_model(HiddenStates(source), example_input=example(), input=shapes)
    openvino.save_model(model, out / "model.xml", compress_to_fp16=False)


def openvino_int8_weights(source: Path, out: Path) -> None:
    model = nncf.compress_weights(openvino.Core().read_model(source / "model.xml"))
    openvino.save_model(model, out / "model.xml", compress_to_fp16=False)


def openvino_int8(source: Path, out: Path, sample: Path) -> None:
    def inputs(tokens: list[int]) -> dict[str, Any]:
        ids = np.array([tokens])
        return dict(zip(_INPUTS, (ids, np.ones_like(ids)), strict=True))

    texts = json.loads(sample.read_text())
    model = nncf.quantize(
        openvino.Core().read_model(source / "model.xml"),
        nncf.Dataset(texts, inputs),
        model_type=nncf.ModelType.TRANSFORMER,
        subset_size=len(texts),
    )
    openvino.save_model(model, out / "model.xml", compress_to_fp16=False)


def onnx_float(source: Path, out: Path) -> None:
    # The optimizer knows attention in the shape that these two choices give it.
    module, file = HiddenStates(source, attn_implementation="eager"), str(out / "model.onnx")
    torch.onnx.export(
        module,
        example(),
        file,
        dynamo=False,
        opset_version=17,
        input_names=list(_INPUTS),
        output_names=["hidden"],
        dynamic_axes={name: {0: "texts", 1: "tokens"} for name in (*_INPUTS, "hidden")},
    )
    config = module.model.config
    optimized = optimize_model(file, "bert", config.num_attention_heads, config.hidden_size)
    print("fused:", optimized.get_fused_operator_statistics(), file=sys.stderr)
    optimized.save_model_to_file(file)


def onnx_int8(source: Path, out: Path) -> None:
    quantize_dynamic(
        source / "model.onnx",
        out / "model.onnx",
        # Rounding the table of embeddings would cost accuracy, and gain no speed.
        op_types_to_quantize=["MatMul", "Attention"],
        per_channel=True,
        extra_options={"DefaultTensorType": _ONNX_FLOAT},  # it cannot infer those of fused nodes
    )


FORMS: dict[str, Callable[..., None]] = {
    "bare": bare,
    "openvino-float": openvino_float,
    "openvino-int8-weights": openvino_int8_weights,
    "openvino-int8": openvino_int8,
    "onnx-float": onnx_float,
    "onnx-int8": onnx_int8,
}


def main() -> None:
    form, *paths = sys.argv[1:]
    source, out, *sample = map(Path, paths)
    out.mkdir()
    with torch.no_grad():
        FORMS[form](source, out, *sample)


if __name__ == "__main__":
    main()
