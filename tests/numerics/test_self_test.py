"""An engine names its arithmetic truthfully, whatever goes wrong with it."""

import json
import shutil
from dataclasses import replace

import pytest

from kvrelay.backends.base import ROUNDING
from kvrelay.core.bundle import Bundle
from kvrelay.core.errors import BundleError
from kvrelay.engine import self_test
from kvrelay.engine.engine import Engine
from kvrelay.hub.bundle_cache import why_outdated
from kvrelay.kernels import cpu, rows
from tests.support.cpus import IS_X86, run_on


def test_by_default_numerics_name_no_cpu_and_no_library(bundle_of):
    bundle = bundle_of("smolvlm")
    expected = f"kernels-{ROUNDING} weights-{bundle.stored_weights} kv-int8"
    assert Engine.load(bundle).arithmetic[:2] == (expected, "")
    assert bundle.stored_weights != bundle_of("llama").stored_weights
    assert cpu.host_type() in Engine.load(bundle_of("llama", "eager")).numerics


def test_a_kernel_that_is_wrong_in_its_last_bits_is_found(bundle_of, monkeypatch, caplog):
    bundle, (first, *others) = bundle_of("llama"), rows.ACTIVATIONS["gelu"]
    monkeypatch.setitem(rows.ACTIVATIONS, "gelu", (first * (1 + 2**-23), *others))
    monkeypatch.setattr(self_test, "answer", self_test.answer.__wrapped__)
    one, another = (Engine.load(bundle).arithmetic for _ in range(2))
    assert "other bits from matmul, with" in one.failure and one.failure in caplog.text
    assert one.numerics != another.numerics


def with_matmul_changed(bundle, folder, change):
    bundle = Bundle.open(shutil.copytree(bundle.path, folder / "bundle"))
    change(bundle.pieces["vision.0"]["matmuls"])
    bundle.write_manifest()
    return Bundle.open(bundle.path)


def test_a_tower_whose_products_are_not_exact_names_the_cpu(bundle_of, tmp_path, caplog):
    bundle = with_matmul_changed(
        bundle_of("smolvlm"), tmp_path, lambda it: it["up"].update(answer="other")
    )
    assert cpu.host_type() in Engine.load(bundle).numerics
    assert "vision.0.up.ptd is not exact" in caplog.text


def test_a_tower_with_a_program_in_the_wrong_place_is_damaged(bundle_of, tmp_path):
    bundle = with_matmul_changed(
        bundle_of("smolvlm"), tmp_path, lambda it: it.update(up=it["next"], next=it["up"])
    )
    with pytest.raises(BundleError, match="do not fit together"):
        Engine.load(bundle)


def test_only_a_cached_bundle_with_an_older_tower_is_exported_again(bundle_of):
    def why(*bundle):
        return why_outdated(replace(bundle_of(*bundle), reader_version=3))

    assert "each type of CPU" in why("smolvlm")
    assert not (why("llama") or why("smolvlm", "eager") or why_outdated(bundle_of("smolvlm")))


@pytest.mark.emulated
@pytest.mark.skipif(not IS_X86, reason="it compiles for x86")
def test_a_cpu_without_fma_has_known_answers_of_its_own(scratch, tmp_path):
    (cases := tmp_path / "cases.json").write_text("{}")
    found = json.loads(run_on("unfused", scratch, "tests.numerics.digests", str(cases)))
    assert found["known answers"] == {name: it[1] for name, it in self_test.KNOWN_ANSWERS.items()}
