"""The two means of keeping costly work away from others: child processes and lanes."""

import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import wait
from functools import partial

import psutil
import pytest

from kvrelay.core.children import BoundError, Children
from kvrelay.core.errors import OverloadedError
from kvrelay.core.lanes import Lanes
from tests.support.cluster import PATIENCE, wait_until


@pytest.fixture
def children():
    return Children(200 << 20, [])


def test_a_child_is_kept_and_passes_on_what_its_work_raises(children):
    pid = children.call(5, os.getpid)
    with pytest.raises(ValueError, match="invalid literal"):
        children.call(5, int, "x")
    assert children.call(5, os.getpid) == pid != os.getpid()


@pytest.mark.parametrize(
    ("work", "cause"),
    [
        (partial(sum, range(10**12)), "more than the limit of 0.3 s"),
        (partial(bytearray, 300 << 20), f"limit of {200 << 20} bytes"),
        (os.abort, "crashes"),
    ],
    ids=["time", "memory", "crash"],
)
def test_work_past_a_bound_costs_only_its_own_process(children, work, cause):
    pid = children.call(5, os.getpid)
    with pytest.raises(BoundError, match=cause):
        children.call(0.3, work)
    assert not psutil.pid_exists(pid)
    assert children.call(5, abs, -1) == 1


def test_a_child_that_gets_no_cpu_is_an_overload_and_is_ended(children):
    pid = children.call(5, os.getpid)
    os.kill(pid, signal.SIGSTOP)
    with pytest.raises(OverloadedError):
        children.call(0.01, abs, -1)
    assert not psutil.pid_exists(pid)


def test_a_child_outlives_a_drain_and_one_that_was_killed_is_replaced(children):
    child = psutil.Process(children.call(5, os.getpid))
    child.terminate()
    assert children.call(5, os.getpid) == child.pid
    child.kill()
    wait_until(lambda: child.status() == psutil.STATUS_ZOMBIE)
    assert children.call(5, abs, -1) == 1


def test_a_child_ends_with_a_parent_that_is_killed():
    script = (
        "import os; from kvrelay.core.children import Children; kept = Children(1 << 30, []); "
        "print(kept.call(5, os.getpid), flush=True); os.kill(os.getpid(), 9)"
    )
    pid = int(subprocess.run([sys.executable, "-c", script], stdout=subprocess.PIPE).stdout)

    def gone():
        try:
            return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(gone, "the child to end")


def held_lanes():
    """Both lanes busy, with the event that frees the lane of the smallest, and of the oldest."""
    lanes, events = Lanes("test"), (threading.Event(), threading.Event())
    for event in events:
        wait_until(lanes.submit(0, event.wait).running)
    return lanes, *events


@pytest.mark.parametrize(("lane", "order"), [(0, [1, 7, 8, 9]), (1, [9, 7, 1, 8])])
def test_one_lane_takes_the_smallest_and_the_other_the_oldest(lane, order):
    (lanes, *events), done = held_lanes(), []
    futures = [lanes.submit(size, partial(done.append, size)) for size in (9, 7, 0, 1, 8)]
    assert futures.pop(2).cancel()
    events[lane].set()
    wait(futures, PATIENCE)
    events[1 - lane].set()
    assert done == order
