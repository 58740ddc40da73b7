"""Pieces as int8 ExecuTorch programs on XNNPACK."""

from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from kvrelay.backends import executorch_runtime
from kvrelay.backends.base import BundleBackend
from kvrelay.core.bundle import Bundle
from kvrelay.models.backend import PieceFunction


class ExecuTorchBackend(BundleBackend):
    def __init__(self, bundle: Bundle, threads: int) -> None:
        # torch only copies rows here. Its own pool would spin against ExecuTorch's.
        super().__init__(bundle, threads=1)
        self.parallel_for = executorch_runtime.start_threads(threads)

    @property
    def numerics(self) -> str:
        return f"{super().numerics} executorch-{version('executorch').partition('+')[0]}"

    def piece(self, name: str) -> PieceFunction:
        return load_piece(self.bundle.path, self.bundle.pieces[name])


def load_piece(folder: Path, entry: dict[str, Any]) -> PieceFunction:
    forward = executorch_runtime.load(folder / entry["program"], folder / entry["weights"]).forward
    max_rows = entry["max_rows"]

    def run(*inputs: torch.Tensor) -> list[torch.Tensor]:
        if inputs[0].shape[0] <= max_rows:
            return forward(inputs)
        parts = map(forward, zip(*(each.split(max_rows) for each in inputs), strict=True))
        return [torch.cat(outputs) for outputs in zip(*parts, strict=True)]

    # XNNPACK packs its weights on the first call, which a request should not have to wait for.
    run(*(torch.zeros(1, width) for width in entry["input_widths"]))
    return run
