"""The quantized backend: kvrelay's native kernels and ExecuTorch programs, on one thread pool.

By default the decoder is packed for the native kernels, and the layers of vision towers and of
cross-attention are programs on XNNPACK. Under `--kernels xnnpack` every piece is such a program.
"""

import logging
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from kvrelay.backends import executorch_runtime
from kvrelay.backends.base import BundleBackend
from kvrelay.backends.described_programs import described_program, lower_described
from kvrelay.backends.packed import PackedWeights, native_program
from kvrelay.core.bundle import Bundle, Kernels
from kvrelay.core.stored_values import require
from kvrelay.kernels import cpu
from kvrelay.kernels.low_rank import Terms
from kvrelay.kernels.memory import reuse_freed_memory
from kvrelay.kernels.program import Workspace
from kvrelay.models.backend import PieceFunction
from kvrelay.models.blocks import input_widths, runs_natively

log = logging.getLogger(__name__)

_PACKED_ROUNDING = 1  # raise it with any change to how the native kernels round


class ExecuTorchBackend(BundleBackend):
    def __init__(self, bundle: Bundle, threads: int) -> None:
        # torch only copies rows here. Its own pool would spin against ExecuTorch's.
        super().__init__(bundle, threads=1)
        if bundle.origin:
            lower_described(bundle)
        reuse_freed_memory()
        self.parallel_for = executorch_runtime.start_threads(threads)
        self._workspace = Workspace(self.parallel_for, threads)
        self._weights = PackedWeights(bundle.path, self._workspace)
        with bundle.blaming("its pieces"):
            self._is_packed = any(map(runs_packed, bundle.pieces.values()))
        if cpu.has("avx2") and not self._is_packed and bundle.kernels is Kernels.NATIVE:
            log.warning(
                "This bundle is from an earlier release, and would run faster after: %s",
                bundle.export_command,
            )
        elif not cpu.has("avx2") and self._is_packed:
            log.warning(
                "The native kernels are not tuned for this CPU. "
                "An int8 bundle may run faster if it is exported with --kernels xnnpack"
            )

    @property
    def numerics(self) -> str:
        runtime = f"{super().numerics} executorch-{version('executorch').partition('+')[0]}"
        return f"{runtime} packed-{_PACKED_ROUNDING}" if self._is_packed else runtime

    def piece(self, name: str) -> PieceFunction:
        return self._checked(
            name, lambda it: (self._native if runs_packed(it) else self._lowered)(it)
        )

    def adapted_piece(self, name: str, terms: Terms) -> PieceFunction:
        return self._checked(name, partial(self._native, terms=terms))

    def _native(self, entry: dict[str, Any], terms: Terms = ()) -> PieceFunction:
        tensors = self._weights.tensors(entry)
        return native_program(entry["kind"], entry["options"], tensors, self._workspace, terms)

    def _lowered(self, entry: dict[str, Any]) -> PieceFunction:
        folder = self.bundle.path
        if self.bundle.origin:
            return load_program(described_program(folder, entry), folder, entry)
        return load_program(folder / entry["program"], folder, entry)


def runs_packed(entry: dict[str, Any]) -> bool:
    """Whether the native kernels run a piece, and not ExecuTorch's runtime.

    Formats 1 to 5 stored all int8 pieces as programs, and most say where their `tensors` lie.
    """
    if "program" not in entry:
        return True
    return "tensors" in entry and runs_natively(entry["kind"], entry["options"]) and cpu.has("avx2")


def load_program(program: Path, folder: Path, entry: dict[str, Any]) -> PieceFunction:
    forward = executorch_runtime.load(program, folder / entry["weights"]).forward
    max_rows, widths = entry["max_rows"], entry["input_widths"]
    if described := entry.get("description"):
        shapes = {key.removesuffix(".weight"): it for key, it in described["shapes"].items()}
        require(widths == input_widths(shapes, described["options"]), "its input_widths are wrong")

    def run(*inputs: torch.Tensor) -> list[torch.Tensor]:
        # The runtime checks only that it has room for an input.
        if (given := [each.shape for each in inputs]) != [(len(inputs[0]), n) for n in widths]:
            raise ValueError(f"a program for rows of widths {widths} cannot take {given}")
        if inputs[0].shape[0] <= max_rows:
            return forward(inputs)
        parts = map(forward, zip(*(each.split(max_rows) for each in inputs), strict=True))
        return [torch.cat(outputs) for outputs in zip(*parts, strict=True)]

    # XNNPACK packs its weights on the first call, which a request should not have to wait for.
    run(*(torch.zeros(1, width, dtype=torch.float32) for width in widths))
    return run
