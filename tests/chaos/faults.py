"""Kills, freezes and drains workers at the moments when they have most to lose."""

import time
from dataclasses import dataclass

from tests.support.cluster import wait_until

CYCLE = (
    ("decode", "kill"),
    ("prefill", "kill"),
    ("decode", "drain"),
    ("prefill", "freeze"),
    ("decode", "freeze"),
    ("prefill", "drain"),
    ("decode", "kill"),
    ("decode", "drain"),
)
REQUESTS_PER_FAULT = 12


@dataclass(frozen=True)
class Moves:
    """The gateway's count of migrations: of answers under way, and of prompts not yet in place."""

    decode: int
    prefill: int

    @classmethod
    def read(cls, gateway):
        name = "kvrelay_gateway_migrations_total"
        return cls(*(int(gateway.metric(name, stage=stage)) for stage in ("decode", "prefill")))

    def since(self, earlier):
        return Moves(self.decode - earlier.decode, self.prefill - earlier.prefill)


@dataclass(frozen=True)
class Fault:
    role: str
    harm: str
    moves: Moves


def long_lived(cluster):
    """The processes that are never restarted, so that a leak in them adds up."""
    return [cluster.gateway, cluster.prefill[0], cluster.decode[0]]


def disturb(cluster, load, say):
    """Release all of `load`, with one fault for each batch of requests. Returns the faults."""
    faults = []
    while load.unreleased:
        role, harm = CYCLE[len(faults) % len(CYCLE)]
        before, earlier_requests = Moves.read(cluster.gateway), load.released
        victims = _wait_for_victims(cluster, role, harm)
        if role == "prefill":
            # Handoffs are brief. Only a burst keeps some open for long enough to be hit.
            _settle(load, earlier_requests)
        load.release(REQUESTS_PER_FAULT)
        victim = _wait_for_moment(cluster, load, role, victims)
        _HARMS[harm](cluster, victim)
        # So no request meets more than two faults. A third in a row would mark it as poisonous.
        _settle(load, earlier_requests)
        moves = Moves.read(cluster.gateway).since(before)
        faults.append(Fault(role, harm, moves))
        say(
            f"request {load.released}: {harm} {victim.name}; "
            f"moved {moves.decode} answers and {moves.prefill} prompts"
        )
    return faults


def _wait_for_victims(cluster, role, harm):
    """The workers that can be harmed while another of their role stays ready."""

    def victims():
        status = cluster.status()
        ready = [w for w in getattr(cluster, role) if status[w.name].state == "ready"]
        spared = [] if harm == "freeze" else long_lived(cluster)
        return len(ready) > 1 and [worker for worker in ready if worker not in spared]

    return wait_until(victims, f"two ready {role} workers")


def _wait_for_moment(cluster, load, role, victims):
    """The busiest victim, once it is in the middle of answers or handoffs."""
    least = 2 if role == "prefill" else 3
    while True:
        last_chance = load.all_begun
        if last_chance or role == "prefill" or load.answering >= load.concurrency - 2:
            status = cluster.status()
            victim = max(victims, key=lambda worker: status[worker.name].active_requests)
            if last_chance or status[victim.name].active_requests >= least:
                return victim
        time.sleep(0.01)


def _settle(load, earlier_requests):
    """Wait until every answer has begun, and those of the earlier batches have ended."""
    while not (load.all_begun and load.has_ended(earlier_requests)):
        time.sleep(0.01)


def _kill(cluster, worker):
    worker.kill()
    worker.spawn()


def _freeze(cluster, worker):
    worker.freeze()
    wait_until(lambda: cluster.status()[worker.name].state == "down", "the freeze to be noticed")
    worker.thaw()


def _drain(cluster, worker):
    worker.drain()
    status = worker.wait_exit()
    assert status == 0, f"{worker.name} left its drain with exit status {status}"
    worker.spawn()


_HARMS = {"kill": _kill, "freeze": _freeze, "drain": _drain}
