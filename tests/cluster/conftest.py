"""Real processes on a tiny SmolVLM bundle. They are shared, since a worker is slow to start."""

import json
import socket

import pytest
from typer.testing import CliRunner

from kvrelay.cli.main import app
from tests.support.cluster import PATIENT, Cluster


@pytest.fixture(scope="session")
def bundle(bundle_of):
    return bundle_of("smolvlm")


@pytest.fixture(scope="session")
def proxy():
    """A listener that the shared cluster's proxy variables name. It never answers."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener


@pytest.fixture(scope="package")
def shared_cluster(bundle, proxy, tmp_path_factory):
    url = f"http://127.0.0.1:{proxy.getsockname()[1]}"
    env = dict.fromkeys(("grpc_proxy", "https_proxy", "http_proxy"), url)
    env |= {"no_proxy": "", "no_grpc_proxy": ""}
    with Cluster(bundle.path, tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.start(gateway_flags=PATIENT, env=env)
        cluster.known = cluster.client.generate("Hello", seed=1, max_tokens=8).token_ids
        yield cluster


@pytest.fixture
def cluster(shared_cluster):
    """One worker of each role. Whatever a test sends, they must be unharmed and idle after it."""
    yield shared_cluster
    client = shared_cluster.client
    assert client.generate("Hello", seed=1, max_tokens=8).token_ids == shared_cluster.known
    shared_cluster.wait_idle()
    assert [row.state for row in client.status()] == ["ready", "ready"]


@pytest.fixture
def client(cluster):
    return cluster.client


@pytest.fixture(scope="session")
def cli():
    """Run a command with --json in this process, and return what it prints."""

    def run(*arguments, stdin=None):
        line = [*map(str, arguments), "--json"]
        result = CliRunner().invoke(app, line, input=stdin, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout)

    return run
