"""docs/python.md and examples/custom_backend.py, run as written but for the models."""

import hashlib
import json
import re
import runpy
from pathlib import Path

import pytest
from safetensors import safe_open

from kvrelay.runner import TextLLMRunner
from tests.runners.cases import PROMPT, greedy
from tests.support.reference import noise_image, question

ROOT = Path(__file__).parents[2]
BLOCKS = re.findall(r"^```python\n(.*?)^```", (ROOT / "docs/python.md").read_text(), re.S | re.M)
FAMILIES = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": "llama",
    "HuggingFaceTB/SmolVLM-256M-Instruct": "smolvlm",
    "llava-hf/llava-1.5-7b-hf": "llava",
}


@pytest.mark.parametrize("backend", ["eager", pytest.param("executorch", marks=pytest.mark.slow)])
def test_the_examples_with_bundles(bundle_of, backend, tmp_path, monkeypatch, capsys):
    code = "\n".join(block for block in BLOCKS if ".pte" not in block)
    for name, family in FAMILIES.items():
        code = code.replace(name, str(bundle_of(family, backend).path))
    monkeypatch.chdir(tmp_path)
    Path("cat.jpg").write_bytes(noise_image(1).data)
    exec(code, {})
    printed = capsys.readouterr().out
    assert printed.startswith("Once upon a time")
    assert "tokens/s" in printed


@pytest.mark.slow
def test_the_example_with_a_stock_program(stock_programs, monkeypatch, capsys):
    (code,) = (block for block in BLOCKS if ".pte" in block)
    code = code.replace("llama.pte", "cached.pte").replace("tokenizer.model", "tokenizer.json")
    monkeypatch.chdir(stock_programs)
    exec(code, {"TextLLMRunner": TextLLMRunner, "config": greedy()})
    assert capsys.readouterr().out.strip()


def test_a_kv_file_is_as_the_page_describes_it(runner_of, tmp_path):
    runner, image = runner_of("mllama"), noise_image(1)
    position = runner.prefill([image, PROMPT])
    runner.save_kv(tmp_path / "kv")
    with safe_open(tmp_path / "kv", "numpy") as file:
        metadata, tensors = file.metadata(), {n: file.get_tensor(n) for n in file.offset_keys()}
    stated = metadata.pop("sha256")
    data = json.dumps(metadata, sort_keys=True).encode()
    for name, tensor in sorted(tensors.items()):
        data += f"\n{name} {tensor.dtype} {len(tensor)}\n".encode() + tensor.tobytes()
    assert stated == hashlib.sha256(data).hexdigest()
    assert (metadata["format_version"], metadata["position"]) == ("1", str(position))
    assert len(tensors["kv"]) == 2 * 2 * 2 * 16 * position  # layers, K and V, heads, head size
    assert tensors["image.0"].tobytes() == image.data


def test_a_backend_and_a_runner_of_ones_own(model_of, bundle_of, runner_of, capsys):
    bundle_of("llama", "eager")  # the one that a folder resolves to
    runpy.run_path(str(ROOT / "examples/custom_backend.py"))["main"](model_of("llama"))
    printed = capsys.readouterr().out
    chat = question("What is the capital of France?")
    assert runner_of("llama").generate(chat, greedy(32, ignore_eos=False)).text in printed
    assert len(re.findall(r"^text\.\S+: [\d.]+ ms$", printed, re.M)) == 3
