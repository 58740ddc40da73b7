import asyncio
from dataclasses import dataclass, field
from unittest.mock import Mock

import pytest

from kvrelay.core.cache_layout import BLOCK_SIZE
from kvrelay.core.errors import UnavailableError
from kvrelay.core.job import PlacedImage, Prompt, TokenRange
from kvrelay.core.request import Image
from kvrelay.gateway.fleet.remote_worker import PromptHashes
from kvrelay.gateway.fleet.routing import CacheLookup, Preference, choose
from kvrelay.v1 import inference_pb2 as pb
from tests.support.scripted_worker import Cue

SHORT = Prompt((1,) * 20)
LONG = Prompt((1,) * 1500)
PICTURE = Prompt((1,) * 20, (PlacedImage(Image(b""), (TokenRange(2, 4), TokenRange(8, 4))),))


@dataclass(eq=False)
class Load:
    active: int = 0
    waiting: int = 0
    backlog: int = 0
    last_used: float = 0.0
    lagging: bool = False
    kv_dtype: str = "int8"
    numerics: str = "avx2"
    name: str = ""
    prompts: dict = field(default_factory=dict)

    def load(self, low):
        return self


def pick(prompt, decoders=None, prefillers=(), cached=None, **preference):
    found = CacheLookup(cached=cached or {})
    return choose(prompt, decoders or [Load()], prefillers, found, Preference(**preference))


def test_a_long_cached_prefix_outweighs_a_little_load_but_not_a_lot():
    cold, warm = Load(), Load(active=2)
    assert pick(LONG, [cold, warm], cached={warm: 1408}).decode is warm
    warm.active = 20
    assert pick(LONG, [cold, warm], cached={warm: 1408}).decode is cold


def test_a_prefix_that_was_just_computed_outweighs_the_backlog_that_it_still_shows_as():
    idle, warm = Load(), Load(backlog=1500 + 7 * 92)
    assert pick(LONG, prefillers=[idle, warm], cached={warm: 1408}).prefill is warm
    warm.backlog = 6000
    assert pick(LONG, prefillers=[idle, warm], cached={warm: 1408}).prefill is idle


def test_gateways_that_know_nothing_of_each_other_send_a_long_prompt_to_one_worker():
    def picked(key, last_used):
        workers = [Load(name=name, last_used=at) for name, at in zip("ab", last_used, strict=True)]
        return choose(
            LONG, workers, (), CacheLookup(PromptHashes([key] * 23)), Preference()
        ).decode.name

    keys = [bytes([number]) for number in range(16)]
    assert [picked(key, (0, 1)) for key in keys] == [picked(key, (1, 0)) for key in keys]
    assert {picked(key, (0, 1)) for key in keys} == {"a", "b"}


def test_a_worker_that_is_short_of_memory_comes_last():
    crowded, busy = Load(active=2, waiting=1), Load(active=10)
    assert pick(SHORT, [crowded, busy]).decode is busy


def test_an_image_weighs_more_than_its_positions_unless_it_is_cached():
    worker = Load()
    assert pick(PICTURE, prefillers=[worker]).work > 10 * pick(SHORT, prefillers=[worker]).work
    assert pick(PICTURE, prefillers=[worker], cached={worker: 12}).work == 8


def test_a_worker_that_may_be_frozen_comes_last():
    idle, busy = Load(lagging=True), Load(active=30)
    assert pick(SHORT, [idle, busy]).decode is busy


def test_like_numerics_outweigh_load_in_both_roles():
    unlike, like = Load(numerics="neon"), Load(active=30, backlog=9000)
    route = pick(SHORT, [unlike, like], [unlike, like], numerics="avx2")
    assert route.decode is like and route.prefill is like
    assert pick(SHORT, [unlike], numerics="avx2").decode is unlike


def test_a_prompt_goes_to_a_prefill_worker_that_rounds_as_its_decode_worker_does():
    decode, unlike, like = Load(), Load(numerics="neon"), Load(backlog=9000)
    assert pick(SHORT, [decode], [unlike, like]).prefill is like
    assert pick(SHORT, [decode], [unlike]).prefill is None


async def test_a_burst_is_spread_before_any_poll_could_tell(bench):
    await bench.start(decode=3, poll_interval=600)
    go = asyncio.Event()
    for worker in bench.decode:
        worker.cues.extend([Cue(go, 1)] * 9)

    burst = asyncio.gather(*(bench.ask() for _ in range(9)))
    await bench.until(lambda: sum(worker.open_calls for worker in bench.decode) == 9)
    go.set()
    await burst

    assert [len(worker.requests) for worker in bench.decode] == [3, 3, 3]


async def test_short_prompts_do_not_queue_behind_a_long_one(bench):
    await bench.start(prefill=2)
    go = asyncio.Event()
    bench.decode[0].cues.append(Cue(go))
    long = asyncio.create_task(bench.ask(prompt=LONG.token_ids))
    await bench.until(lambda: bench.decode[0].requests)

    for _ in range(4):
        await bench.ask()
    go.set()
    await long

    busy, *others = [request.prefill_address for request in bench.decode[0].requests]
    assert len(others) == 4 and busy not in others


async def test_the_load_from_other_gateways_counts(bench):
    await bench.start(prefill=2, decode=2)
    bench.prefill[0].pending, bench.decode[0].info.active_requests = 5000, 8
    fleet = bench.gateway.fleet
    await bench.until(lambda: any(it.load(False).backlog for it in fleet.prefill.workers))
    await bench.until(lambda: any(it.load(False).active for it in fleet.decode.workers))

    for _ in range(3):
        stats = (await bench.ask())[1].stats
        assert (stats.prefill_worker, stats.decode_worker) == (bench.prefill[1].address, "decode-1")


async def test_caches_are_asked_only_where_there_is_a_choice(bench, monkeypatch):
    monkeypatch.setattr("kvrelay.gateway.fleet.remote_worker._LOOKUP_SECONDS", 60)
    await bench.start(prefill=1, decode=2)
    await bench.ask(prompt=SHORT.token_ids)
    assert [worker.lookups for worker in bench.decode] == [0, 0]

    for warm in bench.decode:
        for worker in bench.decode:
            worker.cached = 1408 if worker is warm else 0
        for _ in range(2):
            assert (await bench.ask(prompt=LONG.token_ids))[1].stats.decode_worker == warm.name
    assert bench.prefill[0].lookups == 0


async def test_failover_prefers_a_worker_that_rounds_alike(bench):
    await bench.start(decode=3)
    first, unlike, like = bench.decode
    unlike.info.numerics = "neon"
    unlike.info.active_requests, like.info.active_requests = 1, 20
    await bench.until(lambda: sum(row.active_requests for row in bench.rows()) == 21)
    first.cues.append(Cue(UnavailableError("gone"), 3))

    assert (await bench.ask())[1].stats.decode_worker == like.name
    assert first.requests and not unlike.requests


async def test_a_worker_that_failed_its_self_test_is_a_last_resort_and_takes_over_nothing(bench):
    await bench.start(prefill=1, decode=2, failover_wait=0.1)
    sound, *unproven = *bench.decode, *bench.prefill
    for worker in unproven:
        worker.info.numerics, worker.info.self_test_failure = worker.name, "other bits"
    sound.info.active_requests = 20
    await bench.until(lambda: sum(bool(row.self_test_failure) for row in bench.rows()) == 2)
    await bench.until(lambda: sum(row.active_requests for row in bench.rows()) == 20)

    assert (await bench.ask())[1].stats.decode_worker == sound.name
    assert not sound.requests[0].prefill_address

    sound.cues.append(Cue(asyncio.Event(), 3))
    asking = asyncio.ensure_future(bench.ask())
    await bench.until(lambda: len(sound.requests) == 2)
    sound.info.state = pb.WORKER_STATE_DOWN
    await bench.until(lambda: any(row.state == pb.WORKER_STATE_DOWN for row in bench.rows()))
    sound.server.calls.fault = "its engine died"
    sound.server.calls.end_all()
    with pytest.raises(UnavailableError, match="failed their self-test"):
        await asking
    assert not unproven[0].requests
    assert (await bench.ask())[1].stats.decode_worker == unproven[0].name


def test_a_low_priority_prompt_in_flight_attracts_only_low_priority_requests():
    hashes = PromptHashes([bytes([number]) for number in range(len(LONG) // BLOCK_SIZE)])
    busy, idle = Load(active=20, prompts={Mock(low=True): hashes}), Load()
    for low, expected in (False, idle), (True, busy):
        route = choose(LONG, [busy, idle], [], CacheLookup(hashes), Preference(low=low))
        assert route.decode is expected
