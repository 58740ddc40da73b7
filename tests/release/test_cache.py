"""A bundle that a release left in the cache is used, with a warning if it may be misread."""

import json
import shutil

import pytest

from kvrelay.core.bundle import Bundle
from kvrelay.export import resolving
from kvrelay.export.bundle_cache import cached_bundle_path
from kvrelay.export.exporter import export_bundle
from kvrelay.export.misread import READER_VERSION
from kvrelay.export.options import ExportOptions
from kvrelay.export.resolving import resolve_bundle
from tests.release.cases import FOLDER

RELEASE = FOLDER / "ec6b133"
EAGER = ExportOptions("eager")


@pytest.fixture(autouse=True)
def exports(tmp_path, monkeypatch, model_of):
    """Where bundles were exported to. Each is a tiny Llama 2, which is of a kind once misread."""
    paths = []

    def export(model, path, options):
        paths.append(path)
        export_bundle(str(model_of("llama2")), path, EAGER)

    monkeypatch.setenv("KVRELAY_CACHE", str(tmp_path))
    monkeypatch.setattr(resolving, "_export_in_another_process", export)
    return paths


def cache(name):
    path = cached_bundle_path("owner/model", ExportOptions())
    return Bundle.open(shutil.copytree(RELEASE / "bundles" / f"{name}-executorch", path))


def without_digits(bundle):
    """As the release stored SmolLM2's tokenizer. The size stays, since the manifest has it."""
    file = bundle.prompt_folder / "tokenizer.json"
    fields = json.loads(file.read_bytes())
    assert fields["pre_tokenizer"]["pretokenizers"].pop(0)["type"] == "Digits"
    file.write_text(json.dumps(fields).ljust(file.stat().st_size))
    return bundle


@pytest.mark.parametrize("name", ["llama3", "smolvlm"])
def test_a_bundle_that_was_read_rightly_is_kept_without_a_word(exports, caplog, name):
    assert cache(name) == resolve_bundle("owner/model", None)
    assert exports == [] and not caplog.text


@pytest.mark.parametrize("name", ["smolvlm", "llava", "mllama"])
def test_another_is_kept_too_and_the_warning_ends_once_it_is_followed(exports, caplog, name):
    old = without_digits(cache(name)) if name == "smolvlm" else cache(name)
    assert resolve_bundle("owner/model", None) == old
    assert exports == [] and f"remove {old.path}" in caplog.text

    shutil.rmtree(old.path)
    caplog.clear()
    assert resolve_bundle("owner/model", None).reader_version == READER_VERSION
    assert exports == [old.path] and "misread" not in caplog.text
