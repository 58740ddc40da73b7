"""What users stored with a release opens whole, and answers as it did."""

import json
import re
from dataclasses import asdict

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.torch import load_file

from kvrelay.core.bundle import MANIFEST, BackendName, Bundle
from kvrelay.hub.bundle_cache import cached_bundle_path
from kvrelay.hub.options import ExportOptions
from kvrelay.models.pieces import Piece
from kvrelay.runner import BundleBackend, MultimodalRunner
from tests.release.cases import CASES, FOLDER, forced_logprobs

# CPUs round differently, and under int8 a last bit can move an activation by a whole step:
# between AVX2 and AVX-512, that changes these log probabilities by up to 0.05.
TOLERANCES = {"eager": 0.005, "exported": 0.005, "executorch": 0.15}
# The releases kept their KV in float16. These models are narrow and have planted outliers.
INT8_KV_TOLERANCE = 0.4


def assert_continues_as_released(runner, case, kv_dtype="float16"):
    assert runner.position == case.results["position"]
    actual = forced_logprobs(runner)
    tolerance = TOLERANCES[case.backend] if kv_dtype == "float16" else INT8_KV_TOLERANCE
    np.testing.assert_allclose(actual, case.results["logprobs"], atol=tolerance, rtol=0)


@pytest.mark.parametrize("kv_dtype", ["int8", "float16"])
@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_released_bundle_and_its_kv_file_answer_as_they_did(case, kv_dtype):
    fingerprint = Bundle.open(case.bundle).fingerprint
    assert asdict(fingerprint) == case.results["fingerprint"]
    assert fingerprint.digest == case.results["digest"]

    runner = MultimodalRunner(case.bundle, threads=1, kv_dtype=kv_dtype)
    runner.prefill(case.chat)
    assert_continues_as_released(runner, case, kv_dtype)

    runner.reset()
    runner.prefill([11] * case.results["position"])
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        assert_continues_as_released(runner, case, kv_dtype)

    runner.load_kv(case.kv_file)
    assert_continues_as_released(runner, case, kv_dtype)


def test_every_released_format_has_a_file():
    def kv_format(case):
        with safe_open(case.kv_file, "np") as file:
            return file.metadata()["format_version"]

    manifests = [json.loads((case.bundle / MANIFEST).read_text()) for case in CASES]
    assert {manifest["format_version"] for manifest in manifests} == {1, 2, 3, 4}
    assert set(map(kv_format, CASES)) == {"1", "2"}


@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_cached_bundle_is_found_where_the_release_left_it(case):
    """Exporting again could take a newer revision of the model, and so another fingerprint."""
    options = ExportOptions(BackendName(case.backend), quantization=case.quantization)
    assert cached_bundle_path(f"owner/{case.family}", options).name == case.results["cached_as"]


def test_a_backend_of_ones_own_runs_a_released_bundle():
    class Own(BundleBackend):
        def piece(self, name):
            entry = self.bundle.pieces[name]
            tensors = load_file(self.bundle.path / entry["weights"])
            return Piece.from_tensors(entry["kind"], tensors, entry["options"]).module()

    case = CASES[0]
    runner = MultimodalRunner(case.bundle, backend=Own, threads=1)
    runner.prefill(case.chat)
    assert_continues_as_released(runner, case)


def test_no_fixture_names_a_folder_of_the_machine_that_wrote_it():
    files = [p for name in {c.release for c in CASES} for p in (FOLDER / name).rglob("*.*")]
    assert any(path.suffix == ".pt2" for path in files)
    pattern = re.compile(rb"site-packages|/(\w+/){2,}\w+\.py|/tmp/")
    assert [path.name for path in files if pattern.search(path.read_bytes())] == []
