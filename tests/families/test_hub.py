"""What is said of a model that the Hub will not give, against a stand-in for the Hub."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest

from kvrelay.core.errors import ModelError
from tests.families.variants import export

COMMIT = "a" * 40
FILES = {"gated": ["config.json", "model.safetensors"], "quantized": ["llama-Q4.gguf"]}


class Hub(BaseHTTPRequestHandler):
    """As the real one, it lists a gated model's files to anyone, and refuses only their content."""

    def do_GET(self):
        name = self.path.partition("owner/")[2].partition("/")[0].partition("?")[0]
        if name not in FILES:
            self.reply(401, {}, "RepoNotFound")
        elif "/resolve/" in self.path:
            self.reply(401, {}, "GatedRepo")
        elif "/tree/" in self.path:
            self.reply(200, [{"type": "file", "path": f, "size": 2, "oid": f} for f in FILES[name]])
        else:
            siblings = [{"rfilename": file} for file in FILES[name]]
            self.reply(200, {"id": f"owner/{name}", "sha": COMMIT, "siblings": siblings})

    do_HEAD = do_GET

    def reply(self, status, body, code=None):
        self.send_response(status)
        if code:
            self.send_header("X-Error-Code", code)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        address, constants = f"http://127.0.0.1:{server.server_port}", huggingface_hub.constants
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield
        server.shutdown()


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("gated", "is a gated model; .*huggingface.co/owner/gated.* HF_TOKEN"),
        ("private", "not found; .* HF_TOKEN"),
        ("quantized", "llama-Q4.gguf is a GGUF file"),
    ],
)
def test_a_model_that_cannot_be_had_says_why(tmp_path, name, cause):
    with pytest.raises(ModelError, match=cause):
        export(f"owner/{name}", tmp_path / "out")
