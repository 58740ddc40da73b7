"""The comparison with the bare engines, int4 and speculation: parsing, arithmetic and fairness."""

import os
import struct
import sys
from contextlib import asynccontextmanager
from dataclasses import fields
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from benchmarks import divergence
from benchmarks.compare import arena, machine, plots, processes, report, results, work
from benchmarks.compare.peers import batched_bench, gguf, perplexity
from benchmarks.compare.peers.peer import EIGHT, ONE, Peer, Shape
from benchmarks.compare.rows import engines, speculation
from benchmarks.compare.setup import BenchmarkError, Model, Setup
from kvrelay.client import Delta

BATCHED_BENCH = """
main: n_kv_max = 792, n_batch = 2048
|    PP |     TG |    B |   N_KV |   T_PP s | S_PP t/s |   T_TG s | S_TG t/s |      T s |    S t/s |
|-------|--------|------|--------|----------|----------|----------|----------|----------|----------|
|   512 |     24 |    1 |    536 |    4.000 |   128.00 |    2.000 |    12.00 |    6.000 |    89.33 |
|    32 |     16 |    8 |    384 |    1.000 |   256.00 |    2.560 |    50.00 |    3.560 |   107.87 |
"""


@pytest.fixture
def setup(tmp_path):
    given = {"work": tmp_path, "logs": tmp_path, "runs": 3, "tune": True, "large": Model("m")}
    given["drop_below"] = 0.5
    given["cores"] = tuple(os.sched_getaffinity(0))
    return Setup(**{field.name: None for field in fields(Setup)} | given)


@pytest.fixture
def idle_arena(setup, monkeypatch):
    async def settle(_):
        pass

    monkeypatch.setattr(arena.Arena, "settle", settle)
    return arena.Arena(setup)


def test_a_peers_rates_are_those_that_it_prints():
    assert batched_bench.parse_rates(BATCHED_BENCH, ONE) == {"prefill": 128, "one stream": 12}
    assert batched_bench.parse_rates(BATCHED_BENCH, EIGHT) == {"eight streams": 50}
    with pytest.raises(BenchmarkError, match="printed no times"):
        batched_bench.parse_rates(BATCHED_BENCH, Shape(1, 512, 16))


def test_the_peers_kl_is_its_mean():
    assert perplexity.parse_kl("Maximum KLD:   2.5\nMean    KLD:   0.069120 ±   0.003") == 0.06912
    with pytest.raises(BenchmarkError, match="no mean KL"):
        perplexity.parse_kl("Median  KLD:   0.03")


def test_kl_from_a_stored_file_is_torchs(tmp_path):
    length, vocabulary = 8, 5
    generator = torch.Generator().manual_seed(0)
    expected, actual = torch.randn(2, 2, length, vocabulary, generator=generator).log_softmax(-1)
    data = b"_logits_" + struct.pack("<19i", length, vocabulary, 2, *range(16))
    for row in expected[:, 4:7].flatten(0, 1).numpy():
        scale = np.ptp(row) / 65535
        steps = np.rint((row - row.min()) / scale).astype(int)
        data += struct.pack("<2f6H", scale, row.min(), *steps, 0)
    (file := tmp_path / "stored").write_bytes(data)

    (first, _), (second, stored) = divergence.stored_windows(file)
    assert first + second == tuple(range(16))
    kl = torch.nn.functional.kl_div(actual[1], expected[1], reduction="none", log_target=True)
    torch.testing.assert_close(
        divergence.window_kl(stored, actual[1] + 3), kl.sum(-1)[4:7], atol=1e-3, rtol=0
    )


def test_the_importance_matrix_sees_all_parts_of_the_text():
    assert gguf.even_sample("abcdefghijkl", passages=3, characters=2) == "ab\n\nef\n\nij"
    assert gguf.even_sample("abcde", passages=3, characters=2) == "abcde"


def test_a_virtual_cpu_is_named_by_its_generation_and_vector_units():
    cpuinfo = "cpu family\t: 25\nmodel\t\t: 17\nmodel name\t: AMD EPYC\nflags\t\t: fpu avx2 fma\n"
    assert machine.cpu_name(cpuinfo) == "AMD EPYC (cpu family 25, model 17, avx2)"


async def test_a_program_that_fails_leaves_nothing_to_be_taken_as_made(setup):
    async def make(out):
        code = "import sys; open(sys.argv[1], 'w').write('half'); sys.exit(3)"
        await processes.output_of([sys.executable, "-c", code, out], setup, "converter")

    path = work.place(setup, Model("org/model"), "model.gguf")
    with pytest.raises(BenchmarkError, match="converter failed with status 3"):
        await work.made(path, make)
    assert not list(path.parent.iterdir())


async def test_each_measure_runs_at_its_own_best_setting_and_the_trial_is_remembered(idle_arena):
    speeds, ran = {"a": (9, 1, 2), "b": (3, 4, 5), "c": (0, 0, 6)}, []

    @asynccontextmanager
    async def open_at(setting):
        async def run(shape):
            ran.append(setting)
            prefill, one, eight = speeds[setting]
            if shape == EIGHT:
                return {"eight streams": eight}
            return {"prefill": prefill, "one stream": one}

        yield run

    peer = Peer("peer", {"a": (ONE, EIGHT), "b": (ONE, EIGHT), "c": (EIGHT,)}, open_at)
    for _ in range(2):
        async with idle_arena.row():
            turn = await engines.at_its_best(idle_arena, peer, Model("m"), 8, {})
            assert await turn("", 0) == {"prefill": 9, "one stream": 4, "eight streams": 6}
    assert "".join(ran) == "aabbc" + "abc" * 2


async def test_a_peer_far_behind_is_spared_only_the_runs_where_it_is(idle_arena):
    async def turn_of(name, prefill, one, eight):
        @asynccontextmanager
        async def open_at(setting):
            async def run(shape):
                return {"prefill": prefill, "one stream": one, "eight streams": eight}

            yield run

        peer = Peer(name, {"": (ONE, EIGHT)}, open_at)
        return await engines.at_its_best(idle_arena, peer, Model("m"), 8, first_round)

    first_round = {}
    turns = {"b": await turn_of("b", 1, 5, 4), "c": await turn_of("c", 9, 9, 9)}
    rounds = await idle_arena.in_turn(turns)
    assert [len(figures) for figures in rounds["b"]] == [3, 2, 2]
    line = engines.against_fastest("eight", {"kvrelay": rounds["c"]} | rounds, "eight streams", 1)
    assert "| eight | 9 | 4 (one round) | **9** | 1x |" in report.peers_table([line])


def test_the_headline_is_against_the_peer_that_is_fastest_on_each_measure(tmp_path):
    rounds = {
        "kvrelay": [{"x": 12, "y": 3}, {"x": 30, "y": 3}, {"x": 15, "y": 3}],
        "first": [{"x": 10, "y": 1}, {"x": 10, "y": 9}, {"x": 10, "y": 1}],
        "second": [{"x": 5, "y": 4}, {"x": 99, "y": 4}, {"x": 5, "y": 4}],
    }
    lines = [engines.against_fastest(measure, rounds, measure, 1.3) for measure in "xy"]
    file = tmp_path / "results.json"
    results.save(file, "int8-large", results.RowResult(lines, {}, {"CPU": "any"}, 1))
    text = report.markdown(rows := results.load(file))
    assert "| Measure, in tokens/s | kvrelay | first | second | Ratio |" in text
    assert "| x | 15 | **10** | 5 | 1.5x | 1.2 to 3 | 3 | ≥ 1.3x | yes |" in text
    assert "| y | 3 | 1 | **4** | 0.75x | 0.75 to 0.75 | 3 | ≥ 1.3x | **no** |" in text
    plots.draw(rows, tmp_path)
    assert Image.open(tmp_path / "ratios.png").format == "PNG"


def test_a_speculating_rate_counts_tokens_that_come_together():
    assert speculation.rate_after_first([[1, 2, 2, 2, 3]]) == 2
    assert speculation.rate_after_first([[1, 2, 3], [2, 5, 5]]) == 1


async def test_speculation_that_changes_a_token_stops_the_row(idle_arena, monkeypatch):
    def server(config):
        class Stream:
            stats = SimpleNamespace(drafted_tokens=0, accepted_tokens=0)
            answer = SimpleNamespace(token_ids=(1, 2 + config.speculate), stats=stats)

            async def __aiter__(self):
                for token in self.answer.token_ids:
                    yield Delta("", (token,))

        @asynccontextmanager
        async def stream(prompt, **options):
            yield Stream()

        client = SimpleNamespace(stream=stream)
        return arena.Kvrelay(config.name, [], None, client=client, address="")

    async def kvrelays(*configs):
        return list(map(server, configs))

    monkeypatch.setattr(idle_arena, "kvrelays", kvrelays)
    with pytest.raises(BenchmarkError, match="changed the tokens of round 1"):
        await speculation.on_against_off(idle_arena, speculation.TASKS["json"])
