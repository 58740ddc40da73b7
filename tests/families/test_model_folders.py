"""Folders as people have them: which weights are read, and what is said of other formats."""

import json

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from kvrelay.core.bundle import MANIFEST
from kvrelay.core.errors import ModelError
from kvrelay.models.checkpoints.checkpoint import PickleFile
from tests.families.variants import (
    MOST_KL,
    change_json,
    copy_with,
    export,
    files_of_at_most,
    text_kl,
    wrapped,
)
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


def as_pickles(model, shards, **options):
    """As transformers saved weights before safetensors, with both of two tied matrices."""
    state = load_reference(model).state_dict()
    (model / WEIGHTS).unlink()
    homes = {name: f"pytorch_model-{at % shards}.bin" for at, name in enumerate(state)}
    if shards == 1:
        homes = dict.fromkeys(state, "pytorch_model.bin")
    else:
        (model / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": homes}))
    for file in set(homes.values()):
        torch.save({n: t for n, t in state.items() if homes[n] == file}, model / file, **options)
    return model


@pytest.mark.parametrize(
    ("shards", "options"), [(1, {}), (3, {}), (1, {"_use_new_zipfile_serialization": False})]
)
def test_pickled_weights_give_the_same_bundle(model_of, bundle_of, tmp_path, shards, options):
    model = as_pickles(copy_with(model_of("llama"), tmp_path / "model"), shards, **options)
    assert export(model, tmp_path / "out").files == bundle_of("llama", "eager").files


class Harmful:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_no_code_in_a_pickle_is_run_and_safetensors_come_first(model_of, bundle_of, tmp_path):
    model = copy_with(model_of("llama"), tmp_path / "model")
    torch.save({"lm_head.weight": Harmful(tmp_path / "ran")}, model / "pytorch_model.bin")
    assert export(model, tmp_path / "out").fingerprint == bundle_of("llama", "eager").fingerprint
    (model / WEIGHTS).unlink()
    with pytest.raises(ModelError, match=r"pytorch_model\.bin is damaged, or holds more than"):
        export(model, tmp_path / "out")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("family", ["llama2", "smolvlm"])
def test_the_segments_of_training_wrappers_change_nothing(model_of, bundle_of, tmp_path, family):
    model = copy_with(model_of(family), tmp_path / "model")
    rewrite(model, wrapped)
    assert all("_checkpoint_wrapped" in n for n in load_file(model / WEIGHTS) if ".layers." in n)
    assert export(model, tmp_path / "out").files == bundle_of(family, "eager").files


def test_one_tensor_under_two_names_is_refused(model_of, tmp_path):
    model = copy_with(model_of("llama"), tmp_path / "model")
    extra = {"module.model.norm.weight": torch.zeros(64)}
    save_file(load_file(model / WEIGHTS) | extra, model / "both")
    (model / "both").replace(model / WEIGHTS)
    with pytest.raises(ModelError, match="two names for one tensor"):
        export(model, tmp_path / "out")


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


@pytest.mark.parametrize("name", [WEIGHTS, "config.json", "pytorch_model.bin"])
def test_one_file_of_a_model_points_at_its_folder(tmp_path, name):
    (tmp_path / name).touch()
    with pytest.raises(ModelError, match=f"give its folder, {tmp_path}$"):
        export(tmp_path / name, tmp_path / "out")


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


@pytest.mark.parametrize(
    ("backend", "size", "file"),
    [
        ("eager", 1_000, "prompt/tokenizer.json"),
        ("eager", 100_000, "text.0.out.safetensors"),
        ("exported", 20_000, r"\w+-\w+.pt2"),
        ("executorch", 40_000, "weights.bin"),
    ],
)
def test_an_export_that_cannot_write_names_the_file(bundle_of, tmp_path, backend, size, file):
    model = bundle_of("llama", backend).model
    cause = f"cannot write {tmp_path}/.out.draft/bundle/{file}: .*File too large.*make room"
    dtype = "float16" if backend == "exported" else None  # so that a program is the largest file
    with pytest.raises(OSError, match=cause), files_of_at_most(size):
        export(model, tmp_path / "out", backend, dtype=dtype)
    assert not (tmp_path / "out").exists()


def test_whoever_can_read_a_manifest_can_read_its_weights(bundle_of):
    bundle = bundle_of("llama", "eager")
    modes = {(bundle.path / name).stat().st_mode for name in bundle.files}
    assert modes == {(bundle.path / MANIFEST).stat().st_mode}


def test_a_pickle_does_not_stay_resident_as_it_is_read(tmp_path):
    path = tmp_path / "pytorch_model.bin"
    torch.save({str(each): torch.full((1 << 20,), float(each)) for each in range(12)}, path)
    file = PickleFile(path)
    assert [file.read(name, slice(None)).mean() for name in file.names] == [*range(12)]
    resident = sum(each.rss for each in psutil.Process().memory_maps() if each.path == str(path))
    assert resident < path.stat().st_size / 2
