"""What is fetched from the Hub, and what is said of a model it will not give, on a stand-in."""

import json

import huggingface_hub
import pytest

from kvrelay.core.errors import ModelError
from kvrelay.hub.files import Location
from kvrelay.hub.served_adapters import recorded_base, resolve_adapter
from kvrelay.hub.sources import refuse_experts
from tests.families.adapters import CONFIG, WEIGHTS, tuned_kl, write_adapter
from tests.families.variants import MOST_KL, change_json, export
from tests.support.hub import files_of, hub, publish

__all__ = ["hub"]
pytestmark = pytest.mark.usefixtures("hub")

LARGE = {"model.safetensors": b"large"}


def with_config(fields):
    return LARGE | {"config.json": json.dumps(fields).encode()}


@pytest.mark.parametrize(
    ("name", "revision", "cause"),
    [
        ("gated", None, "is a gated model; .*huggingface.co/owner/gated.* HF_TOKEN"),
        ("private", None, "not found; .* HF_TOKEN"),
        ("private", "v1", "not found; .* HF_TOKEN"),
        ("quantized", None, "llama-Q4.gguf is a GGUF file"),
        ("quantized", "v1", "has no revision 'v1'; give one of the branches"),
        ("quantized", "b" * 40, "has no revision 'b{40}'"),
    ],
)
def test_a_model_that_cannot_be_had_says_why(hub, tmp_path, name, revision, cause):
    publish(hub, "owner/gated", with_config({}))
    publish(hub, "owner/quantized", {"llama-Q4.gguf": b"large"})
    with pytest.raises(ModelError, match=cause):
        export(f"owner/{name}", tmp_path / "out", revision=revision)


def test_a_revision_is_a_branch_or_a_commit(hub, model_of, bundle_of, tmp_path, monkeypatch):
    publish(hub, "owner/model", with_config({}))
    commit = publish(hub, "owner/model", files_of(model_of("llama")), "refs/pr/1")
    for revision, offline in ("refs/pr/1", False), (commit, False), ("refs/pr/1", True):
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", offline)
        bundle = export("owner/model", tmp_path / "out", revision=revision)
        assert bundle.fingerprint == bundle_of("llama", "eager").fingerprint
        assert bundle.export_flags == [f"--revision={revision}"]


def test_only_what_is_needed_is_fetched_and_from_one_commit(hub, model_of, bundle_of, tmp_path):
    needed = files_of(model_of("llama3")) | {"tekken.json": b"{}"}
    others = ("consolidated.safetensors", "model.fp32.safetensors", "original/params.json", "a.py")
    publish(hub, "owner/model", needed | dict.fromkeys(others, b"large"))
    hub.after_sending = lambda: publish(hub, "owner/model", with_config({}))
    bundle = export("owner/model", tmp_path / "out")
    assert bundle.fingerprint == bundle_of("llama3", "eager").fingerprint
    assert sorted(hub.sent) == sorted(needed)


def test_weights_that_an_earlier_commit_brought_need_no_room_again(hub, model_of):
    files, names = files_of(model_of("llama")), ["model.safetensors"]
    publish(hub, "owner/model", files)
    first = Location.on_hub("owner/model", None)
    assert first.bytes_to_download(names) == len(files["model.safetensors"])
    first.weights(names)
    publish(hub, "owner/model", files | {"README.md": b"A new model card"})
    assert Location.on_hub("owner/model", None).bytes_to_download(names) == 0


QWEN4 = ("qwen4", "qwen4_text", "qwen4_moe", "qwen4_exp")


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"model_type": "qwen3", "num_experts": 128}, r"\(num_experts=128\).*'qwen3' as a dense"),
        ({"n_routed_experts": 256}, "n_routed_experts=256"),
        ({"model_type": "gemma4_unified_text", "enable_moe_block": True}, "enable_moe_block"),
        *(({"model_type": name}, "hyper-connections.* indexer") for name in QWEN4),
        ({"text_config": {"enable_moe_block": True}}, "text_config.enable_moe_block=True"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantized .*'hqq'.* unquantized"),
        ({"text_config": {"quantization_config": {"quant_method": "hqq"}}}, "text_config.*'hqq'"),
        ({"quantization_config": {"load_in_4bit": True}}, "quantized already .*load_in_4bit"),
        ({"quantization": {"group_size": 64, "bits": 4}}, "quantization=4 bits"),
    ],
)
def test_experts_and_quantized_weights_are_refused_from_the_config(hub, tmp_path, config, cause):
    publish(hub, "owner/model", with_config({"model_type": "llama"} | config))
    with pytest.raises(ModelError, match=f"^owner/model is .*{cause}"):
        export("owner/model", tmp_path / "out")
    assert hub.sent == ["config.json"]


def test_quantization_may_be_told_beside_the_config(hub, tmp_path):
    files = {"hf_quant_config.json": b'{"quantization": {"quant_algo": "FP8"}}'}
    publish(hub, "owner/model", with_config({"model_type": "llama"}) | files)
    with pytest.raises(ModelError, match=r"hf_quant_config\.json says 'FP8'"):
        export("owner/model", tmp_path / "out")


def test_dense_models_of_families_with_experts_pass():
    gemma = {"enable_moe_block": False, "num_experts": None}
    for config in {"num_local_experts": 0, "num_experts_per_tok": 2}, {"text_config": gemma}:
        assert refuse_experts("dense", config) is None


@pytest.fixture
def adapter(model_of, tmp_path):
    folder = tmp_path / "adapter"
    tuned = write_adapter(model_of("llama"), folder)
    change_json(folder / CONFIG, {"base_model_name_or_path": "owner/base", "revision": "old"})
    return folder, tuned


def test_an_adapter_and_its_base_each_have_their_revision(hub, model_of, adapter, tmp_path):
    folder, tuned = adapter
    publish(hub, "owner/base", files_of(model_of("llama")), "old")
    publish(hub, "owner/lora", files_of(folder) | {"adapter_model.bin": b"large"}, "v2")
    assert tuned_kl(export("owner/lora", tmp_path / "out", revision="v2"), tuned) < MOST_KL["eager"]
    assert "adapter_model.bin" not in hub.sent


def test_an_adapter_beside_its_base_is_fetched_without_that_base(hub, bundle_of, adapter):
    publish(hub, "owner/lora", files_of(adapter[0]) | LARGE)
    assert recorded_base("owner/lora") == "owner/base" and hub.sent == [CONFIG]
    sources = "owner/lora", str(adapter[0])
    fetched, local = (resolve_adapter("a", each, bundle_of("llama", "eager")) for each in sources)
    assert fetched.digest == local.digest and hub.sent == [CONFIG, WEIGHTS]


def test_an_adapter_on_a_quantized_base_is_served_on_the_original(hub, model_of, adapter, tmp_path):
    folder, tuned = adapter
    quantized = {"quantization_config": {"quant_method": "bitsandbytes"}}
    publish(hub, "owner/base", with_config(quantized), "old")
    publish(hub, "owner/lora", files_of(folder))
    cause = "owner/base is quantized .* --base MODEL$"
    with pytest.raises(ModelError, match=cause):
        export("owner/lora", tmp_path / "out")
    assert sorted(hub.sent) == [CONFIG, "config.json"]
    publish(hub, "owner/original", files_of(model_of("llama")))
    bundle = export("owner/lora", tmp_path / "out", base="owner/original")
    assert tuned_kl(bundle, tuned) < MOST_KL["eager"]
    assert bundle.export_flags == ["--base=owner/original"]


def test_a_repository_with_weights_and_an_adapter_is_ambiguous(hub, model_of, adapter, tmp_path):
    publish(hub, "owner/both", files_of(adapter[0]) | files_of(model_of("llama")))
    with pytest.raises(ModelError, match=r"ambiguous.*hf download owner/both .*--base owner/both$"):
        export("owner/both", tmp_path / "out")
    assert not {WEIGHTS, "model.safetensors"} & set(hub.sent)
    bundle = export("owner/both", tmp_path / "out", base="owner/both")
    assert tuned_kl(bundle, adapter[1]) < MOST_KL["eager"]
