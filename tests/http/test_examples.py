"""The examples in the API's pages of docs/, run as written but for the ports."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support import pictures

ROOT = Path(__file__).parents[2]
NAMES = "api.md", "client.md", "openai.md", "responses.md", "anthropic.md", "contexts.md"
NAMES += ("receipts.md",)
PAGES = "".join((ROOT / "docs" / name).read_text() for name in NAMES)
BLOCKS = re.findall(r"^```(\w+)\n(.*?)^```", PAGES, re.S | re.M)
PYTHON = [code for language, code in BLOCKS if language == "python"]
SHELL = [code for _, code in BLOCKS if re.search(r"\b(curl|grpcurl) ", code)]


@pytest.fixture
def localized(cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (tmp_path / "cat.jpg").write_bytes(pictures.encoded(pictures.quadrants(), "JPEG"))

    def localize(code):
        assert "127.0.0.1:" in code, "an example must name its server"
        code = code.replace("127.0.0.1:50051", cluster.gateway.address)
        return code.replace("127.0.0.1:8000", f"127.0.0.1:{cluster.gateway.http_port}")

    return localize


@pytest.mark.parametrize("code", PYTHON, ids=range(len(PYTHON)))
def test_python(code, localized, capsys):
    exec(compile(localized(code), "example", "exec"), {"__name__": "__main__"})
    assert capsys.readouterr().out


@pytest.mark.parametrize("code", SHELL, ids=range(len(SHELL)))
def test_shell(code, localized):
    program = "grpcurl" if "grpcurl" in code else "curl"
    if not shutil.which(program):
        pytest.skip(f"{program} is not installed")
    command = ["bash", "-euo", "pipefail", "-c", localized(code)]
    output = subprocess.check_output(command, text=True)
    assert re.search("finish_?reason|InferenceService", output, re.IGNORECASE), output
