"""What an export says of its time and disk before it starts, and of its progress."""

import errno
import os
import shutil
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import huggingface_hub
import pytest

from kvrelay.cli.terminal.export_progress import ExportDisplay
from kvrelay.core.bundle import TABLES, BackendName
from kvrelay.core.errors import ModelError
from kvrelay.export import estimate as estimates
from kvrelay.export.estimate import Countdown, Estimate, estimate_of
from kvrelay.export.exporter import export_bundle
from kvrelay.hub import files
from kvrelay.hub.options import ExportOptions, ExportWarning

EAGER = ExportOptions(BackendName.EAGER)


def show_all(total):
    with closing(ExportDisplay("Exporting [b]:smile:")) as display:
        display.announce(Estimate(12_300_000_000, 4_000_000, {"text.0.out": 600}))
        for done in (0, *range(total + 1)):
            display.show("text.0.out", done, total, 100 * (total - done))


def test_a_log_gets_a_few_plain_lines(capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "0")
    show_all(103)
    heading, needs, *lines = capsys.readouterr().err.splitlines()
    assert heading == "Exporting [b]:smile:"
    assert needs == "It will take about 10 minutes and 12.3 GB of disk, after a download of 4.0 MB"
    assert [line.partition(" parts in ")[0] for line in lines] == [
        f"Exported {done} of 103" for done in (21, 42, 62, 83, 103)
    ]
    assert lines[0].endswith("; about 2.3 hours left") and "left" not in lines[-1]


def test_a_terminal_gets_a_bar(capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    show_all(7)
    shown = capsys.readouterr().err
    assert "7/7" in shown and "Exported" not in shown


def test_the_time_left_follows_the_real_pace(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr(estimates, "time", clock)
    countdown = Countdown(Estimate(0, 0, {"a": 500, "b": 1000, "c": 2000}), ["a"])
    assert countdown.seconds_left(["a"]) == 3000
    clock.monotonic = lambda: 3000
    assert countdown.seconds_left(["a", "b"]) == pytest.approx(6000, rel=0.01)


@pytest.mark.parametrize("family", ["llama", "gemma4", "qwen3_5", "gpt_oss"])
def test_the_estimate_has_the_pieces_and_the_size_of_the_bundle(bundle_of, family):
    bundle = bundle_of(family, "eager")
    config = replace(bundle.config, vision=None)
    estimate = estimate_of(config, 0, None, EAGER)
    pieces = [name for name in bundle.pieces if name.startswith("text.")]
    assert set(estimate.steps) == {*pieces, TABLES}
    names = [TABLES, *(bundle.pieces[name]["weights"] for name in pieces)]
    size = sum(bundle.files[name].size for name in names)
    assert estimate.bundle_bytes == pytest.approx(size, rel=0.1)


@pytest.fixture
def hub(model_of, tmp_path, monkeypatch):
    """A Hub with one model, whose weights it says are 5 GB. Gives the files that were fetched."""
    snapshot, fetched = tmp_path / "snapshots" / ("a" * 40), []
    snapshot.mkdir(parents=True)

    def download(model, revision, patterns, ignored=None):
        for path in (path for pattern in patterns for path in model_of("llama").glob(pattern)):
            fetched.append(shutil.copy(path, snapshot).rpartition("/")[2])
        return snapshot

    monkeypatch.setattr(files, "download", download)
    monkeypatch.setattr(files, "_size_to_fetch", lambda *_: 5 * 10**9)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(snapshot.parent))
    return fetched


def free_disk(monkeypatch, size):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=size))


def test_a_hub_model_is_announced_before_its_weights_are_fetched(hub, tmp_path, monkeypatch):
    said = []

    def announce(estimate):
        said.append((estimate.download_bytes, "model.safetensors" in hub))

    free_disk(monkeypatch, 6 * 10**9)
    for _ in range(2):
        export_bundle("org/model", tmp_path / "out", EAGER, announce=announce)
    assert said == [(5 * 10**9, False), (0, True)]


def test_a_local_model_needs_no_access_to_the_hubs_cache(model_of, tmp_path, monkeypatch):
    def stat(path, real=os.stat, **options):  # a folder's mode would not stop root
        if str(path).startswith(f"{tmp_path}/locked/"):
            raise PermissionError(errno.EACCES, "Permission denied")
        return real(path, **options)

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", f"{tmp_path}/locked/hub")
    monkeypatch.setattr(os, "stat", stat)
    assert export_bundle(str(model_of("llama")), tmp_path / "out", EAGER).pieces


def test_a_disk_too_small_for_the_download_is_refused_before_it(hub, tmp_path, monkeypatch):
    free_disk(monkeypatch, 4 * 10**9)
    with pytest.raises(ModelError, match=r"5.0 GB for its download and its bundle.*4.0 GB free"):
        export_bundle("org/model", tmp_path / "out", EAGER)
    assert "model.safetensors" not in hub


def test_a_resumed_export_needs_room_only_for_the_rest(model_of, bundle_of, tmp_path, monkeypatch):
    def stop(name, *_):
        if name == "text.head":
            raise KeyboardInterrupt

    model, out, whole = str(model_of("llama")), tmp_path / "out", bundle_of("llama", "eager")
    with pytest.raises(KeyboardInterrupt):
        export_bundle(model, out, EAGER, progress=stop)
    size = estimate_of(whole.config, 0, None, EAGER).bundle_bytes
    free_disk(monkeypatch, size - 1000)
    with pytest.raises(ModelError, match=r"needs about .* for its bundle.*--out or KVRELAY_CACHE"):
        export_bundle(model, tmp_path / "other", EAGER)
    with pytest.warns(ExportWarning, match="Resuming"):
        assert export_bundle(model, out, EAGER).files == whole.files
