"""The comparison with the bare engines, int4 and speculation: parsing, arithmetic and fairness."""

import json
import os
import struct
import sys
from contextlib import asynccontextmanager
from dataclasses import fields, replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from benchmarks import divergence
from benchmarks.compare import (
    arena,
    machine,
    plots,
    processes,
    random_gpt_oss,
    report,
    results,
    work,
)
from benchmarks.compare.peers import batched_bench, gguf, llama_streams, openvino, perplexity
from benchmarks.compare.peers.peer import EVERY_KIND, Peer, Shape
from benchmarks.compare.rows import engines, experts, kv_error, kv_types, photo, speculation
from benchmarks.compare.rows.engines import EIGHT, ONE, SHORT_PROMPTS
from benchmarks.compare.setup import BenchmarkError, Model, Setup
from kvrelay.bench.targets import RequestTiming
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


def test_stored_logits_are_read_back_as_their_log_probabilities(tmp_path):
    logits = 6 * torch.randn(2, 8, 33, generator=torch.Generator().manual_seed(0))
    windows = [tuple(range(8)), tuple(range(8, 16))]
    divergence.store_windows(tmp_path / "stored", windows, list(logits))
    tokens, stored = zip(*divergence.stored_windows(tmp_path / "stored"), strict=True)
    assert list(tokens) == windows
    expected = logits[:, 4:7].log_softmax(-1)
    floored = expected.clamp(min=expected.amax(-1, keepdim=True) - 16)
    assert (floored > expected).any()
    torch.testing.assert_close(torch.stack(stored), floored, atol=2e-4, rtol=0)


def test_each_stream_of_a_mixture_of_experts_has_a_passage_of_its_own_and_no_bias():
    prompts = partial(experts.passages, tuple(range(600)))
    queries = experts.queries(prompts, EIGHT, 5, "")
    assert [query.prompt for query in queries] == prompts(EIGHT)
    assert len({token for query in queries for token in query.prompt}) == 8 * 32
    assert not any(query.logit_bias for query in queries)
    with pytest.raises(BenchmarkError, match="255 tokens is too short"):
        experts.passages(tuple(range(255)), EIGHT)


def test_a_peer_whose_streams_are_alike_or_unlike_the_other_peers_stops_the_row():
    answers = llama_streams.Answers()

    def rates(written):
        answer = {"prompt_seconds": 1, "step_seconds": 0.5, "written": written}
        return answers.rates(f"loaded\n{json.dumps(answer)}\n", Shape(2, 4, 1))

    assert rates([[1, 2], [1, 3]]) == rates([[1, 2], [5, 3]]) == {"2 streams": 4}
    with pytest.raises(BenchmarkError, match="wrote the same tokens"):
        rates([[1, 2], [1, 2]])
    with pytest.raises(BenchmarkError, match="continue the same prompts differently"):
        rates([[4, 2], [5, 3]])


@pytest.mark.slow
def test_transformers_reads_the_random_models_mxfp4_as_the_values_that_were_rounded():
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    values = torch.randn(64, 32, generator=torch.Generator().manual_seed(0))
    blocks, exponents = random_gpt_oss.to_mxfp4(values)
    scales = (exponents + 127).to(torch.uint8)
    read = convert_moe_packed_tensors(blocks.view(1, 64, 1, 16), scales.view(1, 64, 1))[0].T
    # The widest step, from 4 to 6, is twice a group's scale.
    assert ((read - values).abs() <= exponents.exp2()[:, None]).all()
    assert (read - values).norm() < 0.15 * values.norm()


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


def peer_of(name, speeds, ran, kinds=None):
    """`speeds` has each setting's prefill, one stream and eight streams. Runs are put in `ran`."""

    @asynccontextmanager
    async def open_at(setting):
        async def run(shape):
            ran.append(setting)
            rates = zip(("prefill", "one stream", "eight streams"), speeds[setting], strict=True)
            return {measure: rate for measure, rate in rates if measure in shape.titles}

        yield run

    return Peer(name, dict.fromkeys(speeds, EVERY_KIND) | (kinds or {}), open_at)


async def test_each_measure_runs_at_its_own_best_setting_and_the_trial_is_remembered(idle_arena):
    speeds, ran = {"a": (9, 1, 2), "b": (3, 4, 5), "c": (0, 0, 6)}, []
    peers = [peer_of("peer", speeds, ran, {"c": ("batch",)})]
    for _ in range(2):
        async with idle_arena.row():
            turns = await engines.at_their_best(idle_arena, peers, Model("m"), 8, SHORT_PROMPTS)
            assert await turns["peer"]("", 0) == {"prefill": 9, "one stream": 4, "eight streams": 6}
    assert "".join(ran) == "aabbc" + "abc" * 2


async def test_another_prompt_length_or_cpu_has_a_trial_of_its_own(idle_arena, monkeypatch):
    ran = []
    peers = [peer_of("peer", dict.fromkeys("abc", (1, 1, 1)), ran, {"c": ("short",)})]
    for cpu, shape in ("x", ONE), ("x", Shape(1, 7000, 24)), ("x", ONE), ("y", ONE):
        monkeypatch.setattr(machine, "this_cpu", lambda cpu=cpu: cpu)
        await engines.at_their_best(idle_arena, peers, Model("m"), 8, [shape])
    assert "".join(ran) == "abc" + "ab" + "abc"


async def test_a_peer_far_behind_is_spared_only_the_runs_where_it_is(idle_arena):
    peers = [peer_of("b", {"": (1, 5, 4)}, []), peer_of("c", {"": (9, 9, 9)}, [])]
    turns = await engines.at_their_best(idle_arena, peers, Model("m"), 8, SHORT_PROMPTS)
    rounds = await idle_arena.in_turn(turns)
    assert [len(figures) for figures in rounds["b"]] == [3, 2, 2]
    line = engines.against_fastest("eight", {"kvrelay": rounds["c"]} | rounds, "eight streams", 1)
    assert "| eight | 9 | 4 (one round) | **9** | 1x |" in report.peers_table([line])


async def test_a_trial_ends_early_only_on_the_shape_where_the_peer_is_hopeless(idle_arena):
    speeds, ran = {"a": (1, 1, 1), "b": (1, 3, 2), "c": (20, 20, 20)}, []
    peers = [peer_of("slow", speeds, ran), peer_of("fast", {"": (9, 9, 9)}, [])]
    turns = await engines.at_their_best(idle_arena, peers, Model("m"), 8, SHORT_PROMPTS)
    rounds = await idle_arena.in_turn(turns)
    contended = {"prefill": 20, "one stream": 20}
    assert rounds["slow"] == [contended | {"eight streams": 2}, contended, contended]
    assert "".join(ran) == "aabbc" + "ccc"

    idle_arena.setup = replace(idle_arena.setup, drop_below=0)
    turns = await engines.at_their_best(idle_arena, peers, Model("m"), 8, SHORT_PROMPTS)
    assert (await turns["slow"]("", 0))["eight streams"] == 20


@pytest.mark.parametrize(
    ("settings", "eight_bits"),
    [
        (batched_bench.LLAMA_CPP_SETTINGS, "-ctk q8_0 -ctv q8_0"),
        (batched_bench.IK_LLAMA_SETTINGS, "-ctk q8_0 -ctv q8_0"),
        (openvino._SETTINGS, "KV_CACHE_PRECISION=u8"),
    ],
)
def test_the_settings_that_no_trial_skips_have_both_types_of_kv(settings, eight_bits):
    first = list(settings.items())[:2]
    assert {eight_bits in setting for setting, _ in first} == {True, False}
    assert [kinds for _, kinds in first] == [EVERY_KIND] * 2


@pytest.fixture
def photos(idle_arena, monkeypatch):
    """The pictures that each side saw. OpenVINO is fastest at its last setting."""
    seen = SimpleNamespace(ours=[], theirs=[], their_tokens=80)

    async def ask(query):
        seen.ours.append(query.image)
        return RequestTiming(0, [0.25], prompt_tokens=80)

    async def kvrelays(config):
        return [SimpleNamespace(ask=ask)]

    async def first_token(setting, query):
        seen.theirs.append(query.image)
        return 0.5 if setting == openvino.PHOTO_SETTINGS[-1] else 1, seen.their_tokens

    @asynccontextmanager
    async def open_for_photos(setup, model):
        yield first_token

    idle_arena.setup = replace(idle_arena.setup, vision=Model("v"))
    monkeypatch.setattr(idle_arena, "kvrelays", kvrelays)
    monkeypatch.setattr(openvino, "open_for_photos", open_for_photos)
    return seen


async def test_both_sides_see_each_rounds_new_photo_and_it_has_its_own_table(idle_arena, photos):
    lines = await photo.against_openvino(idle_arena)
    assert photos.ours[-3:] == photos.theirs[-3:]
    assert len(set(photos.ours)) == len(photos.ours)
    rates = [engines.against_fastest("x", {"kvrelay": [{"x": 2}], "p": [{"x": 1}]}, "x", None)]
    rows = {"photo": lines, "int8-large": rates}
    text = report.markdown({name: results.RowResult(x, {}, {}, 1) for name, x in rows.items()})
    assert "| Measure, in tokens/s | kvrelay | p | Ratio |" in text
    assert "| Measure, in ms | kvrelay | OpenVINO | Ratio |" in text
    assert "one tile | 250 | **500** | 2x lower | 2 to 2 | 3 | ≥ 1.5x | yes |" in text


async def test_a_photos_prompt_of_another_length_stops_the_row(idle_arena, photos):
    photos.their_tokens = 81
    with pytest.raises(BenchmarkError, match="prompts differ in length"):
        await photo.against_openvino(idle_arena)


async def test_eight_bit_kv_is_timed_against_float16(idle_arena, monkeypatch):
    def server(config):
        slowness = {"--kv-dtype=int8": 1, "--kv-dtype=float16": 3}[config.flags[0]]

        async def ask(query, patience):
            return RequestTiming(0, [slowness * (1 + n) for n in range(query.max_tokens)])

        return SimpleNamespace(ask=ask, flags=config.flags)

    async def kvrelays(*configs):
        return list(map(server, configs))

    idle_arena.setup = replace(idle_arena.setup, quality=Model("q"), long_runs=1)
    monkeypatch.setattr(idle_arena, "kvrelays", kvrelays)
    assert [line.ratios for line in await kv_types.speed(idle_arena)] == [[3], [3]]


async def test_each_models_added_kl_is_judged_at_both_lengths(idle_arena, monkeypatch):
    def mean_kl(model, tokens):
        return 0.002 if (model, tokens) == ("t", 8000) else 0.0005

    async def bundle_of(setup, model):
        text = SimpleNamespace(context=8192 if model.name == "t" else 32_768)
        return SimpleNamespace(config=SimpleNamespace(text=text))

    monkeypatch.setattr(kv_error.bundles, "bundle_of", bundle_of)
    monkeypatch.setitem(sys.modules, "benchmarks.attention_error", SimpleNamespace(mean_kl=mean_kl))
    models = {"quality": Model("q"), "text": Model("t"), "vision": Model("v")}
    idle_arena.setup = replace(idle_arena.setup, **models)
    lines = await kv_error.added_kl(idle_arena)
    assert len(lines) == 6
    assert [line.title for line in lines if not line.goal.met_by(line.ratio)] == [
        "t: KL added by 8-bit attention at 8,000 tokens"
    ]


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
