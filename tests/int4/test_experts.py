"""int4 mixtures of experts: experts that the text never chooses, MXFP4 ones, and resuming."""

import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from kvrelay.core.bundle import PACKED_WEIGHTS, FileRecord
from kvrelay.export.exporter import export_bundle
from kvrelay.export.gptq import ErrorFeedback
from kvrelay.export.int4 import experts
from kvrelay.hub.options import ExportOptions, ExportWarning
from tests.families.variants import text_kl
from tests.int4.test_export import MOST_KL, unseen_text
from tests.support.tiny_decoders import ROUTED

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
@pytest.mark.parametrize("family", ROUTED)
def test_a_family_stays_close_to_transformers(model_of, int4_of, family):
    bundle = int4_of(family, text_only=True) if "3_5" in family else int4_of(family)
    assert text_kl(bundle, model_of(family), unseen_text(bundle)) < MOST_KL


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


def test_an_interrupted_export_resumes_to_the_same_bytes(model_of, int4_of, export, monkeypatch):
    whole, calls, calibrate = int4_of("granite_moe"), [], experts.ExpertCalibration._calibrated

    def stopping(self, number, *others):
        calls.append((self._name, number))
        if len(calls) == 8 + 5:
            raise KeyboardInterrupt
        return calibrate(self, number, *others)

    monkeypatch.setattr(experts.ExpertCalibration, "_calibrated", stopping)
    with pytest.raises(KeyboardInterrupt):
        export(model_of("granite_moe"))
    with pytest.warns(ExportWarning, match="Resuming"):
        resumed = export(model_of("granite_moe"))
    assert calls[12:14] == [("text.1.out", 4), ("text.1.out", 0)]
    assert (resumed.files, resumed.fingerprint) == (whole.files, whole.fingerprint)
