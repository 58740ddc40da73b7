"""What is fetched from the Hub, and what is said of a model it will not give, on a stand-in."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import huggingface_hub
import pytest

from kvrelay.core.errors import ModelError
from kvrelay.hub.served_adapters import recorded_base, resolve_adapter
from kvrelay.hub.sources import refuse_experts
from tests.families.adapters import CONFIG, WEIGHTS, tuned_kl, write_adapter
from tests.families.variants import MOST_KL, change_json, export

LARGE = {"model.safetensors": b"large"}


class Hub(BaseHTTPRequestHandler):
    """As the real one, it lists a gated model's files to anyone, and refuses only their content."""

    def do_GET(self):
        owner, name, *rest = urlsplit(self.path).path.removeprefix("/api/models")[1:].split("/")
        action, revision, *file = map(unquote, rest or ["revision", "main"])
        revisions = self.server.models.get(f"{owner}/{name}")
        if revisions is None:
            return self.reply(401, code="RepoNotFound")
        if revision not in revisions:
            return self.reply(404, code="RevisionNotFound")
        commit, files = revisions[revision]
        if action == "tree":
            tree = [{"type": "file", "path": f, "size": len(files[f]), "oid": f} for f in files]
            return self.reply(200, json.dumps(tree).encode())
        if action == "revision":
            return self.reply(200, json.dumps({"id": f"{owner}/{name}", "sha": commit}).encode())
        if name == "gated":
            return self.reply(401, code="GatedRepo")
        if self.command == "GET":
            self.server.sent.append(file[0])
            self.server.after_sending()
        return self.reply(200, files[file[0]], commit=commit)

    do_HEAD = do_GET

    def reply(self, status, body=b"{}", code="", commit=""):
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.models, server.sent, server.after_sending = {}, [], lambda: None
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        address, constants = f"http://127.0.0.1:{server.server_port}", huggingface_hub.constants
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield server
        server.shutdown()


def publish(hub, model, files, branch="main"):
    commit = hashlib.sha1(repr(files).encode()).hexdigest()
    hub.models.setdefault(model, {}).update(dict.fromkeys((branch, commit), (commit, files)))
    return commit


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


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
