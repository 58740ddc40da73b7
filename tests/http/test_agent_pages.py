"""The examples in docs/anthropic.md and docs/client.md, run as written but for the ports."""

import re
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize("page", ["anthropic.md", "client.md"])
def test_python(page, cluster, capsys, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    blocks = re.findall(r"^```python\n(.*?)^```", (DOCS / page).read_text(), re.S | re.M)
    code = "\n".join(blocks).replace("127.0.0.1:50051", cluster.gateway.address)
    exec(code.replace("127.0.0.1:8000", f"127.0.0.1:{cluster.gateway.http_port}"), {})
    assert len(capsys.readouterr().out.splitlines()) >= len(blocks) > 0
