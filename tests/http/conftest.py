"""One real cluster on a tiny SmolVLM, with both APIs open."""

import pytest

from tests.support.cluster import PATIENT, Cluster
from tests.support.openai_sdk import open_sdk


@pytest.fixture(scope="package")
def both_apis(bundle_of, tmp_path_factory):
    with Cluster(bundle_of("smolvlm").path, tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.start(gateway_flags=[*PATIENT, "--http-port", 0])
        cluster.known = cluster.client.generate("Hello", seed=1, max_tokens=4).token_ids
        yield cluster


@pytest.fixture
def cluster(both_apis):
    """Whatever a test sends, the cluster must be unharmed and idle after it."""
    yield both_apis
    assert both_apis.client.generate("Hello", seed=1, max_tokens=4).token_ids == both_apis.known
    both_apis.wait_idle()


@pytest.fixture
def sdk(cluster):
    with open_sdk(cluster.gateway) as sdk:
        yield sdk
