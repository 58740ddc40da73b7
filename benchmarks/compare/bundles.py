"""kvrelay's bundles, from its own cache, and what it cost to export those that were made here."""

import asyncio
import json
import os
import sys
import time
from pathlib import Path

from benchmarks.compare import work
from benchmarks.compare.processes import Command, pinned
from benchmarks.compare.setup import BenchmarkError, Bits, Model, Setup, progress
from kvrelay.core.bundle import Bundle, is_bundle
from kvrelay.hub.bundle_cache import cached_bundle_path
from kvrelay.hub.drafts import Draft
from kvrelay.hub.options import ExportOptions, Quantization


def export_flags(bits: Bits) -> list[str]:
    return _options(bits).flags()


async def bundle_of(setup: Setup, model: Model, bits: Bits = 8) -> Bundle:
    path = cached_bundle_path(model.name, _options(bits))
    if is_bundle(path):
        return Bundle.open(path)
    resumes = Draft(path).has_progress  # and so would seem quicker than it is
    cost = await _export(setup, model, bits, path)
    bundle = Bundle.open(path)
    if not resumes:
        record = _record(setup, model, bundle)
        record.parent.mkdir(parents=True, exist_ok=True)
        record.write_text(json.dumps(cost) + "\n")
    return bundle


async def export_cost(setup: Setup, model: Model, bits: Bits) -> dict[str, float]:
    """`seconds`, and `bytes` of peak resident memory."""
    bundle = await bundle_of(setup, model, bits)
    if not (record := _record(setup, model, bundle)).exists():
        raise BenchmarkError(
            "the benchmark did not make this bundle in one go, and so has not timed it; to have it "
            f"made again, run: kvrelay cache remove {bundle.path.name}"
        )
    return json.loads(record.read_text())


def _options(bits: Bits) -> ExportOptions:
    return ExportOptions(quantization=Quantization(f"int{bits}"))


def _record(setup: Setup, model: Model, bundle: Bundle) -> Path:
    return work.place(setup, model, f"export-{bundle.fingerprint.digest}.json")


async def _export(setup: Setup, model: Model, bits: Bits, out: Path) -> dict[str, float]:
    log = setup.logs / "export.log"
    progress(f"  exporting {model.title} to int{bits}; its progress is in {log}")
    command: Command = [sys.executable, "-m", "kvrelay.cli", "export", model.name, "--out", out]
    began = time.monotonic()
    async with pinned([*command, *export_flags(bits)], setup.cores, log, piped=False) as process:
        _, status, usage = await asyncio.to_thread(os.wait4, process.pid, 0)
    if status:
        raise BenchmarkError(f"the export of {model.title} failed; see {log}")
    return {"seconds": time.monotonic() - began, "bytes": usage.ru_maxrss * 1024}
