"""Prints kvrelay's mean KL divergence from the logits that `benchmarks.quantized.write` saved.

python -m benchmarks.quantized.compare OUT/*
"""

import argparse
import tempfile
from pathlib import Path

import torch

from benchmarks.logits import prompt_logits
from benchmarks.quantized.write import LOGITS
from kvrelay.core.bundle import BackendName
from kvrelay.core.job import Prompt
from kvrelay.engine.engine import Engine
from kvrelay.export.exporter import export_bundle
from kvrelay.hub.options import ExportOptions


def divergence(folder: Path, backend: BackendName) -> float:
    saved = torch.load(folder / LOGITS)
    with tempfile.TemporaryDirectory() as scratch:
        options = ExportOptions(backend, max_seq_length=512)
        engine = Engine.load(export_bundle(str(folder), Path(scratch) / "bundle", options))
        logits = prompt_logits(engine, Prompt(tuple(saved["ids"])))
    ours, theirs = (each.double().log_softmax(-1) for each in (logits, saved["logits"]))
    return float(torch.kl_div(ours, theirs, log_target=True).sum(-1).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    for folder in parser.parse_args().folders:
        eager, int8 = (divergence(folder, it) for it in (BackendName.EAGER, BackendName.EXECUTORCH))
        print(f"{folder}: eager {eager:.1e}, int8 {int8:.4f}", flush=True)


if __name__ == "__main__":
    main()
