"""Loaded runners, shared between tests and reset for each."""

import functools
import subprocess
import sys
from pathlib import Path

import pytest

from kvrelay.runner import LlavaRunner, MultimodalRunner, TextLLMRunner
from tests.runners.cases import CHUNK

RUNNERS = {
    "llama": TextLLMRunner,
    "llama2": TextLLMRunner,
    "smolvlm": MultimodalRunner,
    "mllama": MultimodalRunner,
    "llava": LlavaRunner,
}


@pytest.fixture(scope="session")
def stock_programs(scratch):
    """The folder that stock_export.py fills."""
    folder, draft = scratch / "stock-programs", scratch / "stock-draft"
    if not folder.exists():
        draft.mkdir(exist_ok=True)
        command = [sys.executable, "-m", "tests.runners.stock_export", draft]
        done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True)
        assert done.returncode == 0, done.stderr.decode()[-2000:]
        draft.rename(folder)
    return folder


@pytest.fixture(scope="session")
def new_runner(request, bundle_of):
    """A runner that is not loaded yet, for a family on a backend or for a stock program."""

    def new_runner(model, backend, **options):
        options = {"threads": 1, "chunk_size": CHUNK} | options
        if backend == "stock":
            folder = request.getfixturevalue("stock_programs")
            return TextLLMRunner(folder / model, folder / "tokenizer.json", **options)
        return RUNNERS[model](bundle_of(model, backend).path, **options)

    return new_runner


@pytest.fixture(scope="session")
def runner_of(new_runner):
    kept = functools.cache(new_runner)

    def runner_of(model, backend="eager", **options):
        runner = kept(model, backend, **options)
        runner.reset()
        return runner

    return runner_of
