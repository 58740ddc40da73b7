"""What users stored with a release opens whole, and a model exported again is the same model."""

import json
import re
from dataclasses import asdict

import numpy as np
import pytest
from safetensors.torch import load_file

from kvrelay.core.bundle import MANIFEST, Bundle
from kvrelay.export.bundle_cache import cached_bundle_path
from kvrelay.models.pieces import Piece
from kvrelay.runner import BundleBackend, MultimodalRunner
from tests.release.cases import CASES, CORRECTED, forced_logprobs, results_of

STORED = [case for case in CASES if case.stored]
# These models' shapes are their own, so each would be lowered for this one test.
EXPORTS = [pytest.param(c, marks=[pytest.mark.slow] * (c.backend != "eager")) for c in CASES]
# CPUs round differently, and under int8 a last bit can move an activation by a whole step:
# between AVX2 and AVX-512, that changes these log probabilities by up to 0.05.
TOLERANCES = {"eager": 0.005, "exported": 0.005, "executorch": 0.15}


def assert_continues_as_released(runner, release, case):
    released = results_of(release)[str(case)]
    assert runner.position == released["position"]
    actual, tolerance = forced_logprobs(runner), TOLERANCES[case.backend]
    np.testing.assert_allclose(actual, released["logprobs"], atol=tolerance, rtol=0)


def assert_released_fingerprint(bundle, release, case):
    released = results_of(release)[str(case)]
    assert asdict(bundle.fingerprint) == released["fingerprint"]
    assert bundle.fingerprint.digest == released["digest"]


@pytest.mark.parametrize("case", STORED, ids=str)
def test_a_released_bundle_gives_what_it_gave(release, case):
    path = release / "bundles" / str(case)
    assert_released_fingerprint(Bundle.open(path), release, case)
    runner = MultimodalRunner(path, threads=1)
    runner.prefill(case.chat(release))
    assert_continues_as_released(runner, release, case)


@pytest.mark.parametrize("case", STORED, ids=str)
def test_a_released_kv_file_continues_as_it_did(release, case):
    runner = MultimodalRunner(release / "bundles" / str(case), threads=1)
    runner.load_kv(release / "kv" / f"{case}.safetensors")
    assert_continues_as_released(runner, release, case)


@pytest.mark.parametrize("case", STORED, ids=str)
def test_the_tolerance_tells_one_prompt_from_another(release, case):
    runner = MultimodalRunner(release / "bundles" / str(case), threads=1)
    runner.prefill([11] * results_of(release)[str(case)]["position"])
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        assert_continues_as_released(runner, release, case)


@pytest.mark.parametrize("case", EXPORTS, ids=str)
def test_a_new_export_can_join_a_released_cluster(release, case, tmp_path):
    """Hosts export by themselves, so one fingerprint must go on meaning the same KV."""
    bundle = case.export_as_released(release, tmp_path / "bundle")
    assert_released_fingerprint(bundle, release, case)
    runner = MultimodalRunner(bundle.path, threads=1)
    runner.prefill(case.chat(release))
    assert_continues_as_released(runner, release, case)
    if case.stored:
        runner.load_kv(release / "kv" / f"{case}.safetensors")
        assert_continues_as_released(runner, release, case)


@pytest.mark.parametrize("case", [c for c in EXPORTS if c.values[0].family == "mllama"], ids=str)
def test_only_a_corrected_export_has_another_fingerprint_and_format(release, case, tmp_path):
    """Its KV differs, and a release that would compute it in the old way must not open it."""
    bundle = case.export(release, tmp_path / "bundle")
    corrected = (release.name, str(case)) in CORRECTED
    released = results_of(release)[str(case)]["fingerprint"]
    changed = [name for name, ours in asdict(bundle.fingerprint).items() if ours != released[name]]
    assert changed == ["weights"] * corrected
    assert not corrected or json.loads((bundle.path / MANIFEST).read_text())["format_version"] == 2


@pytest.mark.parametrize("case", STORED, ids=str)
def test_a_manifest_is_written_as_the_release_wrote_it(release, case, tmp_path):
    """An old process may find a new export in a cache that the two share."""
    path = release / "bundles" / str(case)
    Bundle(**vars(Bundle.open(path)) | {"path": tmp_path}).write_manifest()
    assert json.loads((tmp_path / MANIFEST).read_text()) == json.loads(
        (path / MANIFEST).read_text()
    )


@pytest.mark.parametrize("backend", TOLERANCES)
def test_each_backend_names_its_weights_as_it_did(release, bundle_of, backend):
    released = results_of(release)[f"llama3-{backend}"]["fingerprint"]
    ours = bundle_of("llama3", backend).fingerprint
    assert (ours.backend, ours.quantization) == (released["backend"], released["quantization"])


@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_cached_bundle_is_found_where_the_release_left_it(release, case):
    """Exporting again could take a newer revision of the model, and so another fingerprint."""
    found = cached_bundle_path(f"owner/{case.family}", case.options)
    assert found.name == results_of(release)[str(case)]["cached_as"]


def test_an_eager_bundle_lists_its_weights_for_a_backend_of_ones_own(release, tmp_path):
    case = CASES[0]
    old, new = Bundle.open(release / "bundles" / str(case)), case.export(release, tmp_path / "new")
    assert new.pieces == old.pieces
    for entry in old.pieces.values():
        theirs, ours = (load_file(bundle.path / entry["weights"]) for bundle in (old, new))
        assert ours.keys() == theirs.keys()
        for name, tensor in theirs.items():
            np.testing.assert_allclose(ours[name], tensor, atol=1e-5)


def test_a_backend_of_ones_own_runs_a_released_bundle(release):
    class Own(BundleBackend):
        def piece(self, name):
            entry = self.bundle.pieces[name]
            tensors = load_file(self.bundle.path / entry["weights"])
            return Piece.from_tensors(entry["kind"], tensors, entry["options"]).module()

    case = CASES[0]
    runner = MultimodalRunner(release / "bundles" / str(case), backend=Own, threads=1)
    runner.prefill(case.chat(release))
    assert_continues_as_released(runner, release, case)


def test_no_fixture_names_a_folder_of_the_machine_that_wrote_it(release):
    files = [path for path in release.rglob("*") if path.is_file()]
    assert any(path.suffix == ".pt2" for path in files)
    pattern = re.compile(rb"site-packages|/(\w+/){2,}\w+\.py|/tmp/")
    assert [path.name for path in files if pattern.search(path.read_bytes())] == []
