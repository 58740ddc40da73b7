"""The same requests twice on one cluster: undisturbed, and then while its parts fail."""

from contextlib import suppress

import psutil

from kvrelay.client import Client
from kvrelay.engine.capacity import whole_layout
from tests.chaos.faults import REQUESTS_PER_FAULT, disturb, long_lived, spacing
from tests.chaos.load import Load
from tests.chaos.report import Report
from tests.chaos.workload import LEASE_SECONDS, make_requests
from tests.support.cluster import Cluster, health, wait_until

CONCURRENCY = 8
_REQUEST_SECONDS = 900
_BETWEEN_FAULTS_TOKENS = 16


def run_chaos(bundle, folder, count, seed=0, say=print, tokens=160):
    """Run `count` requests each way, with the services' logs in `folder`.

    The answers that a fault is aimed at have about so many `tokens`.
    """
    aimed_at = (number % spacing(count) < REQUESTS_PER_FAULT for number in range(count))
    lengths = [tokens if each else _BETWEEN_FAULTS_TOKENS for each in aimed_at]
    requests = make_requests(lengths, seed, images=bundle.config.vision is not None)
    with _start(bundle, folder) as cluster:

        def connect(index):
            """Most go first to the gateway that gets harmed."""
            gateways = cluster.gateways[:: -1 if index % 4 else 1]
            target = "ipv4:" + ",".join(gateway.address for gateway in gateways)
            return Client(target, timeout=_REQUEST_SECONDS)

        say(f"{count} requests, undisturbed")
        with Load(connect, requests, CONCURRENCY, salt="calm") as load:
            calm = load.finish()
        before, leases = _resident_bytes(cluster), _leases(cluster)

        say("the same requests, with faults")
        with Load(connect, requests, CONCURRENCY, salt="disturbed") as load:
            faults = disturb(cluster, load, folder / "disk", say)
            disturbed = load.finish()
        cluster.heal()
        with suppress(AssertionError):  # the report names what is still held
            cluster.wait_idle()
            # A lease that could not be released, or whose id was lost with a gateway, runs out.
            wait_until(lambda: not _leases(cluster), timeout=LEASE_SECONDS + 5)
        blocks = sum(row.kv_blocks_in_use for row in cluster.client.status())
        leases += _leases(cluster)
        memory = {name: (before[name], now) for name, now in _resident_bytes(cluster).items()}
    return Report(requests, calm, disturbed, faults, blocks, leases, memory)


def _start(bundle, folder):
    text = bundle.config.text
    # Small enough for the undisturbed run to touch all of it, or its pages would pass for a leak.
    pool = max(text.context, 8192) * whole_layout(bundle).position_bytes
    # Small chunks make a handoff long enough to hit, and a short drain has to move its streams.
    drain = ["--drain-seconds", 0.01]
    flags = ["--kv-cache-size", pool, "--chunk-size", 32, *drain]
    flags += ["--kv-disk", folder / "disk", "--kv-disk-size", 4 * pool]
    cluster = Cluster(bundle.path, folder).start(2, 3, flags=flags, timeout=_REQUEST_SECONDS)
    try:
        second = cluster.add_gateway(*drain).wait_ready()
        wait_until(lambda: health(second.address))
    except BaseException:
        cluster.close()
        raise
    return cluster


def _leases(cluster):
    return sum(row.contexts for row in cluster.client.status())


def _resident_bytes(cluster):
    return {each.name: psutil.Process(each.pid).memory_info().rss for each in long_lived(cluster)}
