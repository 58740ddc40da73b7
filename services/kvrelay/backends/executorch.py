"""The quantized backend: kvrelay's native kernels and ExecuTorch programs, on one thread pool.

By default the decoder is packed for the native kernels, and the matmuls of a vision tower's layers
are programs on XNNPACK. Under `--kernels xnnpack` each whole piece is such a program.
"""

import hashlib
import logging
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from kvrelay.backends import executorch_runtime
from kvrelay.backends.base import BundleBackend
from kvrelay.backends.described_programs import described_program, lower_described
from kvrelay.backends.packed import PackedWeights, lending_program, native_program
from kvrelay.core.bundle import Bundle, Kernels
from kvrelay.core.stored_values import require
from kvrelay.kernels import cpu
from kvrelay.kernels.low_rank import Terms
from kvrelay.kernels.memory import reuse_freed_memory
from kvrelay.kernels.program import Workspace
from kvrelay.models.backend import PieceFunction
from kvrelay.models.blocks import input_widths, is_tower_layer

log = logging.getLogger(__name__)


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
            packed = [runs_packed(entry) for entry in bundle.pieces.values()]
        self._rounds_by_cpu = not all(packed)
        if cpu.is_tuned_for() and not any(packed) and bundle.kernels is Kernels.NATIVE:
            log.warning(
                "This bundle is from an earlier release, and would run faster after: %s",
                bundle.export_command,
            )
        elif not cpu.is_tuned_for() and any(packed):
            log.warning(
                "The native kernels are not tuned for this CPU. "
                "An int8 bundle may run faster if it is exported with --kernels xnnpack"
            )

    @property
    def numerics(self) -> str:
        """Read it once the pieces are loaded, when it is known what XNNPACK may round."""
        if not self._rounds_by_cpu:
            return super().numerics
        runtime = version("executorch").partition("+")[0]
        return f"{super().numerics} executorch-{runtime} {cpu.host_type()}"

    def piece(self, name: str) -> PieceFunction:
        return self._checked(
            name, lambda it: (self._native if runs_packed(it) else self._lowered)(it)
        )

    def adapted_piece(self, name: str, terms: Terms) -> PieceFunction:
        return self._checked(name, partial(self._native, terms=terms))

    def _native(self, entry: dict[str, Any], terms: Terms = ()) -> PieceFunction:
        tensors = self._weights.tensors(entry)
        if "matmuls" not in entry:
            return native_program(entry["kind"], entry["options"], tensors, self._workspace, terms)
        programs = {
            name: (self._matmul(it), it["max_rows"]) for name, it in entry["matmuls"].items()
        }
        return lending_program(entry, tensors, programs, self._workspace)

    def _matmul(self, entry: dict[str, Any]) -> PieceFunction:
        """One of a vision tower's, which is tried on rows whose exact result export recorded."""
        from kvrelay.kernels.lent import trial_rows  # importing it compiles the kernels

        with self.bundle.reading(entry["weights"]):
            run = self._lowered(entry, copies=False)
        (result,) = run(torch.from_numpy(trial_rows(*entry["input_widths"])))
        if answer_digest(result) != entry["answer"] and not self._rounds_by_cpu:
            self._rounds_by_cpu = True
            log.warning(
                "XNNPACK's product with %s is not exact on this CPU, so answers about images "
                "repeat only on CPUs of this type",
                entry["weights"],
            )
        return run

    def _lowered(self, entry: dict[str, Any], copies: bool = True) -> PieceFunction:
        folder = self.bundle.path
        own = described_program(folder, entry) if self.bundle.origin else folder / entry["program"]
        return load_program(own, folder, entry, copies)


def answer_digest(result: torch.Tensor) -> str:
    return hashlib.sha256((result + 0.0).numpy().tobytes()).hexdigest()[:16]  # -0 counts as 0


def runs_packed(entry: dict[str, Any]) -> bool:
    """Whether the native kernels run a piece, though they may lend its matmuls to ExecuTorch.

    Formats 1 to 5 stored all int8 pieces as programs, and most say where their `tensors` lie.
    """
    if "program" not in entry:
        return True
    if "tensors" not in entry or not cpu.is_tuned_for():
        return False
    # Those that only images reach stay programs, so that such a bundle answers as it did.
    options = entry["options"]
    is_projector = entry["kind"] == "projection" and "activation" in options
    return not (is_projector or is_tower_layer(options) or options.get("masked"))


def load_program(
    program: Path, folder: Path, entry: dict[str, Any], copies: bool = True
) -> PieceFunction:
    """Unless it `copies` its results, they last only until the next call."""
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
            return forward(inputs, copies)
        parts = map(forward, zip(*(each.split(max_rows) for each in inputs), strict=True))
        return [torch.cat(outputs) for outputs in zip(*parts, strict=True)]

    # XNNPACK packs its weights on the first call, which a request should not have to wait for.
    run(*(torch.zeros(1, width, dtype=torch.float32) for width in widths))
    return run
