"""int4 bundles of the tiny models: how close they are, and that they repeat and resume."""

import os
import signal
import subprocess
import sys

import pytest
import torch

from benchmarks.logits import prompt_logits
from kvrelay.backends.loading import load_backend
from kvrelay.backends.packed import PackedWeights
from kvrelay.core.bundle import Bundle
from kvrelay.core.cache_layout import KVDType
from kvrelay.core.errors import ModelError
from kvrelay.core.job import Prompt
from kvrelay.engine.engine import Engine
from kvrelay.engine.settings import EngineSettings
from kvrelay.export import gptq
from kvrelay.export.exporter import export_bundle
from kvrelay.export.int4.activations import CalibrationActivations
from kvrelay.export.int4.writer import Int4Writer
from kvrelay.export.source import open_source
from kvrelay.hub.bundle_cache import resolve_bundle
from kvrelay.hub.drafts import Draft
from kvrelay.hub.options import Corpus, ExportOptions, ExportWarning
from kvrelay.kernels.program import Workspace
from kvrelay.kernels.threads import run_in_turn
from kvrelay.models.decoder_parts import text_piece_names
from kvrelay.prompt.prompter import Prompter
from tests.families.variants import IDS, chat_kl, text_kl
from tests.support.lowering import on_executorch
from tests.support.tiny_decoders import DECODERS, TOWERS
from tests.support.tiny_models import VISION_FAMILIES

TEXT_FAMILIES = on_executorch(["llama", *DECODERS])
# Random weights have nothing to spare, so these models lose far more than real ones.
MOST_KL = 0.15


@pytest.fixture
def export(model_of, calibration_of, tmp_path):
    def export(family="llama", text=0, seed=0, out=tmp_path / "out", stop_at=None):
        def progress(name, *_):
            if name == stop_at:
                raise KeyboardInterrupt

        options = ExportOptions(quantization="int4", calibration=calibration_of(text))
        return export_bundle(str(model_of(family, seed)), out, options, progress=progress)

    return export


@pytest.fixture
def calibrated(monkeypatch):
    """The names of the pieces that have been calibrated, and not restored."""
    names, calibrate = [], Int4Writer._calibrated
    monkeypatch.setattr(
        Int4Writer,
        "_calibrated",
        lambda self, name, *others: names.append(name) or calibrate(self, name, *others),
    )
    return names


def unseen_text(bundle):
    return (
        Prompter.from_bundle(bundle).prompt(Corpus.read(None).text[20_000:22_000]).token_ids[:500]
    )


@pytest.mark.parametrize("family", TEXT_FAMILIES)
def test_a_family_stays_close_to_transformers(model_of, int4_of, family):
    bundle = int4_of(family)
    assert text_kl(bundle, model_of(family), unseen_text(bundle)) < MOST_KL


@pytest.mark.parametrize("family", on_executorch([*VISION_FAMILIES, *TOWERS]))
def test_what_only_images_reach_stays_int8(model_of, int4_of, family):
    bundle = int4_of(family)
    weights = PackedWeights(bundle.path, Workspace(run_in_turn, 1))
    packed = {
        name
        for name, entry in bundle.pieces.items()
        for key, tensor in (weights.tensors(entry) if "tensors" in entry else {}).items()
        if key.endswith(".bits") and tensor[:-1].eq(4).any()  # the last panel may be padding
    }
    assert packed == set(text_piece_names(bundle.config.text)) < set(bundle.pieces)
    assert chat_kl(bundle, model_of(family)) < MOST_KL


@pytest.mark.parametrize("family", ["llama", "gemma4"])
def test_calibration_beats_rounding_alone(model_of, int4_of, export, monkeypatch, family):
    bundle = int4_of(family)
    monkeypatch.setattr(gptq, "_damped", lambda moments, tokens: torch.eye(len(moments)))
    ids = unseen_text(bundle)
    good, plain = (text_kl(each, model_of(family), ids) for each in (bundle, export(family)))
    assert good < 0.6 * plain


@pytest.mark.parametrize("family", [*TEXT_FAMILIES, *on_executorch(["mllama"])])
def test_calibration_sees_the_very_rows_that_the_engine_computes(model_of, int4_of, family):
    bundle, windows = int4_of(family), [IDS, IDS[5:70]]
    backend, parts = load_backend(bundle, 1), open_source(str(model_of(family)), ExportOptions())
    parts = dict(parts.parts())
    stream = CalibrationActivations(bundle.config.text, windows, parts, backend.parallel_for)
    *layers, head = (name for name in parts if name in text_piece_names(bundle.config.text))
    for name in layers:
        stream.advance(backend.piece(name))
    ((inputs, firsts),) = stream.batches()
    engine = Engine.load(bundle, EngineSettings(kv_dtype=KVDType.FLOAT16))  # as calibration keeps
    expected = torch.cat([prompt_logits(engine, Prompt(window)) for window in windows])
    assert torch.equal(backend.piece(head)(*inputs)[0], expected)
    assert firsts == [0, len(IDS)]


def test_a_bundle_takes_only_the_quantization_that_it_has(int4_of):
    path = str(int4_of("llama").path)
    assert resolve_bundle(path, None, ExportOptions(quantization="int4")) == int4_of("llama")
    with pytest.raises(ModelError, match="is a bundle already, so --quantization cannot apply"):
        resolve_bundle(path, None, ExportOptions(quantization="int8"))
    with pytest.raises(ModelError, match=r"DIR --max-seq-length=64 --quantization=int4$"):
        resolve_bundle(path, None, ExportOptions(max_seq_length=64))


def test_an_interrupted_export_resumes_to_the_same_bytes(export, int4_of, calibrated, tmp_path):
    whole = int4_of("gemma4")
    with pytest.raises(KeyboardInterrupt):
        export("gemma4", stop_at="text.3.out")
    weights = Draft(tmp_path / "out").bundle / "weights.bin"
    os.truncate(weights, weights.stat().st_size - 1)
    calibrated.clear()
    with pytest.warns(ExportWarning, match="Resuming an interrupted export: 3 of"):
        resumed = export("gemma4")
    assert (resumed.files, resumed.fingerprint) == (whole.files, whole.fingerprint)
    assert set(whole.pieces) - set(calibrated) == {"text.0.in", "text.0.out", "text.1.out"}
    assert [path.name for path in tmp_path.iterdir() if path.is_dir()] == ["out"]


@pytest.mark.parametrize("other", [{"text": 1}, {"seed": 1}], ids=["text", "weights"])
def test_what_other_inputs_left_is_not_resumed(export, int4_of, other):
    with pytest.raises(KeyboardInterrupt):
        export(stop_at="text.head", **other)
    assert export().files == int4_of("llama").files


KILLED = """
import os, signal, sys
from pathlib import Path
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
from kvrelay.export.exporter import ExportOptions, export_bundle
export_bundle(
    sys.argv[1], Path(sys.argv[2]), ExportOptions(quantization="int4"),
    progress=lambda name, *_: name == "text.2.out" and os.kill(os.getpid(), signal.SIGKILL),
)
"""


@pytest.mark.slow
def test_killed_on_one_core_and_resumed_on_all_it_is_the_same(model_of, exported, tmp_path):
    model, out = str(model_of("gemma4_moe")), tmp_path / "out"
    killed = subprocess.run([sys.executable, "-c", KILLED, model, out], check=False)
    assert killed.returncode == -signal.SIGKILL
    command = [sys.executable, "-m", "kvrelay.cli", "export", model, "--quantization", "int4"]
    resumed = subprocess.run([*command, "--out", out], check=True, capture_output=True, text=True)
    assert "Resuming" in resumed.stderr
    assert Bundle.open(out).files == exported(model, quantization="int4").files
