"""The comparison's arithmetic, fairness checks and report. None of this starts a server."""

from contextlib import asynccontextmanager
from dataclasses import fields
from types import SimpleNamespace

import pytest
from PIL import Image

from benchmarks.compare import __main__ as cli
from benchmarks.compare import arena, arithmetic, catalog, loads, plots, report, results
from benchmarks.compare.results import Goal, Line, RowResult, Side
from benchmarks.compare.rows.gaps import gaps_during
from benchmarks.compare.rows.goodput import waiting_seconds
from benchmarks.compare.servers import PeerConfig, Server
from benchmarks.compare.setup import BenchmarkError, Model, Setup
from kvrelay.bench.targets import RequestTiming
from kvrelay.bench.workloads import Query
from kvrelay.core.config import TextConfig
from kvrelay.core.layers import AttentionLayer, Experts, Heads, Rotary


def line(ours, theirs, **goal):
    return Line(
        "Speed", "ms", Side("kvrelay split", ours), Side("llama-server", theirs), Goal(**goal)
    )


def test_the_ratio_is_the_median_of_pairs_and_not_of_medians():
    assert line([1, 4, 9], [1, 1, 3]).ratio == 3
    assert line([1, 4, 9], [2, 2, 90], sooner=True).ratios == [2, 0.5, 10]


def test_a_decode_rate_ignores_tokens_from_before_the_last_stream_began():
    early, late = RequestTiming(0, [1, 5, 9, 10, 10.5, 11]), RequestTiming(0, [10, 11, 12, 20])
    assert loads.total_rate([early, late], steps=2) == 2 + 1


def test_gaps_count_if_they_overlap_the_arrivals():
    assert gaps_during([RequestTiming(0, [0, 1, 3, 6, 10, 15])], start=2, end=7) == [2, 3, 4]


def test_overlapping_waits_count_once():
    assert (
        waiting_seconds(
            [
                RequestTiming(9, [10]),
                RequestTiming(0, [4]),
                RequestTiming(1, [2]),
                RequestTiming(3, [6]),
            ]
        )
        == 7
    )


def test_the_arithmetic_of_smollm2_135m():
    layer = AttentionLayer(Heads(9, 3, 64), 1536, Rotary(1e5))
    text = TextConfig(576, 49152, 8192, 1e-5, (layer,) * 30)
    published, norms = 134_515_008, 61 * 576
    assert arithmetic.bytes_per_token(text, context=2) == published - norms + 2 * 30 * 3 * (
        64 + 64 + 8
    )


def test_the_arithmetic_of_granites_experts_counts_only_those_chosen():
    layer = AttentionLayer(Heads(16, 8, 64), 0, Rotary(1e5), experts=Experts(32, 8, 512))
    text = TextConfig(1024, 49155, 8192, 1e-6, (layer,) * 24)
    published, norms, routers = 1_334_628_352, 49 * 1024, 24 * 32 * 1024
    unchosen = 24 * (32 - 8) * 3 * 1024 * 512
    assert arithmetic.bytes_per_token(text, context=0) == published - norms - routers - unchosen


def test_a_token_reads_its_share_of_a_bundles_experts_and_none_of_its_tower():
    def piece(options, **sizes):
        tensors = {name: {"shape": [2, size], "dtype": "float32"} for name, size in sizes.items()}
        return {"options": options, "tensors": tensors}

    routed = {"experts": {"count": 8, "chosen": 2}}
    pieces = {
        "text.0.out": piece(routed, experts_gain=1, **{"experts.panels": 40}),
        "text.head": piece({}, data=100),
        "vision.0": piece({}, data=1000),
    }
    assert arithmetic.weights_read(SimpleNamespace(pieces=pieces)) == 8 * (1 + 10 + 100)


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ({"cached_tokens": 1}, "in its cache"),
        ({"prompt_tokens": 4}, "counted 4 of 3"),
        ({"generated_tokens": 1}, "sent 1 tokens"),
        ({"tokens": [1.0]}, "in 1 chunks"),
    ],
)
async def test_an_answer_that_would_be_unfair_stops_the_row(answer, cause):
    async def stream(query, timing):
        right = {"prompt_tokens": 3, "generated_tokens": 2, "tokens": [1.0, 2.0]}
        vars(timing).update(right | answer)

    server = Server("peer", [], SimpleNamespace(stream=stream))
    with pytest.raises(BenchmarkError, match=cause):
        await server.ask(Query((1, 2, 3), max_tokens=2))


@pytest.fixture
def idle_arena(monkeypatch):
    async def nothing(*_):
        pass

    monkeypatch.setattr(arena.Arena, "settle", nothing)
    monkeypatch.setattr(arena, "_warm_up", nothing)
    return arena.Arena(Setup(**{f.name: None for f in fields(Setup)} | {"runs": 3, "tune": True}))


async def test_the_sides_take_turns_and_share_each_pairs_requests(idle_arena):
    calls = []

    async def probe(server, content, run):
        calls.append((server.name, content))
        return {"n": len(calls)}

    pairs = await idle_arena.paired(Server("a", [], None), Server("b", [], None), probe)
    names, contents = zip(*calls, strict=True)
    assert "".join(names) == "abbaab"
    assert contents[::2] == contents[1::2]
    assert len(set(contents)) == 3
    assert pairs.line("n", "", "", Goal()).ours.values == [1, 4, 5]


async def test_another_number_of_tiles_stops_the_row(idle_arena):
    async def probe(server, content, run):
        return {}

    with pytest.raises(BenchmarkError, match="cut the image differently"):
        await idle_arena.paired(Server("a", [], None, {214}), Server("b", [], None, {280}), probe)


async def test_the_peer_runs_at_the_best_settings_tried(idle_arena, monkeypatch):
    running = []

    @asynccontextmanager
    async def start_peer(config, setup):
        running.append(config)
        yield Server("llama-server", config.flags(), config)
        running.remove(config)

    async def cost(server, content):
        return server.target.flash_attention + {32: 5, 16: 3, 64: 4}[server.target.batch]

    monkeypatch.setattr(arena, "start_peer", start_peer)
    first = PeerConfig(Model("m"), 2, 1, 1024, batch=32)
    async with idle_arena.row():
        best = await idle_arena.best_peer(
            first, {"flash_attention": [False], "batch": [16, 64]}, cost
        )
        assert running == [best.target]
    assert not running
    assert "-fa off --no-cache-prompt" in idle_arena.notes["llama-server"]
    assert "-b 16 -ub 16" in idle_arena.notes["llama-server"]


def test_rows_merge_into_one_file_and_the_report_shows_losses(tmp_path):
    file = tmp_path / "results.json"
    for name, each in [
        ("image", line([9], [9])),
        ("gaps", line([10, 20], [30, 80], at_least=5, sooner=True)),
        ("image", line([2], [1], at_least=2)),
        ("goodput", line([1], [0])),
    ]:
        results.save(file, name, RowResult([each], {}, {"CPU": "any"}, 1))
    rows = results.load(file)
    text = report.markdown(rows)
    assert "| Speed | 15 ms (split) | 55 ms | 3.5x lower | 3 to 4 | 2 | ≥ 5x | **no** |" in text
    assert "| Speed | 2 ms (split) | 1 ms | 2x |  | 1 | ≥ 2x | yes |" in text
    assert "9 ms" not in text
    plots.draw(rows, tmp_path)
    assert [Image.open(tmp_path / png).format for png in ("server.png", "split.png")] == ["PNG"] * 2


def test_rows_are_chosen_by_name_or_group():
    assert [row.name for row in catalog.select("long,image")] == ["image", "split-goodput", "large"]
    assert [row.name for row in catalog.select("int4")] == ["int4-large", "int4-small"]
    assert {row.name for row in catalog.select("scorecard")} == {
        *("int4-large", "int8-large", "context-large", "context-small"),
        *("photo", "startup", "kv-speed", "kv-error"),
    }
    with pytest.raises(BenchmarkError, match="no row is called 'imag'"):
        catalog.select("imag")


@pytest.mark.parametrize("rows", [None, "headline", "all"])
def test_a_server_and_models_of_ones_own_need_no_folders(rows, tmp_path, monkeypatch):
    async def measure(chosen, setup, file):
        assert (setup.llama_server, setup.text.gguf) == (tmp_path / "server", tmp_path / "gguf")
        return [row.name for row in chosen]

    monkeypatch.setattr(cli, "_measure", measure)
    with pytest.raises(BenchmarkError, match=r"these rows failed.*prefill-1.*goodput"):
        cli.command(
            llama_server=tmp_path / "server", gguf=tmp_path / "gguf", rows=rows, out=tmp_path
        )
