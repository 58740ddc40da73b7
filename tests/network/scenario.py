"""The Compose file's services on separate hosts, behind HAProxy and found through dnsmasq.

It needs root, so its name keeps pytest from collecting it. Run it with `make test-network`.
"""

import time
from contextlib import suppress

import httpx
import pytest

from kvrelay.client import Client, UnavailableError
from tests.deploy.containers import HAPROXY_CONFIG, compose_container
from tests.network.lan import Lan
from tests.network.traffic import KEY, Traffic
from tests.support.cluster import KVRELAY, PATIENCE, wait_until

WORKERS = {"prefill-0", "prefill-1", "decode-0", "decode-1"}


class Site:
    """The hosts, by name."""

    def __init__(self, bundle, folder):
        self.lan = Lan(folder)
        self.hosts = {}
        self._bundle = bundle
        self._began = time.monotonic()
        wait_until(lambda: "read " in self.lan.log("dnsmasq"), "dnsmasq")

    def add(self, *names):
        for name in names:
            role = name.partition("-")[0]
            container = compose_container(role)
            env = {key: value for key, value in container.env.items() if "KVRELAY_" in key}
            env = {key: value for key, value in env.items() if not key.endswith("_FILE")}
            env |= {"KVRELAY_CLUSTER_SECRET": "s" * 16, "KVRELAY_API_KEYS": KEY}
            env |= {"KVRELAY_MODEL": str(self._bundle.path), "KVRELAY_NAME": name}
            self.hosts[name] = self.lan.start(name, [*KVRELAY, *container.args], env)
            self.lan.publish(role, self.hosts[name])

    def gateways_see(self, state, *names):
        wanted = {(self.hosts[name].ip, state) for name in names}
        return all(wanted <= self._rows(gateway) for gateway in ("gateway-0", "gateway-1"))

    def say(self, text):
        print(f"\n{time.monotonic() - self._began:5.0f} s  {text}", end="", flush=True)

    def _rows(self, gateway):
        address = f"{self.hosts[gateway].ip}:50051"
        with suppress(UnavailableError), Client(address, timeout=PATIENCE, api_key=KEY) as client:
            return {(row.address.partition(":")[0], row.state) for row in client.status()}
        return set()


@pytest.fixture
def site(bundle_of, tmp_path, monkeypatch):
    monkeypatch.setenv("no_grpc_proxy", "10.0.0.0/8")
    print(f"\nthe logs are in {tmp_path}", end="")
    return Site(bundle_of("smolvlm"), tmp_path)


def test_traffic_goes_on_through_a_scale_up_and_partitions(site):
    balancer = start(site)
    with Traffic(balancer.ip) as traffic:
        traffic.wait_until(lambda _: spread_over_both_gateways(site), "both gateways to get calls")
        scale_up(site, traffic)
        partition(site, traffic, "decode-0", "prefill-0")
        partition_between_workers(site, traffic, "decode-1", "prefill-1")
    moved = sum(answer.stats.migrations > 0 for answer in traffic.answers)
    site.say(
        f"{len(traffic.answers)} gRPC answers ({moved} moved) and "
        f"{traffic.http_answers} HTTP answers, all unchanged"
    )
    lose_a_gateway(site, balancer)


def start(site):
    # First, so that it has to find gateways whose name did not exist when it started.
    balancer = site.lan.start("haproxy", ["haproxy", "-db", "-f", HAPROXY_CONFIG])
    site.add("gateway-0", "gateway-1", "prefill-0", "decode-0")
    wait_until(lambda: site.gateways_see("ready", "prefill-0", "decode-0"), "the workers")
    wait_until(lambda: health(balancer) == 200, "HAProxy to find a gateway")
    wait_until(lambda: answers_grpc(balancer), "HAProxy to pass gRPC on")
    site.say("two gateways and two workers are up")
    return balancer


def scale_up(site, traffic):
    site.add("prefill-1", "decode-1")
    traffic.wait_until(lambda answers: used(answers) == WORKERS, "the new workers to be used")
    site.say("scaled up to four workers")


def partition(site, traffic, *names):
    """The workers stay in DNS, and keep running."""
    for name in names:
        site.hosts[name].unplug()
    site.say(f"unplugged {' and '.join(names)}")
    traffic.wait_until(any_moved, "an answer to move")
    traffic.wait_until(lambda _: site.gateways_see("down", *names), "the loss to be noticed")
    traffic.wait_until(lambda answers: len(answers) >= 20, "answers during the partition")
    site.say("served without them")

    for name in names:
        site.hosts[name].plug_in()
    traffic.wait_until(lambda answers: used(answers) == WORKERS, "the workers to be used again")
    site.say("plugged in, and in use again")


def partition_between_workers(site, traffic, decode, prefill):
    """To the gateways both look healthy, and only the handoff fails."""
    for name in (decode, prefill):
        site.hosts[name].isolate()
    site.say(f"cut {decode} off from {prefill}")
    traffic.wait_until(any_moved, "a prompt to move")
    traffic.wait_until(lambda answers: len(answers) >= 20, "answers during the partition")
    site.say("served around the cut")

    for name in (decode, prefill):
        site.hosts[name].isolate(False)
    traffic.wait_until(
        lambda answers: any(used([answer]) == {decode, prefill} for answer in answers),
        "the two to work together again",
    )
    site.say("joined, and working together again")


def lose_a_gateway(site, balancer):
    """It stays in DNS, so HAProxy has to find out for itself."""
    process = site.hosts["gateway-0"].process
    process.terminate()
    assert process.wait(PATIENCE) == 0
    with Traffic(balancer.ip) as traffic:
        traffic.wait_until(lambda answers: len(answers) >= 10, "answers from one gateway")
    site.say("served with one gateway gone")


def used(answers):
    return {name for a in answers for name in (a.stats.prefill_worker, a.stats.decode_worker)}


def any_moved(answers):
    return any(answer.stats.migrations for answer in answers)


def spread_over_both_gateways(site):
    lines = [line for line in site.lan.log("haproxy").splitlines() if "/Generate" in line]
    return len({word for line in lines for word in line.split() if "_gateways/" in word}) == 2


def health(balancer):
    with suppress(httpx.TransportError):
        return httpx.get(f"http://{balancer.ip}:8000/health", trust_env=False).status_code
    return None


def answers_grpc(balancer):
    with (
        suppress(UnavailableError),
        Client(f"{balancer.ip}:50051", timeout=PATIENCE, api_key=KEY) as client,
    ):
        return bool(client.model_info())
    return False
