"""Workers are killed, frozen and drained under real streams, and no answer changes."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvrelay.client import DeadlineExceededError, UnavailableError
from kvrelay.engine.capacity import whole_layout
from kvrelay.runner import GenerationConfig, TextLLMRunner
from tests.support.cluster import PATIENT, TRIES, Cluster, Service, health, wait_until
from tests.support.drafts import words_of
from tests.support.pictures import encoded, noise

pytestmark = pytest.mark.slow

LONG = {"seed": 11, "max_tokens": 1200, "ignore_eos": True}
SHORT = {"seed": 11, "max_tokens": 20, "ignore_eos": True}
# Everything whose state has to be rebuilt from the tokens on another worker.
STATEFUL = {
    "images": encoded(noise(60, 40)),
    "seed": 12,
    "max_tokens": 800,
    "top_p": 0.95,
    "logprobs": 3,
    "repetition_penalty": 1.2,
    "presence_penalty": 0.4,
    "frequency_penalty": 0.1,
    "logit_bias": {100: 2.5, 101: -4},
    "regex": r"([a-z]{3}-[0-9]{2},){400}",
}


@pytest.fixture(scope="module")
def processes(bundle, tmp_path_factory):
    pool = ["--kv-cache-size", 40 * 64 * whole_layout(bundle).position_bytes]
    with Cluster(bundle.path, tmp_path_factory.mktemp("faults")) as cluster:
        yield cluster.start(
            decode=2, flags=["--drain-seconds", 0], decode_flags=pool, gateway_flags=PATIENT
        )


@pytest.fixture
def fleet(processes):
    """One prefill and two decode workers, all ready, which must hold nothing afterwards."""
    processes.heal()
    yield processes
    for worker in processes.workers:
        worker.thaw()
    processes.wait_idle()


def content(answer):
    return answer.text, answer.token_ids, answer.logprobs, answer.finish_reason


def in_handoff(fleet, **options):
    """A stream that is waiting for the prefill worker, which is frozen."""
    fleet.prefill[0].freeze()
    stream = fleet.client.stream("A prompt for the prefill worker", **SHORT | options)
    wait_until(lambda: any(w.metric("kvrelay_kv_blocks_in_use") for w in fleet.decode))
    return stream


def test_drafts_change_no_answer_across_a_kill_or_at_a_stop_string(fleet, bundle):
    plain = TextLLMRunner(bundle.path, speculate=False)
    words = words_of(plain.prompter.tokenizer, plain.prompter.vocab_size)
    options = {"seed": 3, "temperature": 2, "frequency_penalty": 0.5, "logprobs": 0}
    options |= {"logit_bias": words, "ignore_eos": True}
    config = GenerationConfig(max_new_tokens=900, num_bos=0, warming=True, **options)
    said = plain.generate([[200, 201]], config).text.split()
    options["stop"] = config.stop = " ".join(said[800:808])
    expected = plain.generate([[200, 201]], config)
    options["prediction"] = "".join(f" {w}" if at % 9 < 8 else " 0" for at, w in enumerate(said))

    for _ in range(TRIES):  # `interrupt` cannot tell that an answer with a stop string outran it
        answer, _ = fleet.interrupt(Service.kill, [200, 201], max_tokens=900, **options)
        if answer.stats.migrations:
            break
        fleet.heal()

    stats = answer.stats
    assert (answer.text, answer.token_ids) == (expected.text, expected.token_ids)
    assert [it.chosen.logprob for it in answer.logprobs] == [it.chosen for it in expected.logprobs]
    assert (stats.generated_tokens, stats.migrations) == (len(expected.token_ids), 1)
    assert 0 < stats.accepted_prediction_tokens <= stats.accepted_tokens < stats.drafted_tokens
    assert stats.rejected_prediction_tokens > 0
    counted = sum(w.metric("kvrelay_accepted_tokens_total") for w in fleet.decode if w.alive)
    assert counted > 0


def test_every_option_survives_the_death_of_the_decode_worker(fleet):
    expected = fleet.client.generate("Go on", **STATEFUL)

    answer, victim = fleet.interrupt(Service.kill, "Go on", **STATEFUL)

    assert content(answer) == content(expected) and len(answer.logprobs) == 800
    assert answer.stats.migrations == 1 and answer.stats.decode_worker != victim.name
    assert answer.stats.prompt_tokens == expected.stats.prompt_tokens
    assert fleet.gateway.metric("kvrelay_gateway_migrations_total", cause="fault") >= 1
    row = fleet.status()[victim.name]
    assert row.state == "down" and "unreachable" in row.reason


def test_a_stream_leaves_a_frozen_decode_worker(fleet):
    expected = fleet.client.generate("Go on", **LONG)

    answer, victim = fleet.interrupt(Service.freeze, "Go on", **LONG)

    assert content(answer) == content(expected)
    assert answer.stats.migrations == 1 and answer.stats.decode_worker != victim.name


def test_a_stream_moves_off_a_decode_worker_that_is_told_to_stop(fleet):
    expected = fleet.client.generate("Go on", **LONG)

    answer, victim = fleet.interrupt(Service.drain, "Go on", **LONG)

    assert content(answer) == content(expected)
    assert fleet.gateway.metric("kvrelay_gateway_migrations_total", cause="drain") == 1
    assert victim.wait_exit() == 0


@pytest.mark.parametrize("harm", [Service.kill, Service.freeze])
def test_a_prompt_outlives_its_prefill_worker(fleet, harm):
    expected = fleet.client.generate("A prompt for the prefill worker", **SHORT)

    with in_handoff(fleet) as stream:
        harm(fleet.prefill[0])
        list(stream)

    assert content(stream.answer) == content(expected)
    stats = stream.answer.stats
    assert stats.migrations == 1 and stats.prefill_worker == stats.decode_worker


def test_a_worker_that_returns_is_used_again(fleet):
    wait_until(
        lambda: fleet.client.generate("Hi", **SHORT).stats.prefill_worker == "prefill-0",
        "the restarted prefill worker to be used",
    )
    used = {fleet.client.generate("Hi", **SHORT).stats.decode_worker for _ in range(6)}
    assert used == {"decode-0", "decode-1"}


def test_a_prompt_outlives_the_decode_worker_that_was_waiting_for_it(fleet):
    expected = fleet.client.generate("A prompt for the prefill worker", **SHORT)

    with in_handoff(fleet) as stream:
        next(w for w in fleet.decode if w.metric("kvrelay_kv_blocks_in_use")).kill()
        fleet.prefill[0].thaw()
        list(stream)

    assert content(stream.answer) == content(expected) and stream.answer.stats.migrations == 1


def test_a_cancel_or_a_deadline_in_a_handoff_frees_the_blocks(fleet):
    with in_handoff(fleet):
        pass
    wait_until(lambda: not any(w.metric("kvrelay_kv_blocks_in_use") for w in fleet.decode))
    fleet.prefill[0].thaw()
    fleet.heal()

    fleet.prefill[0].freeze()
    with pytest.raises(DeadlineExceededError):
        fleet.client.generate("Too late", timeout=0.3, **SHORT)


def test_a_cancel_in_mid_answer_stops_the_generation(fleet):
    def generated():
        return sum(worker.metric("kvrelay_generated_tokens_total") for worker in fleet.decode)

    before = generated()
    with fleet.client.stream("Go on", **LONG | {"max_tokens": 2000}) as stream:
        next(stream)
    fleet.wait_idle()

    assert generated() - before < 2000


def test_a_full_pool_preempts_and_every_answer_is_whole(fleet):
    def ask(seed):
        prompt = [100 + (seed + at) % 300 for at in range(830)]  # three fit, but cannot all grow
        return fleet.client.generate(prompt, seed=seed, max_tokens=120, ignore_eos=True)

    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(ask, range(8)))

    assert fleet.gateway.metric("kvrelay_gateway_preemptions_total") > 0
    assert [content(answer) for answer in together] == [content(ask(seed)) for seed in range(8)]
    assert not any(answer.stats.migrations for answer in together)


def test_with_no_worker_left_a_stream_ends_unavailable(fleet):
    began = time.monotonic()

    with pytest.raises(UnavailableError, match="no decode worker") as caught:
        fleet.interrupt(lambda _: [worker.kill() for worker in fleet.decode], "Go on", **LONG)

    assert time.monotonic() - began < 60
    assert "127.0.0.1" not in str(caught.value)
    assert health(fleet.gateway.address) is False
