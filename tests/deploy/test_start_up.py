"""Starting on a host whose caches are damaged or read-only, and being stopped in mid-export."""

import ctypes
import importlib.util
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import psutil
import pytest
from filelock import FileLock
from numba.core import caching
from numba.core.registry import cpu_target

from kvrelay.backends import executorch_runtime
from kvrelay.cli.start_up import compile_ahead
from kvrelay.core import turns
from kvrelay.core.errors import ModelError
from kvrelay.core.job import Job, Prompt
from kvrelay.engine.engine import Engine
from kvrelay.engine.settings import EngineSettings
from kvrelay.export.quantization import Int8Scheme
from kvrelay.export.source import open_source
from kvrelay.export.xnnpack import program_folder
from kvrelay.gateway.models.listing import HostState, Listing, Naming, as_line
from kvrelay.hub.bundle_cache import cached_bundle_path, lock_for, resolve_bundle
from kvrelay.hub.options import ExportOptions
from kvrelay.kernels import kernel_cache
from kvrelay.kernels.llvm import task
from kvrelay.kernels.threads import run_in_turn
from kvrelay.models.pieces import Piece
from tests.families.variants import export, files_of_at_most

KVRELAY = [sys.executable, "-m", "kvrelay.cli"]
KERNEL = """
from numba import carray, int64

def add_one(arguments, index):
    carray(arguments, 1, int64)[0] += 1
"""


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Makes a kernel as a new process would, runs it, and says whether it came from the cache."""
    (tmp_path / "tiny.py").write_text(KERNEL)
    spec = importlib.util.spec_from_file_location("tiny", tmp_path / "tiny.py")
    monkeypatch.setitem(sys.modules, "tiny", module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    monkeypatch.setattr(caching.config, "CACHE_DIR", str(tmp_path / "numba"))
    kernel_cache._warn_once.cache_clear()

    def start():
        kernel, count = task(module.add_one), ctypes.c_int64()
        run_in_turn(kernel.address, ctypes.addressof(count), 3)
        assert count.value == 3
        return bool(kernel.cache_hits)

    return start


def cached(tmp_path):
    files = (path for path in (tmp_path / "numba").rglob("*") if path.is_file())
    return sorted(path for path in files if path.suffix != ".lock")


def test_a_kernel_that_another_process_is_compiling_is_waited_for_only_when_needed(start, tmp_path):
    start()
    (file,) = cached(tmp_path)
    compiled = file.read_bytes()
    file.unlink()
    with ThreadPoolExecutor(1) as thread, FileLock(f"{file}.lock"):
        kernel = task(sys.modules["tiny"].add_one)
        assert not file.exists()
        address = thread.submit(lambda: kernel.address)
        file.write_bytes(compiled)
    run_in_turn(address.result(), ctypes.addressof(count := ctypes.c_int64()), 3)
    assert (count.value, kernel.cache_hits) == (3, 1)


def test_a_kernel_is_compiled_here_if_the_other_process_dies_or_is_stopped(
    start, tmp_path, monkeypatch
):
    start()
    (file,) = cached(tmp_path)
    file.unlink()
    hold = "import fcntl, sys; fcntl.flock(f := open(sys.argv[1]), 2); print(flush=True); input()"
    command = [sys.executable, "-c", hold, f"{file}.lock"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        with monkeypatch.context() as patch:
            patch.setattr(turns, "_PATIENCE_SECONDS", 0)
            assert (start(), start()) == (False, True)
        file.unlink()
        kernel = task(sys.modules["tiny"].add_one)
        other.kill()
    assert not file.exists() and kernel.address and file.exists()


@pytest.mark.parametrize(
    ("backend", "kernels", "busy_cores", "is_cached", "children"),
    [
        ("executorch", None, 1, False, 1),
        ("executorch", "native", 2, False, 0),
        ("executorch", "native", 1, True, 0),
        ("executorch", "xnnpack", 1, False, 0),
        ("eager", None, 1, False, 0),
    ],
)
def test_a_child_compiles_ahead_only_where_that_helps(
    tmp_path, monkeypatch, backend, kernels, busy_cores, is_cached, children
):
    importlib.import_module("kvrelay.kernels.matmul")  # which leaves it in the usual cache
    if not is_cached:
        monkeypatch.setattr(caching.config, "CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("kvrelay.core.resources.usable_cores", lambda: 2)
    monkeypatch.setattr(subprocess, "Popen", popen := Mock())
    compile_ahead(backend, kernels, busy_cores)
    assert [call.args[0][-1] for call in popen.call_args_list] == [
        "import kvrelay.kernels.matmul"
    ] * children


def test_a_damaged_kernel_is_compiled_again(start, tmp_path):
    assert (start(), start()) == (False, True)
    (file,) = cached(tmp_path)
    good = file.read_bytes()
    middle = len(good) // 2
    for data in b"", good[:middle], good[:middle] + bytes([good[middle] ^ 1]) + good[middle + 1 :]:
        file.write_bytes(data)
        assert (start(), start()) == (False, True)


def test_kernels_run_where_they_cannot_be_kept(start, tmp_path, monkeypatch, caplog):
    def read_only(_):
        raise OSError(30, "Read-only file system")

    with files_of_at_most(1000):
        assert (start(), start()) == (False, False)
    monkeypatch.setattr(caching._CacheLocator, "ensure_cache_path", read_only)
    assert (start(), cached(tmp_path), caplog.text.count("NUMBA_CACHE_DIR")) == (False, [], 2)


def test_two_kinds_of_cpu_share_no_file_and_take_none_of_the_others(start, tmp_path, monkeypatch):
    start()
    (ours,) = cached(tmp_path)
    codegen = cpu_target.target_context.codegen()
    triple, cpu, features = codegen.magic_tuple()
    monkeypatch.setattr(codegen, "magic_tuple", lambda: (triple, cpu, f"{features},-sse4a"))
    assert (start(), start()) == (False, True)
    (theirs,) = set(cached(tmp_path)) - {ours}
    theirs.write_bytes(ours.read_bytes())
    assert not start()


def test_without_executorchs_pool_the_kernels_still_have_their_threads(bundle_of, monkeypatch):
    bundle, job = bundle_of("llama"), Job(Prompt(tuple(range(10, 200))), max_tokens=9, logprobs=0)
    expected = list(Engine.load(bundle).generate(job))
    monkeypatch.setattr(executorch_runtime, "_GET_POOL", "no_such_symbol")
    assert list(Engine.load(bundle, EngineSettings(threads=3)).generate(job)) == expected

    together, met = threading.Barrier(3, timeout=60), []
    meet = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_ssize_t)(
        lambda *_: met.append(together.wait())
    )
    executorch_runtime.start_threads(3)(ctypes.cast(meet, ctypes.c_void_p).value, 0, 3)
    assert sorted(met) == [0, 1, 2]


@pytest.mark.slow
def test_a_cache_that_cannot_be_written_to_stops_no_export_elsewhere(
    model_of, exported, tmp_path, monkeypatch
):
    model = str(model_of("llama"))
    expected = exported(model, kernels="xnnpack")
    parts = open_source(model, ExportOptions()).parts()
    folders = [program_folder(p, Int8Scheme()) for _, p in parts if isinstance(p, Piece)]
    lowered = {folder.name: folder for folder in folders}

    def lower(piece, scheme, draft):
        """Lowering takes seconds, and has been done."""
        for file in lowered.pop(program_folder(piece, scheme).name).iterdir():
            (draft / file.name).write_bytes(file.read_bytes())

    (tmp_path / "file").touch()  # below which not even root can write
    monkeypatch.setenv("KVRELAY_CACHE", str(tmp_path / "file" / "cache"))
    monkeypatch.setitem(sys.modules, "kvrelay.export.lowering", type("", (), {"lower": lower}))
    assert export(model, tmp_path / "out", "executorch", kernels="xnnpack").files == expected.files
    with pytest.raises(ModelError, match=r"cannot be written to .* set KVRELAY_CACHE"):
        resolve_bundle(model, None)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "config", "cause"),
    [
        (["export", "--out=out"], {"model_type": "gpt2"}, "'gpt2' is not supported"),
        (["run", "--"], {"model_type": "qwen4_moe"}, "hyper-connections"),
        (["serve", "--port=0", "--no-http"], {"model_type": "llama"}, "no model.safetensors"),
    ],
)
def test_an_unsupported_model_is_refused_before_torch_loads(tmp_path, command, config, cause):
    (tmp_path / "config.json").write_text(json.dumps(config))
    for name in "torch", "transformers":
        (tmp_path / f"{name}.py").write_text(f"raise SystemExit('{name} was imported')")
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    done = subprocess.run(
        [*KVRELAY, *command, tmp_path, *["Hi"] * ("run" in command)],
        env=os.environ | {"PYTHONPATH": path},
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1 and cause in done.stderr and done.stderr.count("\n") == 1


def test_a_gateway_refuses_a_changed_prompt_folder(bundle_of, tmp_path):
    settings = shutil.copytree(bundle_of("llama").path, tmp_path / "copy") / "prompt/settings.json"
    settings.write_text(settings.read_text().replace('"bos_count": 0', '"bos_count": 1'))
    command = [*KVRELAY, "gateway", tmp_path / "copy", "--port=0", "--decode=127.0.0.1:1"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert "is damaged: prompt/settings.json does not match its checksum" in done.stderr


@pytest.mark.parametrize("is_open", [False, True])
def test_a_gateway_under_serve_opens_its_ports_only_once_it_is_told_to(bundle_of, is_open):
    bundle = bundle_of("llama")
    listing = Listing(Naming("a"), str(bundle.path), bundle.fingerprint.digest)
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.sendall(as_line(HostState(1, [listing], [], [], "127.0.0.1:1", is_open)))
        ours.shutdown(socket.SHUT_WR)
        command = [*KVRELAY, "gateway", "--port=0", "--supervised", f"--hosted={theirs.fileno()}"]
        done = subprocess.run(
            command, input=b"", capture_output=True, timeout=60, pass_fds=[theirs.fileno()]
        )
    assert (done.returncode, done.stdout.count(b'"pid"')) == (0, is_open)


def test_an_export_ends_when_its_parent_is_killed(model_of, tmp_path, monkeypatch):
    """The lock that is held here would keep it waiting for ever."""
    monkeypatch.setenv("KVRELAY_CACHE", str(tmp_path))
    model = str(model_of("llama"))
    with (
        lock_for(cached_bundle_path(model, ExportOptions())),
        subprocess.Popen(
            [*KVRELAY, "serve", model, "--port=0", "--no-http"], stderr=subprocess.PIPE
        ) as serve,
    ):
        while not (children := psutil.Process(serve.pid).children()):
            assert serve.poll() is None
            time.sleep(0.05)
        serve.kill()
        try:
            serve.communicate(timeout=60)  # the export has the other end of this pipe too
        except subprocess.TimeoutExpired:
            children[0].kill()
            raise
