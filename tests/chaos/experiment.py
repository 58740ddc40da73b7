"""The same requests twice on one cluster: undisturbed, and then while workers fail."""

from contextlib import suppress

import psutil

from tests.chaos.faults import disturb, long_lived
from tests.chaos.load import Load
from tests.chaos.report import Report
from tests.chaos.workload import make_requests
from tests.support.cluster import Cluster

CONCURRENCY = 8
_REQUEST_SECONDS = 900


def run_chaos(bundle, folder, count, seed=0, say=print):
    """Run `count` requests each way, with the services' logs in `folder`."""
    requests = make_requests(count, seed, images=bundle.config.vision is not None)
    with _start(bundle, folder) as cluster:
        say(f"{count} requests, undisturbed")
        with Load(cluster.client, requests, CONCURRENCY, salt="calm") as load:
            calm = load.finish()
        before = _resident_bytes(cluster)

        say("the same requests, with faults")
        with Load(cluster.client, requests, CONCURRENCY, salt="disturbed") as load:
            faults = disturb(cluster, load, say)
            disturbed = load.finish()
        cluster.heal()
        with suppress(AssertionError):  # the report names what is still held
            cluster.wait_idle()
        blocks = sum(row.kv_blocks_in_use for row in cluster.client.status())
        memory = {name: (before[name], now) for name, now in _resident_bytes(cluster).items()}
    return Report(requests, calm, disturbed, faults, blocks, memory)


def _start(bundle, folder):
    text = bundle.config.text
    # Small enough for the undisturbed run to touch all of it, or its pages would pass for a leak.
    pool = max(2 * text.context, 8192) * text.kv_bytes_per_position
    # Small chunks make a handoff long enough to hit, and a short drain has to move its streams.
    flags = ["--kv-cache-size", pool, "--chunk-size", 16, "--drain-seconds", 0.01]
    return Cluster(bundle.path, folder).start(2, 3, flags=flags, timeout=_REQUEST_SECONDS)


def _resident_bytes(cluster):
    return {each.name: psutil.Process(each.pid).memory_info().rss for each in long_lived(cluster)}
