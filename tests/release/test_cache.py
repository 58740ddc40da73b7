"""A bundle that a release left in the cache is used, unless today's export would correct it."""

import json
import shutil
from dataclasses import replace

import pytest

from kvrelay.core.bundle import Bundle
from kvrelay.core.errors import MismatchError, ModelError
from kvrelay.core.prompt_settings import PromptSettings
from kvrelay.hub import bundle_cache, cache_entries
from kvrelay.hub.bundle_cache import (
    READER_VERSION,
    cached_bundle_path,
    resolve_bundle,
    why_outdated,
)
from kvrelay.hub.cache_entries import remove
from kvrelay.hub.options import ExportOptions
from kvrelay.runner import TextLLMRunner
from tests.release.cases import CASES, LATEST
from tests.support.tiny_tokenizers import LLAMA3_SPLIT

MODEL = "owner/model"
# Of the latest release's bundles. All those of the one before have no reader_version.
CORRECTED = {"phi3": "LongRoPE", "gemma4": "BOS", "qwen3_5": "model card"}


@pytest.fixture(autouse=True)
def exports(bundle_of, tmp_path, monkeypatch):
    """Where bundles were exported to. Each is a new tiny Llama."""
    paths, new = [], bundle_of("llama", seed=1).path

    def export(model, path, options):
        paths.append(shutil.copytree(new, path))

    monkeypatch.setenv("KVRELAY_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(bundle_cache, "_export_in_another_process", export)
    return paths


def cache(source):
    return Bundle.open(shutil.copytree(source, cached_bundle_path(MODEL, ExportOptions())))


@pytest.fixture
def llama():
    return cache(LATEST / "bundles" / "llama-executorch")


@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_cached_bundle_is_exported_again_only_if_that_corrects_it(exports, caplog, case):
    old = cache(case.bundle)
    reason = CORRECTED.get(case.family) if old.reader_version else "sampling defaults"
    if old.reader_version and old.config.vision and case.backend == "executorch":
        reason = "each type of CPU"
    first, second = resolve_bundle(MODEL, None), resolve_bundle(MODEL, None)
    if reason:
        assert exports == [first.path] and first.reader_version == READER_VERSION
        assert caplog.text.count(reason) == 1 and str(old.path) in caplog.text
    else:
        assert first == old and not exports and not caplog.text
    assert second == first and resolve_bundle(str(old.path), None) == old


def test_a_kv_file_leads_to_the_old_folder_which_can_be_removed(exports):
    case = next(case for case in CASES if case.family == "phi3")
    old = cache(case.bundle)
    with pytest.raises(MismatchError, match=f"saved with the bundle {old.path}; give that folder"):
        TextLLMRunner(MODEL, threads=1).load_kv(case.kv_file)
    assert TextLLMRunner(old.path, threads=1).load_kv(case.kv_file) == case.results["position"]

    entries = {str(entry.state): entry for entry in cache_entries.bundles()}
    assert (entries["outdated"].path, entries["ready"].path) == (old.path, *exports)
    assert remove(entries["outdated"])
    assert [resolve_bundle(MODEL, None).path] == exports


def test_if_the_model_is_out_of_reach_the_error_names_the_old_folder(monkeypatch):
    def fail(*_):
        raise ModelError("it cannot be downloaded")

    old = cache(CASES[2].bundle)
    monkeypatch.setattr(bundle_cache, "_export_in_another_process", fail)
    with pytest.raises(ModelError, match=f"cannot be downloaded.* give {old.path} as the model"):
        resolve_bundle(MODEL, None)


def test_a_llama_whose_template_ends_answers_with_another_token_is_outdated(llama):
    settings = PromptSettings.read(llama.prompt_folder)
    template = "{% for m in messages %}{{ m.content }}<|endoftext|>{% endfor %}"
    replace(settings, chat=replace(settings.chat, template=template)).write(llama.prompt_folder)
    assert "ends an answer" in why_outdated(llama)
    assert not why_outdated(replace(llama, export_flags=['--metadata={"get_eos_ids": [2]}']))


def test_a_llama_whose_source_says_more_is_outdated(llama, tmp_path):
    llama = replace(llama, model=str(tmp_path))
    (tmp_path / "config.json").write_text('{"eos_token_id": 2}')
    assert not why_outdated(llama)
    (tmp_path / "config.json").write_text('{"eos_token_id": [2, 0]}')
    assert "ends an answer" in why_outdated(llama)
    (tmp_path / "model.safetensors").touch()
    (tmp_path / "adapter_config.json").write_text("{}")
    assert "left out the adapter" in why_outdated(llama)


@pytest.mark.parametrize("reader_version", [1, 2])
def test_a_decoder_whose_source_is_an_embedder_is_outdated(llama, tmp_path, reader_version):
    llama = replace(llama, model=str(tmp_path), reader_version=reader_version)
    (tmp_path / "config.json").write_text("{}")
    assert not why_outdated(llama)
    (tmp_path / "modules.json").write_text("[]")
    assert "embeds or reranks" in why_outdated(llama)


def test_a_llama_with_tekkens_tokens_and_llama_3s_pattern_is_outdated(llama):
    fields = {
        "model": {"vocab": {"Ā": 1000, "ā": 1001, "a": 1097}},
        "pre_tokenizer": {"pretokenizers": [{"pattern": {"Regex": LLAMA3_SPLIT}}]},
    }
    (llama.prompt_folder / "tokenizer.json").write_text(json.dumps(fields))
    assert "pattern" in why_outdated(llama)
