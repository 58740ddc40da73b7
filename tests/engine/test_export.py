"""Export is reproducible and atomic, and a damaged bundle is never loaded."""

import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from kvrelay.core.bundle import MANIFEST, BackendName, Bundle
from kvrelay.core.errors import BundleError, ModelError
from kvrelay.core.job import Job, Prompt
from kvrelay.engine.engine import Engine
from kvrelay.export.exporter import export_bundle
from kvrelay.export.quantization import FloatScheme, Int8Scheme
from kvrelay.export.xnnpack import lowered_program
from kvrelay.hub.options import DType, ExportOptions
from kvrelay.models.pieces import Affine, Piece

EAGER = ExportOptions(BackendName.EAGER)


@pytest.fixture
def copy(bundle_of, tmp_path):
    return shutil.copytree(bundle_of("llama").path, tmp_path / "copy")


def test_another_export_of_a_copied_model_is_identical(model_of, bundle_of, tmp_path):
    source = shutil.copytree(model_of("llama"), tmp_path / "elsewhere")
    again = export_bundle(str(source), tmp_path / "out")
    assert again.fingerprint == bundle_of("llama").fingerprint
    assert again.files == bundle_of("llama").files
    assert again.fingerprint.weights != bundle_of("llama", seed=1).fingerprint.weights


def test_a_moved_bundle_needs_neither_its_source_nor_the_cache(model_of, tmp_path, monkeypatch):
    source = shutil.copytree(model_of("llama"), tmp_path / "source")
    bundle, job = export_bundle(str(source), tmp_path / "out"), Job(Prompt((5, 6)), max_tokens=9)
    expected = list(Engine.load(bundle).generate(job))
    shutil.rmtree(source)
    monkeypatch.setenv("KVRELAY_CACHE", str(tmp_path / "empty"))
    moved = Bundle.open(bundle.path.rename(tmp_path / "moved"))
    assert list(Engine.load(moved).generate(job)) == expected


def test_a_config_with_a_bom_and_crlf_is_the_same_model(model_of, bundle_of, tmp_path):
    source = shutil.copytree(model_of("llama"), tmp_path / "source")
    for config in source.glob("*config.json"):
        config.write_bytes(b"\xef\xbb\xbf" + config.read_bytes().replace(b"\n", b"\r\n"))
    bundle = export_bundle(str(source), tmp_path / "out", EAGER)
    assert bundle.fingerprint == bundle_of("llama", "eager").fingerprint


def test_an_interrupted_export_leaves_the_earlier_bundle_whole(model_of, copy):
    def interrupt(piece, done, *_):
        if done == 2:
            raise KeyboardInterrupt

    before = Bundle.open(copy)
    with pytest.raises(KeyboardInterrupt):
        export_bundle(str(model_of("llama")), copy, EAGER, progress=interrupt)
    assert Bundle.open(copy) == before
    before.verify()
    assert {path.name for path in copy.parent.iterdir() if path.is_dir()} == {"copy", ".copy.draft"}


def test_two_exports_at_once_give_one_whole_bundle(model_of, tmp_path):
    models = [str(model_of("llama", seed)) for seed in (0, 1)]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda model: export_bundle(model, tmp_path / "out", EAGER), models))
    bundle = Bundle.open(tmp_path / "out")
    bundle.verify()
    assert bundle.model in models


def test_a_folder_of_other_files_is_not_replaced(model_of, tmp_path):
    (tmp_path / "thesis.txt").write_text("mine")
    with pytest.raises(ModelError, match="is not a bundle"):
        export_bundle(str(model_of("llama")), tmp_path, EAGER)
    assert (tmp_path / "thesis.txt").read_text() == "mine"


def test_a_layer_with_the_wrong_weights_fails_the_export(model_of, tmp_path):
    class OneWrong(Int8Scheme):
        def tensors(self, piece):
            right = super().tensors(piece)
            return right | ({"up.weight": right["gate.weight"]} if "gate" in piece.linears else {})

    with pytest.raises(ModelError, match=r"text\.0\.out differs"):
        export_bundle(str(model_of("llama")), tmp_path / "out", scheme=OneWrong())
    assert not (tmp_path / "out").exists()


def test_the_scheme_that_the_exporter_is_given_decides_the_bundle(model_of, bundle_of, tmp_path):
    scheme = FloatScheme(DType.BFLOAT16)
    bundle = export_bundle(str(model_of("llama")), tmp_path / "out", EAGER, scheme=scheme)
    assert (
        load_file(bundle.path / "text.head.safetensors")["project.weight"].dtype == torch.bfloat16
    )
    usual = bundle_of("llama", "eager").fingerprint
    assert bundle.fingerprint == replace(usual, quantization="bfloat16:v1")


@pytest.mark.parametrize(
    ("backend", "scheme"), [("eager", Int8Scheme()), ("executorch", FloatScheme(DType.FLOAT32))]
)
def test_a_scheme_that_the_backend_cannot_run_is_refused(model_of, tmp_path, backend, scheme):
    options = ExportOptions(BackendName(backend))
    with pytest.raises(ModelError, match=f"{backend} backend cannot run {scheme.name}"):
        export_bundle(str(model_of("llama")), tmp_path / "out", options, scheme=scheme)


def test_a_program_is_lowered_once_for_each_shape_and_scheme(tmp_path, monkeypatch):
    lowered = []

    def lower(piece, scheme, folder):
        time.sleep(0.05)  # long enough for the other threads to come asking
        lowered.append((len(piece.linears["project"].weight), scheme.name))

    def program(rows, name):
        piece = Piece("projection", {"project": Affine(torch.randn(rows, 8))})
        return lowered_program(piece, Int8Scheme(name))

    monkeypatch.setenv("KVRELAY_CACHE", str(tmp_path))
    monkeypatch.setattr("kvrelay.export.lowering.lower", lower)
    kinds = [(4, "one"), (4, "other"), (6, "one")]
    with ThreadPoolExecutor(9) as pool:
        folders = list(pool.map(lambda kind: program(*kind), kinds * 3))
    assert sorted(lowered) == kinds
    assert len(set(folders)) == 3


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("weights.bin", lambda data: data[:-1], "bytes, not"),
        ("weights.bin", lambda data: data[:-1] + bytes([data[-1] ^ 1]), "checksum"),
        ("tables.safetensors", None, "is missing"),
        (MANIFEST, lambda data: data[:200], "no readable"),
        (MANIFEST, lambda data: data.replace(b'"kv": 2', b'"kv": 1'), "checksum"),
        (MANIFEST, lambda data: json.dumps({"format_version": 99}).encode(), "format 99"),
    ],
)
def test_a_damaged_bundle_is_refused_with_the_command_that_mends_it(copy, name, damage, cause):
    if damage:
        (copy / name).write_bytes(damage((copy / name).read_bytes()))
    else:
        (copy / name).unlink()
    with pytest.raises(BundleError, match=f"{cause}.*kvrelay export .* --out {copy}"):
        Engine.load(Bundle.open(copy))
