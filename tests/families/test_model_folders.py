"""Folders as people have them: which weights are read, and what is said of other formats."""

import json
import os
import resource
import subprocess
import sys
from contextlib import contextmanager

import pytest
from safetensors.torch import load_file, save_file

from kvrelay.core.bundle import MANIFEST
from kvrelay.core.errors import ModelError
from tests.families.variants import MOST_KL, change_json, copy_with, export, text_kl
from tests.support.reference import load_reference

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"


def rewrite(model, change):
    """`change` gives each tensor's new name, or None to leave it out."""
    tensors = {change(name): t.clone() for name, t in load_file(model / WEIGHTS).items()}
    tensors.pop(None, None)
    save_file(tensors, model / WEIGHTS)


def test_one_file_beside_an_index_of_missing_shards_is_read(model_of, bundle_of, tmp_path):
    model = copy_with(model_of("llama"), tmp_path / "model")
    (model / INDEX).write_text(json.dumps({"weight_map": {"lm_head.weight": "gone.safetensors"}}))
    assert export(model, tmp_path / "out").fingerprint == bundle_of("llama", "eager").fingerprint


@pytest.mark.parametrize("name", [WEIGHTS, "tuned.safetensors"])
def test_old_shards_give_way_to_the_file_that_transformers_loads(model_of, tmp_path, name):
    model = copy_with(model_of("llama3"), tmp_path / "model")
    save_file(load_reference(model_of("llama3", 1)).state_dict(), model / name, {"format": "pt"})
    if name != WEIGHTS:
        change_json(model / "config.json", {"transformers_weights": name})
    bundle = export(model, tmp_path / "out")
    assert text_kl(bundle, model) < MOST_KL["eager"] < text_kl(bundle, model_of("llama3"))


def test_tied_weights_may_be_stored_as_the_head(model_of, tmp_path):
    model = copy_with(model_of("llama"), tmp_path / "model")
    rewrite(model, lambda name: name.replace("model.embed_tokens", "lm_head"))
    assert text_kl(export(model, tmp_path / "out"), model_of("llama")) < MOST_KL["eager"]


@pytest.mark.parametrize("dropped", ["lm_head", "embed_tokens"])
@pytest.mark.parametrize("key", ["tie_word_embeddings", "text_config.tie_word_embeddings"])
def test_a_vision_model_may_be_tied_too(model_of, tmp_path, key, dropped):
    model = copy_with(model_of("llava"), tmp_path / "model", {key: True})
    rewrite(model, lambda name: None if dropped in name else name)
    assert text_kl(export(model, tmp_path / "out"), model) < MOST_KL["eager"]


@pytest.mark.parametrize("dropped", ["lm_head", "embed_tokens"])
@pytest.mark.parametrize("family", ["llama2", "smolvlm", "llava", "mllama"])
def test_an_untied_model_needs_both_matrices(model_of, tmp_path, family, dropped):
    model = copy_with(model_of(family), tmp_path / "model")
    rewrite(model, lambda name: None if dropped in name else name)
    with pytest.raises(ModelError, match=f"has no .*{dropped}.weight"):
        export(model, tmp_path / "out")


@pytest.mark.parametrize("given", ["file", "folder", "folder with no config"])
@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("llama-Q4_K_M.gguf", "is a GGUF file.* give the Hugging Face model"),
        ("LLAMA.GGUF", "is a GGUF file"),
        ("pytorch_model.bin", "is a pickle.* save_pretrained"),
        ("pytorch_model-00001-of-00002.bin", "is a pickle"),
        ("adapter_model.safetensors", "is a PEFT adapter's weights; .* adapter_config.json"),
        ("model.onnx", "is an ONNX model"),
    ],
)
def test_another_format_is_named_with_the_way_out(model_of, tmp_path, given, name, cause):
    model = copy_with(model_of("llama"), tmp_path / "model")
    (model / WEIGHTS).rename(model / name)
    if given == "folder with no config":
        (model / "config.json").unlink()
    with pytest.raises(ModelError, match=f"{name} {cause}"):
        export(model / name if given == "file" else model, tmp_path / "out")


@pytest.mark.parametrize("name", [WEIGHTS, "config.json"])
def test_one_file_of_a_model_points_at_its_folder(model_of, tmp_path, name):
    with pytest.raises(ModelError, match=f"give its folder, {model_of('llama')}$"):
        export(model_of("llama") / name, tmp_path / "out")


@pytest.mark.parametrize("name", [WEIGHTS, "config.json"])
def test_a_missing_file_is_named(model_of, tmp_path, name):
    model = copy_with(model_of("llama"), tmp_path / "model")
    (model / name).unlink()
    with pytest.raises(ModelError, match=f"has no {name}; give a Hugging Face model"):
        export(model, tmp_path / "out")


def test_code_that_a_model_brings_is_never_run(model_of, bundle_of, tmp_path):
    auto_map = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    model = copy_with(model_of("llama"), tmp_path / "model", {"auto_map": auto_map})
    (model / "own.py").write_text("raise SystemExit('the code of the model was run')")
    assert export(model, tmp_path / "out").fingerprint == bundle_of("llama", "eager").fingerprint


@contextmanager
def files_of_at_most(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize(
    ("backend", "size", "file"),
    [
        ("eager", 1_000, "prompt/tokenizer.json"),
        ("eager", 100_000, "text.0.out.safetensors"),
        ("exported", 20_000, r"\w+-\w+.pt2"),
        ("executorch", 40_000, "text.0.out.ptd"),
    ],
)
def test_an_export_that_cannot_write_names_the_file(bundle_of, tmp_path, backend, size, file):
    model = bundle_of("llama", backend).model
    cause = f"cannot write {tmp_path}/.out.draft/{file}: .*File too large.*make room"
    dtype = "float16" if backend == "exported" else None  # so that a program is the largest file
    with pytest.raises(OSError, match=cause), files_of_at_most(size):
        export(model, tmp_path / "out", backend, dtype=dtype)
    assert [path.name for path in tmp_path.iterdir() if path.is_dir()] == []


@pytest.mark.slow
def test_a_kernel_that_cannot_be_cached_names_the_folder(model_of, tmp_path):
    command = [sys.executable, "-m", "kvrelay.cli", "export", model_of("llama"), "--out", "out"]
    env = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "numba"), "PYTHONDONTWRITEBYTECODE": "1"}
    with files_of_at_most(10_000):
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.stderr.startswith(f"kvrelay: cannot write {tmp_path}/numba/")


def test_whoever_can_read_a_manifest_can_read_its_weights(bundle_of):
    bundle = bundle_of("llama", "eager")
    modes = {(bundle.path / name).stat().st_mode for name in bundle.files}
    assert modes == {(bundle.path / MANIFEST).stat().st_mode}
