"""An interrupted export goes on from its last finished piece, and gives the same bytes."""

import json
import random
import shutil
import signal
import subprocess
import sys
from contextlib import suppress

import pytest
from typer.testing import CliRunner

from kvrelay.cli.main import app
from kvrelay.core.bundle import MANIFEST, BackendName, Bundle, is_exported
from kvrelay.core.errors import ModelError
from kvrelay.export.exporter import export_bundle
from kvrelay.export.journal import Journal
from kvrelay.hub.bundle_cache import beside, cached_bundle_path
from kvrelay.hub.drafts import Draft
from kvrelay.hub.options import ExportOptions
from kvrelay.models.recipes import QuaRot
from tests.families.variants import copy_with, files_of_at_most
from tests.release.cases import FOLDER
from tests.support.hub import files_of
from tests.support.tiny_encoders import write_tiny_encoder

pytestmark = pytest.mark.filterwarnings("ignore:Resuming")
slow = pytest.mark.slow


def export(model, out, backend="executorch", stop_at=None, **options):
    """The steps that it began."""
    begun = []

    def progress(name, *_):
        if name == stop_at:
            raise KeyboardInterrupt
        begun.append(name)

    with suppress(KeyboardInterrupt):
        options = ExportOptions(BackendName(backend), **options)
        export_bundle(str(model), out, options, progress=progress)
    return begun


def assert_same(out, whole):
    """The manifest has every file's SHA-256."""
    Bundle.open(out).verify()
    assert (out / MANIFEST).read_bytes() == (whole.path / MANIFEST).read_bytes()
    assert not Draft(out).folder.exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "backend"),
    [
        ("llama", "executorch"),
        ("gemma4", "eager"),
        pytest.param("smolvlm", "executorch", marks=slow),
        pytest.param("llama", "exported", marks=slow),
    ],
)
def test_stopped_before_each_step_it_is_the_same(model_of, bundle_of, tmp_path, family, backend):
    whole, out = bundle_of(family, backend), tmp_path / "out"
    first, *names = whole.pieces
    for before, stop_at in zip([first, *names], [*names, "tables 0%"], strict=True):
        assert export(model_of(family), out, backend, stop_at) == [before]
    export(model_of(family), out, backend, "done")
    assert export(model_of(family), out, backend) == ["done"]
    assert_same(out, whole)


def test_the_recipe_is_not_run_again_for_finished_pieces(model_of, tmp_path, monkeypatch):
    export(model_of("llama"), tmp_path / "out", stop_at="text.head")
    monkeypatch.delattr(QuaRot, "layer")
    monkeypatch.delattr(QuaRot, "opening")
    assert export(model_of("llama"), tmp_path / "out")[-1] == "done"


@pytest.mark.parametrize(("seed", "options"), [(1, {}), (0, {"dtype": "float16"})])
def test_what_other_inputs_left_is_not_taken(model_of, bundle_of, tmp_path, seed, options):
    export(model_of("llama", seed), tmp_path / "out", "eager", "done", **options)
    assert export(model_of("llama"), tmp_path / "out", "eager")[0] == "text.0.in"
    assert_same(tmp_path / "out", bundle_of("llama", "eager"))


def test_a_full_disk_loses_only_the_piece_in_hand(model_of, bundle_of, tmp_path):
    whole, out = bundle_of("llama"), tmp_path / "out"
    offset = min(each["offset"] for each in whole.pieces["text.1.out"]["tensors"].values())
    with pytest.raises(OSError, match=r"weights\.bin"), files_of_at_most(offset + 100):
        export(model_of("llama"), out)
    assert export(model_of("llama"), out)[0] == "text.1.out"
    assert_same(out, whole)


@pytest.mark.parametrize("seed", range(40))
def test_a_journal_keeps_just_the_steps_before_any_damage(tmp_path, seed):
    rng, path, folder = random.Random(seed), tmp_path / "journal", tmp_path / "files"
    folder.mkdir()

    def state():
        return {each: each.read_bytes() for each in (path, *folder.iterdir())}

    journal = Journal(path, folder, "inputs")
    states = [state()]
    for step in range(5):
        with (folder / rng.choice("abc")).open("ab") as file:
            file.write(rng.randbytes(rng.randint(1, 50)))
        journal.finish(str(step), step)
        states.append(state())
    victim, data = rng.choice(sorted(states[-1].items()))
    at = rng.randrange(len(data))
    flipped = data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]
    damaged = rng.choice([data[:at], flipped, data + b"torn", None])
    victim.unlink() if damaged is None else victim.write_bytes(damaged)
    good = [each for each in states if (damaged or b"").startswith(each.get(victim, b""))]
    assert list(Journal(path, folder, "inputs").finished.values()) == [*range(len(good) - 1)]
    assert state() == good[-1]


@pytest.mark.parametrize("is_cached", [True, False], ids=["in the cache", "with --out"])
def test_the_cache_lists_and_removes_what_is_left(model_of, monkeypatch, tmp_path, is_cached):
    monkeypatch.setenv("KVRELAY_CACHE", str(tmp_path / "cache"))
    model, run = str(model_of("llama")), CliRunner().invoke
    out = cached_bundle_path(model, ExportOptions()) if is_cached else tmp_path / "mine" / "out"
    export(model, out, "eager", "text.0.out", max_seq_length=64)
    (entry,) = json.loads(run(app, ["cache", "list", "--json"]).stdout)["bundles"]
    assert entry["size"] > 0 and entry["path"] == str(Draft(out).folder)
    assert (entry["state"], entry["model"]) == ("interrupted", model)
    assert entry["options"] == ["--max-seq-length=64"]
    assert run(app, ["cache", "remove", model if is_cached else entry["name"]]).exit_code == 0
    assert {path.suffix for path in tmp_path.rglob("*") if path.is_file()} == {".lock"}


def test_an_export_that_finished_nothing_leaves_nothing(model_of, tmp_path):
    export(model_of("llama"), tmp_path / "out", "eager", "text.0.in")
    assert not any(path.is_dir() for path in tmp_path.iterdir())


def test_a_model_that_no_bundle_can_hold_is_refused_before_any_work(model_of, tmp_path):
    model = copy_with(model_of("llama"), tmp_path / "model", {"max_position_embeddings": 1 << 25})
    with pytest.raises(ModelError, match="cannot be exported: context is 33554432"):
        export(model, tmp_path / "out", "eager")
    assert not (tmp_path / "out").exists()
    assert export(model, tmp_path / "out", "eager", "text.0.out", max_seq_length=64)


@pytest.mark.parametrize(
    "mishap", [None, "damaged", "killed in the swap", "killed after it", "emptied"]
)
def test_a_replaced_bundle_leaves_the_users_own_files(model_of, bundle_of, tmp_path, mishap):
    out, whole = (
        shutil.copytree(bundle_of("llama").path, tmp_path / "out"),
        bundle_of("llama", "eager"),
    )
    (out / ".git").mkdir()
    for name in (own := ("README.md", ".git/HEAD", "mine.pte", "text.txt")):
        (out / name).write_text(name)
    if mishap == "damaged":
        (out / MANIFEST).write_text("{")
    elif mishap:
        out.rename(beside(out, "old"))
    if mishap == "killed after it":
        shutil.copytree(whole.path, out)
    elif mishap == "emptied":
        out.mkdir()
    export(model_of("llama"), out, "eager")
    assert_same(out, whole)
    assert files_of(out) == files_of(whole.path) | {name: name.encode() for name in own}
    assert not beside(out, "old").exists()


def test_no_file_of_a_released_bundle_is_taken_for_the_users():
    names = {path.name for it in FOLDER.rglob(MANIFEST) for path in it.parent.iterdir()}
    assert {name for name in names if not is_exported(name)} == set() != names


@pytest.mark.slow
@slow
def test_a_calibrated_encoder_resumes_to_the_same_bytes(tmp_path):
    model = write_tiny_encoder("bert", tmp_path / "model")
    export(model, tmp_path / "whole")
    export(model, tmp_path / "out", stop_at="text.1.out")
    assert export(model, tmp_path / "out")[0] == "text.1.out"
    assert_same(tmp_path / "out", Bundle.open(tmp_path / "whole"))


KILLED = """
import os, signal, sys
from pathlib import Path
from kvrelay.export import exporter, journal
finish = journal.Journal.finish
def killed(self, step, *result):
    if step == "text.1.out":
        os.kill(os.getpid(), signal.SIGKILL)
    finish(self, step, *result)
journal.Journal.finish = killed
exporter.export_bundle(sys.argv[1], Path(sys.argv[2]))
"""


@slow
def test_killed_after_a_write_the_command_resumes(model_of, bundle_of, tmp_path):
    model, out = str(model_of("llama")), tmp_path / "out"
    killed = subprocess.run([sys.executable, "-c", KILLED, model, out], check=False)
    assert killed.returncode == -signal.SIGKILL
    command = [sys.executable, "-m", "kvrelay.cli", "export", model, "--out", out]
    said = subprocess.run(command, check=True, capture_output=True, text=True).stderr
    assert "It will take about" in said and "Resuming an interrupted export: 2 of" in said
    assert_same(out, bundle_of("llama"))
