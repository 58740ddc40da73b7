"""A bundle's Hub id works wherever its folder would, and none of its author's code is run."""

import subprocess
import sys
from pathlib import Path

import huggingface_hub
import pytest

from kvrelay.cli.commands.serve import _base_of
from kvrelay.cli.options.models import ModelSpec
from kvrelay.core.bundle import MANIFEST, PACKED_WEIGHTS, PROMPT_FOLDER, TABLES, BackendName
from kvrelay.core.errors import BundleError, ModelError
from kvrelay.hub.bundle_cache import resolve_bundle, resolve_draft_model
from kvrelay.hub.options import ExportOptions
from kvrelay.hub.served_adapters import resolve_adapter
from kvrelay.runner import Chat, Embedder, GenerationConfig, Message, TextLLMRunner
from tests.encoders.conftest import encoder_of
from tests.families.adapters import CONFIG, write_adapter
from tests.families.variants import change_json, export
from tests.hub.forgery import answer_of, as_downloaded, forge_file, forged_manifest
from tests.release.cases import FOLDER
from tests.support.cluster import PATIENT, Cluster, hold_port
from tests.support.hub import TOKEN, files_of, hub, publish

__all__ = ["encoder_of", "hub"]

ID = "owner/bundle"
EXTRAS = {"README.md": b"# A model", ".gitattributes": b"*.bin filter=lfs", "run.py": b"1 / 0"}


@pytest.fixture
def llama(hub, bundle_of):
    publish(hub, ID, files_of(bundle_of("llama").path) | EXTRAS)
    return bundle_of("llama")


def test_it_answers_as_its_folder_does_from_one_download_and_offline(hub, llama, monkeypatch):
    expected = answer_of(llama.path)
    assert answer_of(ID) == expected
    bundle = resolve_bundle(ID, None)
    assert sorted(hub.sent) == sorted([MANIFEST, *llama.files])
    assert bundle.path.is_relative_to(huggingface_hub.constants.HF_HUB_CACHE)
    assert (bundle.name, bundle.serving_fingerprint) == (ID, llama.serving_fingerprint)

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    hub.models.clear()
    assert answer_of(ID) == expected


def test_a_revision_chooses_the_bundle_and_one_commit_gives_all_its_files(hub, llama, bundle_of):
    other = bundle_of("llama", seed=1)
    commit = publish(hub, ID, files_of(other.path), "v2")
    hub.after_sending = lambda: publish(hub, ID, files_of(llama.path), "v2")
    for revision, expected in ("v2", other), (commit, other), (None, llama):
        bundle = resolve_bundle(ID, None, ExportOptions(revision=revision))
        bundle.verify()
        assert bundle.fingerprint == expected.fingerprint
    with pytest.raises(ModelError, match="has no revision 'v3'"):
        resolve_bundle(ID, None, ExportOptions(revision="v3"))


def test_a_private_one_needs_a_token(hub, llama, monkeypatch):
    hub.private.add(ID)
    with pytest.raises(ModelError, match=r"not found; .* HF_TOKEN"):
        resolve_bundle(ID, None)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert resolve_bundle(ID, None).fingerprint == llama.fingerprint


def test_a_gateway_fetches_no_weights_and_a_worker_offline_says_so(hub, llama, monkeypatch):
    resolve_bundle(ID, None, only=PROMPT_FOLDER)
    assert sorted(hub.sent) == [MANIFEST, "prompt/settings.json", "prompt/tokenizer.json"]
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ModelError, match=f"cannot download .*{ID}.* can be reached"):
        resolve_bundle(ID, None)


def test_a_downloaded_one_starts_offline_after_its_branch_moves(hub, llama, bundle_of, monkeypatch):
    def offline_after(files):
        publish(hub, ID, files)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        resolve_bundle(ID, None, only=PROMPT_FOLDER)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
        return resolve_bundle(ID, None)

    first = resolve_bundle(ID, None).path
    assert offline_after(files_of(llama.path) | {"README.md": b"New words"}).path == first
    with pytest.raises(ModelError, match=f"a different bundle .* --revision {first.name}"):
        offline_after(files_of(bundle_of("llama", seed=1).path))
    assert resolve_bundle(ID, None, ExportOptions(revision=first.name)).path == first


@pytest.mark.parametrize(
    ("backend", "options", "cause"),
    [
        (None, {"quantization": "int4"}, "--quantization cannot apply"),
        (None, {"max_seq_length": 64}, "--max-seq-length cannot apply"),
        (None, {"kernels": "xnnpack"}, "--kernels cannot apply"),
        (BackendName.EAGER, {}, "is for the executorch backend"),
    ],
)
def test_flags_that_contradict_it_are_refused_before_its_weights(
    hub, llama, backend, options, cause
):
    with pytest.raises(ModelError, match=f"{ID} .*{cause}.* kvrelay export MODEL --out DIR"):
        resolve_bundle(ID, backend, ExportOptions(**options))
    assert hub.sent == [MANIFEST]
    assert resolve_bundle(ID, BackendName.EXECUTORCH, ExportOptions(quantization="int8"))


def test_a_file_that_was_not_uploaded_is_named(hub, llama):
    files = files_of(llama.path)
    del files[PACKED_WEIGHTS]
    publish(hub, ID, files)
    with pytest.raises(BundleError, match=f"{ID} is damaged: weights.bin is missing.* its author"):
        resolve_bundle(ID, None)


@pytest.mark.slow
def test_it_drafts_and_is_an_adapters_base_but_takes_no_merge(llama, model_of, tmp_path):
    assert resolve_draft_model(ID, llama, True) == resolve_bundle(ID, None).path
    write_adapter(model_of("llama"), adapter := tmp_path / "adapter")
    served = (resolve_adapter("a", str(adapter), it) for it in (llama, resolve_bundle(ID, None)))
    assert len({each.digest for each in served}) == 1

    specs = [ModelSpec(None, source, None) for source in (str(tmp_path), ID)]
    for named in llama.model, ID:
        change_json(adapter / CONFIG, {"base_model_name_or_path": named})
        assert _base_of("a", str(adapter), specs) is specs[1]
    for model in adapter, ID:
        with pytest.raises(ModelError, match=f"{ID} is a bundle already.* --adapter"):
            export(model, tmp_path / "out")


@pytest.mark.slow
def test_an_embedder_comes_from_the_hub_too(hub, encoder_of, exported):
    bundle = exported(encoder_of("mpnet"))
    publish(hub, ID, files_of(bundle.path))
    ours, theirs = (Embedder(it, 1).embed(["Hello"]).vectors for it in (bundle.path, ID))
    assert ours.tobytes() == theirs.tobytes()


@pytest.mark.parametrize(
    ("backend", "change", "cause"),
    [
        ("eager", {"program": "tables.safetensors"}, ".pt2 programs could run any code"),
        ("executorch", {"program": "weights.bin", "weights": "rewrites.safetensors"}, "no descr"),
    ],
)
def test_programs_that_need_trust_are_refused_unfetched(
    hub, bundle_of, tmp_path, backend, change, cause
):
    folder = as_downloaded(bundle_of("llama", backend), tmp_path / "author")
    with forged_manifest(folder) as manifest:
        manifest["pieces"]["text.head"] |= change
    publish(hub, ID, files_of(folder))
    with pytest.raises(BundleError, match=f"{cause}.*hf download {ID} --revision .* --local-dir"):
        resolve_bundle(ID, None)
    assert hub.sent == [MANIFEST]


def test_the_refusal_follows_the_folder_to_a_worker_and_through_a_link(hub, tmp_path):
    publish(hub, ID, files_of(FOLDER / "ec6b133" / "bundles" / "llama3-exported"))
    (link := tmp_path / "link").symlink_to(snapshot := huggingface_hub.snapshot_download(ID))
    for model in ID, snapshot, str(link):
        with pytest.raises(BundleError, match="is not run from the Hub"):
            resolve_bundle(model, None)
    trusted = huggingface_hub.snapshot_download(ID, local_dir=tmp_path / "trusted")
    assert resolve_bundle(trusted, None).backend is BackendName.EXPORTED


@pytest.mark.slow
def test_a_tower_runs_on_programs_that_were_built_here(bundle_of, tmp_path):
    bundle = bundle_of("smolvlm")
    folder = as_downloaded(bundle, tmp_path)
    for name in filter(lambda name: name.endswith(".pte"), bundle.files):
        forge_file(folder, name, b"not a program")
    assert answer_of(folder, with_picture=True) == answer_of(bundle.path, with_picture=True)

    data = (folder / "vision.0.up.ptd").read_bytes()
    start = int.from_bytes(data[32:40], "little")
    changed = (data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :] for at in (0, 33, 99, start - 1))
    for forged in *changed, data[:-1], data + b"\0":
        forge_file(folder, "vision.0.up.ptd", forged)
        with pytest.raises(BundleError, match=r"vision\.0\.up\.ptd is not laid out as its"):
            answer_of(folder)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"kind": "../../layer"}, "no kind of piece"),
        ({"options": {"activation": "__import__('os')"}}, "cannot have the option"),
        ({"shapes": {'a"];b["c.weight': [8, 8]}}, "cannot be called"),
        ({"shapes": {"project.weight": [4096, 65536]}}, "must be from 1 to"),
    ],
)
def test_a_description_is_checked_before_it_is_lowered(bundle_of, tmp_path, change, cause):
    folder = as_downloaded(bundle_of("smolvlm"), tmp_path)
    with forged_manifest(folder) as manifest:
        manifest["pieces"]["vision.in"]["matmuls"]["project"]["description"] |= change
    with pytest.raises(BundleError, match=cause):
        answer_of(folder)


@pytest.mark.slow
def test_what_hf_uploads_is_served_split_under_its_id(hub, bundle_of, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    hf, bundle = Path(sys.executable).with_name("hf"), bundle_of("llama")
    subprocess.run([hf, "upload", ID, bundle.path, ".", "--private"], check=True)
    commit, files = hub.models[ID]["main"]
    assert ID in hub.private and files.keys() > bundle.files.keys()
    publish(hub, ID, {"README.md": b"moved on"})
    pinned = "--revision", commit
    with Cluster(ID, tmp_path) as cluster:
        with hold_port() as absent:
            worker = f"--decode=127.0.0.1:{absent.getsockname()[1]}"
            gateway = cluster.add_gateway(*pinned, worker).wait_ready()
        assert not {PACKED_WEIGHTS, TABLES} & set(hub.sent)
        gateway.close()
        cluster.gateways.clear()
        cluster.start(flags=pinned, gateway_flags=(*pinned, *PATIENT))
        answer = cluster.client.generate("Hello", model=ID, temperature=0, max_tokens=4)
    expected = TextLLMRunner(bundle.path).generate(
        Chat((Message("user", ("Hello",)),)), GenerationConfig(temperature=0, max_new_tokens=4)
    )
    assert list(answer.token_ids) == list(expected.token_ids)
    assert hub.sent.count(PACKED_WEIGHTS) == 1


def test_a_cache_that_hides_where_it_came_from_does_not_make_it_trusted(hub, tmp_path):
    publish(hub, ID, files_of(FOLDER / "ec6b133" / "bundles" / "llama3-exported"))
    repository = Path(huggingface_hub.snapshot_download(ID)).parents[1]
    repository.symlink_to(repository.rename(tmp_path / "on-a-larger-disk"))
    with pytest.raises(ModelError, match=r"would be trusted.* models--owner--bundle"):
        resolve_bundle(ID, None)


def test_an_adapters_base_is_found_past_a_model_that_cannot_be_fetched(llama, model_of, tmp_path):
    """Such as one that is served offline from the bundle cache."""
    write_adapter(model_of("llama"), adapter := tmp_path / "adapter")
    change_json(adapter / CONFIG, {"base_model_name_or_path": llama.model})
    specs = [ModelSpec(None, source, None) for source in ("owner/absent", str(llama.path))]
    assert _base_of("a", str(adapter), specs) is specs[1]
