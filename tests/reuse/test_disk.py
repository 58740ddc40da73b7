"""Workers with a disk tier give the tokens that they would have computed."""

import asyncio
import threading
from dataclasses import replace

import grpc
import pytest

from kvrelay.cli.options.worker import EngineOptions
from kvrelay.core.block_keys import prompt_keys
from kvrelay.core.job import Prompt
from kvrelay.kv.block_files import SUBFOLDER
from kvrelay.prompt.prompter import unshared
from kvrelay.rpc.settings import StartupError
from kvrelay.worker.server import prepare_disk
from kvrelay.worker.settings import DiskSettings
from tests.workers.fleet import job_of, picture, text, until

JOB = job_of(text(330))  # five blocks


@pytest.fixture
async def fleet(stack):
    await stack.start(backend="executorch", decode=0)
    return stack.fleet


@pytest.fixture
def disk(tmp_path):
    return DiskSettings(tmp_path)


def oldest_first(disk):
    return sorted((disk.folder / SUBFOLDER).glob("*.kv"), key=lambda path: path.stat().st_mtime)


async def written(node, count):
    await until(lambda: node.metric("disk_writes_total", result="written") == count)


@pytest.mark.parametrize(
    "family", ["llama", "smolvlm", pytest.param("mllama", marks=pytest.mark.slow)]
)
async def test_another_worker_takes_a_prompt_from_the_folder(stack, disk, monkeypatch, family):
    monkeypatch.setattr("kvrelay.engine.cache.disk._BATCH_BYTES", 1)
    backend = "eager" if family == "mllama" else "executorch"
    await stack.start(family, backend, prefill=1, decode=2, disk=disk, chunk_size=64)
    images = [] if family == "llama" else [picture("red")]
    job = job_of(stack.fleet.prompt(text(20), *images, text(300)))
    blocks = (len(job.prompt) - 1) // 64
    cold = await stack.decode[0].ask(job, stack.prefill[0])
    await until(lambda: len(oldest_first(disk)) >= blocks)

    warm = await stack.decode[1].ask(job)

    assert warm.tokens == cold.tokens and warm.started.cached_positions == blocks * 64
    assert stack.decode[1].metric("disk_reads_total", result="hit") == blocks
    assert stack.decode[1].status.prompt_positions == len(job.prompt) - blocks * 64


async def test_blocks_outlive_eviction_but_not_another_salt(fleet, disk):
    decode = await fleet.decode(disk=disk, contexts=0.25)
    cold = await decode.ask(JOB)
    await written(decode, 5)
    await decode.ask(job_of(text(500, seed=1)))

    warm = await decode.ask(JOB)
    salted = await decode.ask(job_of(replace(JOB.prompt, cache_salt="other")))

    assert warm.tokens == cold.tokens and decode.metric("disk_reads_total", result="hit") == 5
    assert (warm.started.cached_positions, salted.started.cached_positions) == (320, 0)


async def test_a_new_worker_reports_the_bytes_that_are_there(fleet, disk):
    first = await fleet.decode(disk=disk)
    await first.ask(JOB)
    await written(first, 5)
    second, size = await fleet.decode(disk=disk), sum(p.stat().st_size for p in oldest_first(disk))
    await until(lambda: second.metric("disk_bytes") == size)


async def test_a_damaged_block_is_computed_and_written_again(fleet, disk):
    first, second = await fleet.decode(disk=disk), await fleet.decode(disk=disk)
    cold = await first.ask(JOB)
    await written(first, 5)
    third_block = oldest_first(disk)[-3]
    good = third_block.read_bytes()
    third_block.write_bytes(good[:-100] + bytes(100))

    warm = await second.ask(JOB)

    assert warm.tokens == cold.tokens and warm.started.cached_positions == 128
    assert second.metric("disk_reads_total", result="damaged") == 1
    await written(second, 1)
    assert third_block.read_bytes() == good


async def test_a_disk_that_hangs_holds_up_no_request_and_stores_no_reused_block(
    fleet, disk, monkeypatch
):
    monkeypatch.setattr("kvrelay.engine.cache.disk._DISK_SECONDS", 0.05)
    decode, awake = await fleet.decode(disk=disk, contexts=0.25), threading.Event()
    files = decode.worker.engine.disk.files
    for name in "read", "save":
        method = getattr(files, name)
        monkeypatch.setattr(files, name, lambda *all, call=method: awake.wait() and call(*all))

    cold = await decode.ask(JOB)
    await decode.ask(job_of(text(500, seed=1)))
    awake.set()

    await written(decode, 7)
    assert decode.metric("disk_writes_total", result="dropped") == 5
    assert decode.metric("disk_reads_total", result="failed") == 2
    assert cold.tokens == await fleet.alone(JOB)


async def test_kv_that_nobody_can_use_stays_off_the_disk_and_none_rounded_elsewhere_is_taken(
    fleet, disk
):
    prefill, decode = await fleet.prefill(), await fleet.decode(disk=disk)
    await decode.ask(job_of(unshared(Prompt(text(200, seed=1)))), prefill)
    await decode.ask(JOB, prefill)
    await written(decode, 5)

    prefill.worker.numerics = "neon"
    with pytest.raises(grpc.aio.AioRpcError, match="numerics are 'neon'"):
        await decode.ask(other := job_of(text(200, seed=2)), prefill)

    await decode.idle()
    assert not decode.engine.cache.longest_hit(
        prompt_keys(other.prompt, decode.engine.bundle.config)
    )
    assert len(oldest_first(disk)) == 5


async def test_a_worker_that_fails_its_self_test_says_why_and_leaves_the_disk_alone(
    fleet, disk, monkeypatch
):
    sound = await fleet.decode(disk=disk)
    await sound.ask(JOB)
    await written(sound, 5)
    monkeypatch.setattr("kvrelay.engine.self_test.answer", lambda check: "other")

    faulty = await fleet.decode(disk=disk)
    answer, (ours, theirs) = await faulty.ask(JOB), [await it.info() for it in (sound, faulty)]

    assert "functions, matmul, int8 attention" in theirs.info.self_test_failure
    assert not ours.info.self_test_failure and theirs.info.numerics != ours.info.numerics
    assert not answer.started.cached_positions and faulty.worker.engine.disk is None


async def test_a_prompt_goes_to_the_worker_whose_disk_has_it(stack, disk, monkeypatch):
    monkeypatch.setattr("kvrelay.gateway.fleet.remote_worker._LOOKUP_SECONDS", 60)
    monkeypatch.setattr("kvrelay.worker.server._DISK_LOOKUP_SECONDS", 60)
    await stack.start(backend="executorch", decode=2)
    earlier, restarted = [await stack.fleet.decode(disk=disk) for _ in range(2)]
    prompts = [text(330, seed) for seed in range(3)]
    await asyncio.gather(*(earlier.ask(job_of(prompt)) for prompt in prompts))
    await written(earlier, 15)
    address = type(stack.plan["decode"][0]).parse(restarted.address)
    client = (await stack.gateway(decode=[*stack.plan["decode"], address])).client

    for prompt in prompts:
        assert (await client.generate(prompt, max_tokens=1)).stats.cached_tokens == 320


def test_settings_that_cannot_work_are_refused_at_start(bundle_of, tmp_path):
    bundle = bundle_of("llama", "eager")
    (tmp_path / "file").touch()
    with pytest.raises(StartupError, match=r"cannot keep KV in .*file"):
        prepare_disk(bundle, DiskSettings(tmp_path / "file"))
    with pytest.raises(StartupError, match="must hold a block"):
        prepare_disk(bundle, DiskSettings(tmp_path, 1000))
    with pytest.raises(StartupError, match="--no-prefix-cache"):
        EngineOptions(kv_disk=tmp_path, prefix_cache=False).disk()
    with pytest.raises(StartupError, match="needs --kv-disk"):
        EngineOptions(kv_disk_size=1 << 30).disk()
