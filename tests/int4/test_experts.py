"""int4 mixtures of experts: experts that the text never chooses, MXFP4 ones, and resuming."""

import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks.logits import prompt_logits
from kvrelay.backends.packed import written_tensors
from kvrelay.core.bundle import PACKED_WEIGHTS, FileRecord
from kvrelay.core.job import Prompt
from kvrelay.engine.engine import Engine
from kvrelay.export.exporter import export_bundle
from kvrelay.export.gptq import ErrorFeedback
from kvrelay.export.int4 import experts
from kvrelay.export.int4.hessians import Probe
from kvrelay.export.source import open_source
from kvrelay.hub.options import ExportOptions, ExportWarning
from kvrelay.kernels.program import Workspace
from kvrelay.kernels.threads import run_in_turn
from tests.families.variants import text_kl
from tests.int4.test_export import MOST_KL, unseen_text
from tests.quantized.libraries import dequantized, write_mxfp4
from tests.support.reference import mean_kl, reference_logits

RARE = 7


@pytest.fixture
def export(calibration_of, tmp_path):
    def export(model, name="out", **more):
        options = ExportOptions(quantization="int4", calibration=calibration_of())
        return export_bundle(str(model), tmp_path / name, options, **more)

    return export


def with_choice_bias(model, folder, bias):
    """LFM2-MoE adds a bias to its scores when it chooses experts, but not when it weighs them."""
    file = shutil.copytree(model, folder) / "model.safetensors"
    tensors = load_file(file)
    for name in (name for name in tensors if name.endswith("expert_bias")):
        tensors[name][RARE] = bias
    save_file(tensors, file, {"format": "pt"})
    return folder


def forcing(bundle):
    """The same rounded weights, under routers that always choose the rare expert."""
    path = bundle.path / PACKED_WEIGHTS
    with path.open("r+b") as file:
        for entry in bundle.pieces.values():
            if place := entry["tensors"].get("choice_gain"):
                file.seek(place["offset"] + 4 * RARE)
                file.write(np.float32(100).tobytes())
    changed = replace(bundle, files=bundle.files | {PACKED_WEIGHTS: FileRecord.of(path)})
    changed.write_manifest()
    return changed


@pytest.mark.slow
def test_an_expert_that_the_text_never_chooses_still_works(model_of, export, tmp_path, monkeypatch):
    never, always = (
        with_choice_bias(model_of("lfm2_moe"), tmp_path / str(bias), bias) for bias in (-100, 100)
    )
    counts, nearest = [], experts.ExpertCalibration._nearest

    def counting(self, number, own, wanted):
        counts.extend([len(own)] * (number == RARE))
        return nearest(self, number, own, wanted)

    monkeypatch.setattr(experts.ExpertCalibration, "_nearest", counting)
    bundle = export(never)
    assert counts == [0, 0]
    ids = unseen_text(bundle)
    usual, unforced = text_kl(bundle, never, ids), text_kl(bundle, always, ids)
    forced = text_kl(forcing(bundle), always, ids)
    assert forced < min(1.5 * usual, unforced / 3, MOST_KL)


@pytest.mark.slow
def test_calibrating_experts_beats_rounding_them(model_of, int4_of, export, monkeypatch):
    model, bundle = model_of("lfm2_moe"), int4_of("lfm2_moe")
    unaware = SimpleNamespace(of=lambda hessian, n: ErrorFeedback.of(torch.eye(len(hessian)), n))
    monkeypatch.setattr(experts, "ErrorFeedback", unaware)
    good, plain = (text_kl(each, model, unseen_text(bundle)) for each in (bundle, export(model)))
    assert good < 0.9 * plain


@pytest.mark.slow
def test_an_interrupted_export_resumes_to_the_same_bytes(model_of, int4_of, export, monkeypatch):
    whole, calls, calibrate = int4_of("gpt_oss"), [], experts.ExpertCalibration._calibrated

    def stopping(self, number, *others):
        calls.append((self._name, number))
        if len(calls) == 8 + 5:
            raise KeyboardInterrupt
        return calibrate(self, number, *others)

    monkeypatch.setattr(experts.ExpertCalibration, "_calibrated", stopping)
    with pytest.raises(KeyboardInterrupt):
        export(model_of("gpt_oss"))
    with pytest.warns(ExportWarning, match="Resuming"):
        resumed = export(model_of("gpt_oss"))
    assert calls[12:14] == [("text.1.out", 4), ("text.1.out", 0)]
    assert (resumed.files, resumed.fingerprint) == (whole.files, whole.fingerprint)


@pytest.fixture
def mxfp4(model_of, tmp_path):
    return write_mxfp4(model_of("gpt_oss"), tmp_path / "mxfp4")


@pytest.mark.slow
def test_mxfp4_experts_keep_their_values(mxfp4, export, tmp_path):
    bundles = export(mxfp4), export_bundle(str(mxfp4), tmp_path / "int8")
    ours, exact = (
        written_tensors(each.path / PACKED_WEIGHTS, each.pieces["text.1.out"]["tensors"])
        for each in bundles
    )
    assert ours["experts.mxfp4"] and ours["out.bits"].eq(4).all()
    kept = [name for name in exact if name.startswith(("experts.", "router"))]
    assert all(torch.equal(ours[name], exact[name]) for name in kept)
    ids = unseen_text(bundles[0])
    logits = prompt_logits(Engine.load(bundles[0]), Prompt(ids))
    assert mean_kl(reference_logits(dequantized(mxfp4), ids), logits) < MOST_KL


@pytest.mark.slow
@pytest.mark.parametrize("is_mxfp4", [False, True])
def test_what_follows_the_experts_is_calibrated_on_their_results(model_of, mxfp4, is_mxfp4):
    source = open_source(str(mxfp4 if is_mxfp4 else model_of("gpt_oss")), ExportOptions())
    piece, workspace = dict(source.parts())["text.0.out"], Workspace(run_in_turn, 1)
    block, generator = piece.module(), torch.Generator().manual_seed(0)
    inputs = [torch.randn(300, width, generator=generator) for width in block.input_widths]
    text = SimpleNamespace(batches=lambda: [(inputs, [0])])
    calibration = experts.ExpertCalibration("", piece, text, workspace, map)
    list(calibration.rounded())
    given = calibration.results, [torch.zeros_like(inputs[0])]
    ours, without = (Probe(piece, workspace, each)(*inputs)[0] for each in given)
    expected = block(*inputs)[0]
    assert ((ours - expected).norm(dim=1) / (without - expected).norm(dim=1)).median() < 0.25
