"""What every runner does on every backend, and the faults of ExecuTorch's runners that none has."""

import json
import logging
import threading
from itertools import pairwise

import pytest

from kvrelay.core.errors import ComputeError, InvalidRequestError, KvrelayError
from kvrelay.runner import Constraint, GenerationConfig, Runner
from tests.runners.cases import BACKENDS, PROMPT, chosen_logprobs, greedy, watch_passes

CASES = [
    *((family, b) for family in ("llama", "smolvlm", "llava", "mllama") for b in BACKENDS),
    *(
        pytest.param((name, "stock"), marks=pytest.mark.slow)
        for name in ("cached.pte", "cached.pt2", "static.pt2")
    ),
]
LONG = list(range(10, 80))  # past one block, and several chunks


@pytest.fixture(params=CASES, ids="-".join)
def case(request):
    return request.param


@pytest.fixture
def runner(runner_of, case):
    return runner_of(*case)


@pytest.fixture
def opening(runner):
    """The positions that a runner puts before the first input of its own accord."""
    length = runner.prefill([10]) - 1
    runner.reset()
    return length


def eos_of(runner):
    return runner.prompter.tokenizer.eos_ids[0]


def test_loads_on_demand_and_only_once(new_runner, case, caplog):
    runner = new_runner(*case)
    assert isinstance(runner, Runner)
    assert not runner.is_loaded()
    with caplog.at_level(logging.INFO, "kvrelay.runner"):
        runner.generate(PROMPT, greedy(1))
        runner.load()
    assert runner.is_loaded()
    lines = [r.getMessage().split() for r in caplog.records if r.name == "kvrelay.runner"]
    if case[1] != "stock":
        assert " ".join(lines.pop(0)) == "the context is 2,048 positions: the model's own"
    assert [words[3] for words in lines] == ["load:", "prefill:", "generation:"]
    assert all(int(words[4]) > 50 for words in lines)


def test_the_position_persists_until_reset(runner):
    first = runner.generate(PROMPT, greedy(logprobs=0))
    assert runner.position == first.stats.num_prompt_tokens + 6
    again = runner.generate(PROMPT, greedy(logprobs=0))
    assert again.stats.start_pos == first.stats.start_pos + 6 + again.stats.num_prompt_tokens
    assert chosen_logprobs(again) != pytest.approx(chosen_logprobs(first), abs=1e-3)
    runner.reset()
    assert runner.position == 0
    assert runner.generate(PROMPT, greedy()).token_ids == first.token_ids


def test_empty_inputs_continue_a_prefill_without_repeating_it(runner, monkeypatch):
    whole = runner.generate(LONG[:30], greedy())
    runner.reset()
    runner.prefill(LONG[:11])
    start = runner.prefill(LONG[11:30])
    passes = watch_passes(monkeypatch, runner)
    assert runner.generate("", greedy()).token_ids == whole.token_ids
    assert passes == [(start + step, 1) for step in range(5)]


def test_the_budget_is_what_is_left_of_seq_len_and_max_new_tokens(runner):
    start = runner.prefill(PROMPT)
    with pytest.raises(InvalidRequestError, match=f"{start} tokens.*seq_len {start}"):
        runner.generate(config=greedy(seq_len=start))
    answer = runner.generate(config=greedy(40, seq_len=start + 3))
    assert (len(answer.token_ids), answer.finish_reason) == (3, "length")
    assert len(runner.generate(config=greedy(2, seq_len=start + 9)).token_ids) == 2


def test_echo_sends_the_input_first_and_can_be_turned_off(runner):
    for echo in True, False:
        runner.reset()
        pieces = []
        answer = runner.generate(PROMPT, greedy(echo=echo), pieces.append)
        assert "".join(pieces) == PROMPT * echo + answer.text
        assert answer.text == runner.prompter.tokenizer.decode(answer.token_ids, continues=True)


def test_num_bos_and_num_eos_are_added(runner):
    bare = runner.prefill(PROMPT, greedy(num_bos=0, num_eos=0))
    runner.reset()
    assert runner.prefill(PROMPT, greedy(num_bos=2, num_eos=1)) == bare + 3


def test_a_stop_string_ends_the_text_before_it(runner):
    say = Constraint("choices", ("one two three",))
    answer = runner.generate(PROMPT, greedy(20, ignore_eos=False, constraint=say, stop="wo th"))
    assert (answer.text, answer.finish_reason) == ("one t", "stop")
    assert runner.position == answer.stats.start_pos + len(answer.token_ids)


def test_a_warm_up_leaves_no_trace(runner, monkeypatch):
    expected = runner.generate(PROMPT, greedy()).token_ids
    runner.reset()
    calls = []
    runner.generate(PROMPT, greedy(warming=True, echo=True), calls.append, calls.append)
    assert (calls, runner.position) == ([], 0)
    passes = watch_passes(monkeypatch, runner)
    start = runner.prefill(PROMPT)
    assert sum(length for _, length in passes) == start  # or a benchmark would measure nothing
    runner.warmup()
    assert runner.generate(config=greedy()).token_ids == expected


def test_stats_are_in_order_and_reach_the_callback(runner):
    seen = []
    stats = runner.generate(PROMPT, greedy(), stats_callback=seen.append).stats
    assert seen == [stats]
    fields = json.loads(stats.to_json())
    order = "model_load_start", "model_load_end", "inference_start", "prompt_eval_end"
    times = [fields[f"{name}_ms"] for name in (*order, "first_token", "inference_end")]
    assert all(earlier < later for earlier, later in pairwise(times))
    assert 0 < stats.aggregate_sampling_time_ms < stats.total_ms


def test_stop_from_a_callback_ends_the_answer_and_not_the_next(runner):
    answer = runner.generate(PROMPT, greedy(30), lambda piece: runner.stop())
    assert answer.finish_reason == "cancelled"
    assert 0 < len(answer.token_ids) < 30
    assert len(runner.generate(config=greedy()).token_ids) == 6


def test_a_call_inside_a_call_is_refused_and_the_tokens_so_far_stay(runner):
    expected = runner.generate(PROMPT, greedy(12))
    runner.reset()
    with pytest.raises(KvrelayError, match="busy"):
        runner.generate(PROMPT, greedy(12), lambda piece: runner.reset())
    done = runner.position - expected.stats.start_pos
    assert runner.generate(config=greedy(12 - done)).token_ids == expected.token_ids[done:]


def test_without_a_cache_each_step_runs_the_whole_sequence(runner, runner_of, case, monkeypatch):
    expected = runner.generate(PROMPT, greedy(3))
    uncached = runner_of(*case, kv_cache=False)
    passes = watch_passes(monkeypatch, uncached)
    assert uncached.generate(PROMPT, greedy(3)).token_ids == expected.token_ids
    computed = [position for start, length in passes for position in range(start, start + length)]
    assert computed == [p for step in range(3) for p in range(expected.stats.start_pos + step)]


class TestFaultsOfTheOriginals:
    def test_the_first_token_is_sampled(self, runner):
        def first(seed):
            runner.reset()
            config = GenerationConfig(max_new_tokens=1, temperature=50, seed=seed)
            return runner.generate([10], config).token_ids

        assert len({first(seed) for seed in range(4)}) > 1
        assert first(0) == first(0)

    def test_a_first_token_that_is_eos_ends_the_answer(self, runner):
        config = greedy(ignore_eos=False, logit_bias={eos_of(runner): 100})
        answer = runner.generate(PROMPT, config)
        assert (answer.token_ids, answer.finish_reason) == ((eos_of(runner),), "stop")

    def test_the_first_token_is_emitted(self, runner):
        letter = runner.prompter.tokenizer.encode_exactly("q")[0]
        pieces = []
        runner.generate(PROMPT, greedy(1, logit_bias={letter: 100}), pieces.append)
        assert pieces == ["q"]

    @pytest.mark.parametrize("count", [1, 4])
    def test_every_generated_token_is_counted(self, runner, count):
        answer = runner.generate(PROMPT, greedy(count))
        assert answer.stats.num_generated_tokens == len(answer.token_ids) == count

    def test_eos_text_never_reaches_the_callback(self, runner):
        pieces = []
        answer = runner.generate(PROMPT, greedy(3, logit_bias={eos_of(runner): 100}), pieces.append)
        assert (answer.token_ids, pieces) == ((eos_of(runner),) * 3, [])

    def test_a_stop_from_another_thread_during_prefill_holds(self, runner, monkeypatch):
        expected = runner.generate(LONG, greedy())
        runner.reset()

        def stop_from_another_thread():
            thread = threading.Thread(target=runner.stop)
            thread.start()
            thread.join()

        with monkeypatch.context() as patch:
            passes = watch_passes(patch, runner, stop_from_another_thread)
            answer = runner.generate(LONG, greedy())
        assert (answer.token_ids, answer.finish_reason, len(passes)) == ((), "cancelled", 1)
        assert runner.generate(config=greedy()).token_ids == expected.token_ids

    def test_a_prefill_error_is_raised_and_changes_nothing(self, runner, monkeypatch):
        expected = runner.generate(PROMPT, greedy()).token_ids
        runner.reset()
        start = runner.prefill(PROMPT)

        def fail_second_pass():
            if len(passes) > 1:
                raise ComputeError("no result")

        for call in runner.prefill, runner.generate:
            with monkeypatch.context() as patch, pytest.raises(ComputeError, match="no result"):
                passes = watch_passes(patch, runner, fail_second_pass)
                call(LONG)
            assert runner.position == start
        assert runner.generate(config=greedy()).token_ids == expected

    def test_an_empty_prompt_is_refused(self, runner):
        for empty in "", [], ["", []]:
            for call in runner.prefill, runner.generate:
                with pytest.raises(InvalidRequestError, match="empty"):
                    call(empty)

    def test_the_last_sampled_token_is_in_the_next_turn(self, runner, opening):
        question = LONG[: (61 - opening) % 64]  # so that the answer crosses into another block
        first = runner.generate(question, greedy(4))
        second = runner.generate([20, 21], greedy(4, logprobs=0))
        runner.reset()
        afresh = runner.generate([question, first.token_ids, 20, 21], greedy(4, logprobs=0))
        assert second.token_ids == afresh.token_ids
        assert chosen_logprobs(second) == pytest.approx(chosen_logprobs(afresh), abs=5e-3)

    def test_no_piece_is_half_a_character(self, runner):
        text, pieces = "🦊鬱", []
        config = greedy(20, ignore_eos=False, constraint=Constraint("choices", (text,)))
        answer = runner.generate(PROMPT, config, pieces.append)
        assert len(answer.token_ids) > len(text)
        assert pieces == list(text)
