"""An int8 bundle is packed for the native kernels and mapped, or lowered for XNNPACK."""

import shutil

import psutil
import pytest
import torch

from benchmarks.logits import prompt_logits
from kvrelay.backends.executorch import ExecuTorchBackend, runs_packed
from kvrelay.backends.packed import PackedWeights
from kvrelay.core.bundle import PACKED_WEIGHTS, Bundle
from kvrelay.core.errors import BundleError
from kvrelay.core.job import Prompt
from kvrelay.core.manifest_checks import programs_in
from kvrelay.engine.engine import Engine
from kvrelay.export.quantization import Int8Scheme
from kvrelay.export.source import open_source
from kvrelay.hub.options import ExportOptions
from kvrelay.kernels import cpu
from kvrelay.kernels.packed import PackedMatrix
from kvrelay.kernels.program import Workspace
from kvrelay.kernels.threads import run_in_turn
from tests.release.cases import FOLDER

PROMPT = Prompt(tuple(range(5, 155)))


@pytest.fixture
def lowered(model_of, exported):
    return exported(model_of("llama"), kernels="xnnpack")


def logits(bundle, chunk_size=128):
    return prompt_logits(Engine.load(bundle), PROMPT, chunk_size)


def test_the_decoder_is_packed_and_the_towers_matmuls_are_programs(bundle_of):
    bundle = bundle_of("smolvlm")
    text = [entry for name, entry in bundle.pieces.items() if name.startswith("text.")]
    assert all(runs_packed(entry) and entry["weights"] == PACKED_WEIGHTS for entry in text)
    tower = [bundle.pieces[f"vision.{index}"] for index in range(bundle.config.vision.layers)]
    assert tower
    assert all({"out", "up", "down"} <= entry["matmuls"].keys() for entry in tower)
    assert not any(name.endswith(".data") for entry in tower for name in entry["tensors"])
    run = {entry["program"] for entry in programs_in(bundle.pieces)}
    assert {name for name in bundle.files if name.endswith(".pte")} == run


def test_the_kernel_is_given_the_weights_that_export_rounded(bundle_of, model_of):
    bundle, source = bundle_of("llama3"), open_source(str(model_of("llama3")), ExportOptions())
    piece = dict(source.parts())["text.0.out"]
    rounded = Int8Scheme().tensors(piece)
    weights = PackedWeights(bundle.path, Workspace(run_in_turn, 1))
    packed = weights.tensors(bundle.pieces["text.0.out"])
    for name in piece.linears:
        expected = rounded[f"{name}.weight"] * rounded[f"{name}.scale"][:, None]
        assert torch.equal(PackedMatrix.from_tensors(name, packed).weight(), expected)


@pytest.mark.parametrize("bits", [8, 4])
def test_the_kernel_reads_the_weights_from_the_bundles_own_pages(
    bundle_of, int4_of, tmp_path, bits
):
    """So workers share them. Nobody should write to a bundle in use, but here it shows that."""
    source = (bundle_of if bits == 8 else int4_of)("llama")
    bundle = Bundle.open(shutil.copytree(source.path, tmp_path / "copy"))
    engine, file = Engine.load(bundle), bundle.path / PACKED_WEIGHTS
    maps = psutil.Process().memory_maps(grouped=False)
    assert [each.perms for each in maps if each.path == str(file)] == ["r--s"]
    before = prompt_logits(engine, PROMPT)
    with file.open("r+b") as opened:
        opened.seek(bundle.pieces["text.0.out"]["tensors"]["down.data"]["offset"])
        opened.write(bytes(512))
    assert not torch.equal(prompt_logits(engine, PROMPT), before)


@pytest.mark.parametrize(
    "change", [{"offset": 1 << 30}, {"offset": -64}, {"shape": [64]}, {"dtype": "int8"}], ids=str
)
def test_a_tensor_that_does_not_fit_never_reaches_the_kernel(bundle_of, change):
    bundle = Bundle.open(bundle_of("llama").path)
    bundle.pieces["text.head"]["tensors"]["project.data"] |= change
    with pytest.raises(BundleError, match="a packed piece has"):
        Engine.load(bundle)


@pytest.mark.slow
def test_both_are_as_close_to_float32_and_numerics_tells_them_apart(bundle_of, lowered):
    bundle, exact = bundle_of("llama"), logits(bundle_of("llama", "eager"))
    assert not any(map(runs_packed, lowered.pieces.values()))
    ours, theirs = ((logits(each) - exact).norm() for each in (bundle, lowered))
    assert 0.7 < ours / theirs < 1.3
    assert ours != theirs
    assert len({ExecuTorchBackend(each, 1).numerics for each in (bundle, lowered)}) == 2


@pytest.mark.skipif(not cpu.has("avx2"), reason="the native kernels are tuned from AVX2 on")
@pytest.mark.slow
def test_only_a_bundle_that_would_gain_by_a_new_export_is_told_so(bundle_of, lowered, caplog):
    for bundle in bundle_of("llama"), lowered:
        ExecuTorchBackend(bundle, 1)
    assert not caplog.text
    ExecuTorchBackend(old := Bundle.open(FOLDER / "ec6b133/bundles/llama3-executorch"), 1)
    assert f"faster after: kvrelay export {old.model} --out {old.path}" in caplog.text


@pytest.mark.slow
def test_a_cpu_that_the_kernels_are_not_tuned_for_is_told_of_xnnpack(
    bundle_of, lowered, caplog, monkeypatch
):
    bundle = bundle_of("llama")
    monkeypatch.setattr(cpu, "has", lambda feature: False)
    ExecuTorchBackend(lowered, 1)
    assert not caplog.text
    ExecuTorchBackend(bundle, 1)
    assert "--kernels xnnpack" in caplog.text


@pytest.mark.slow
def test_a_row_on_xnnpack_does_not_depend_on_its_batch_either(lowered):
    assert torch.equal(logits(lowered, chunk_size=7), logits(lowered))
