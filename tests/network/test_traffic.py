"""The scenario needs root and so is not in CI. Its traffic is, on loopback."""

import pytest

from tests.network.traffic import KEY, Traffic
from tests.support.cluster import PATIENT, Cluster


@pytest.mark.slow
def test_the_traffic_repeats_its_answers(bundle_of, tmp_path):
    with Cluster(bundle_of("smolvlm").path, tmp_path) as cluster:
        flags, env = [*PATIENT, "--http-port", 0], {"KVRELAY_API_KEYS": KEY}
        gateway = cluster.start(gateway_flags=flags, env=env, api_key=KEY).gateway
        with Traffic("127.0.0.1", gateway.port, gateway.http_port) as traffic:
            traffic.wait_until(lambda it: len(it) >= 12 and traffic.http_answers, "answers")
    assert {answer.stats.decode_worker for answer in traffic.answers} == {"decode-0"}
