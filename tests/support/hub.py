"""A stand-in for the Hugging Face Hub on loopback, which the real client and `hf` talk to."""

import base64
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import huggingface_hub
import pytest

TOKEN = "hf_of_the_stand_in"


class Hub(BaseHTTPRequestHandler):
    """As the real one, it lists a gated model's files to anyone, and refuses only their content."""

    def do_GET(self):
        owner, name, *rest = urlsplit(self.path).path.removeprefix("/api/models")[1:].split("/")
        action, revision, *parts = map(unquote, rest or ["revision", "main"])
        model, file = f"{owner}/{name}", "/".join(parts)
        revisions = self.server.models.get(model)
        is_hidden = model in self.server.private and not self.has_token
        if revisions is None or is_hidden:
            return self.reply(401, code="RepoNotFound")
        if revision not in revisions:
            return self.reply(404, code="RevisionNotFound")
        commit, files = revisions[revision]
        if action == "tree":
            sizes = ({"path": f, "size": len(it), "oid": etag(it)} for f, it in files.items())
            return self.reply(200, [each | {"type": "file"} for each in sizes])
        if action == "revision":
            return self.reply(200, {"id": model, "sha": commit})
        if name == "gated":
            return self.reply(401, code="GatedRepo")
        if self.command == "GET":
            self.server.sent.append(file)
            self.server.after_sending()
        return self.reply(200, files[file], commit=commit)

    do_HEAD = do_GET

    def do_POST(self):
        """An upload. Every file is asked for inline, so Xet and LFS play no part."""
        body = self.rfile.read(int(self.headers["Content-Length"]))
        path = urlsplit(self.path).path
        if not self.has_token:
            return self.reply(401)
        if path == "/api/repos/create":
            asked = json.loads(body)
            model = f"{asked['organization']}/{asked['name']}"
            if asked.get("private") or asked.get("visibility") == "private":
                self.server.private.add(model)
            publish(self.server, model, {".gitattributes": b"*.bin filter=lfs"})
            return self.reply(200, {"url": f"{self.server.url}/{model}"})
        owner, name, action, branch = path.removeprefix("/api/models/").split("/")
        if action == "preupload":
            inline = {"uploadMode": "regular", "shouldIgnore": False}
            return self.reply(200, {"files": [it | inline for it in json.loads(body)["files"]]})
        added = (it["value"] for it in map(json.loads, body.splitlines()) if it["key"] == "file")
        model, files = f"{owner}/{name}", {f["path"]: base64.b64decode(f["content"]) for f in added}
        commit = publish(self.server, model, self.server.models[model][branch][1] | files, branch)
        url = f"{self.server.url}/{model}/commit/{commit}"
        return self.reply(200, {"commitUrl": url, "commitOid": commit})

    @property
    def has_token(self):
        return self.headers["Authorization"] == f"Bearer {TOKEN}"

    def reply(self, status, body=b"{}", code="", commit=""):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", etag(body))
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """This process and its children use the stand-in, a cache of their own and no saved token."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.models, server.private = {}, set()
        server.sent, server.after_sending = [], lambda: None
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        server.url, constants = f"http://127.0.0.1:{server.server_port}", huggingface_hub.constants
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
        for name in "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_HUB_OFFLINE", "HF_HUB_CACHE":
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("HF_HOME", str(tmp_path))
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        for name in "XET", "TELEMETRY", "UPDATE_CHECK":
            monkeypatch.setenv(f"HF_HUB_DISABLE_{name}", "1")
        yield server
        server.shutdown()


def etag(data):
    return hashlib.sha1(data).hexdigest()


def publish(hub, model, files, branch="main"):
    commit = etag(repr({name: etag(data) for name, data in files.items()}).encode())
    hub.models.setdefault(model, {}).update(dict.fromkeys((branch, commit), (commit, files)))
    return commit


def files_of(folder):
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
