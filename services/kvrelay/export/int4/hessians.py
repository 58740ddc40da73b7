"""Collects GPTQ's Hessians: X^T X for the rows X that the calibration text gives each matmul."""

from collections.abc import Iterable

import torch
from torch import Tensor

from kvrelay.core.errors import ModelError
from kvrelay.core.layers import Experts
from kvrelay.export.int4.activations import CalibrationActivations
from kvrelay.export.quantization import packed_int8
from kvrelay.kernels.builder import linear_program
from kvrelay.kernels.program import Program, Workspace
from kvrelay.models.pieces import Affine, Piece
from kvrelay.models.torch_block import TorchBlock

# Inside an MLP, a sequence's first row can be hundreds of times the rest, and must not drown them.
_MOST_NORM = 8  # times the median
# Every later row attends to the first, so its keys and values count as those of many.
_FIRST_ROW_COUNTS_AS = 64
_GIVES_AN_OUTPUT = ("project", "next")
_INPUTS_AT_ONCE = 512


def hessians_of(
    piece: Piece,
    activations: CalibrationActivations,
    workspace: Workspace,
    is_head: bool,
    expert_results: Iterable[Tensor] = (),
) -> tuple[dict[str, Tensor], dict[str, str]]:
    """X^T X for the input X of each linear layer.

    Layers with the same input share one. The second result says under which name each layer's is.
    `expert_results` is what the piece's experts give for each batch, if it has any.
    """
    probe = Probe(piece, workspace, expert_results)
    sources = {
        name: next(first for first, other in probe.inputs.items() if other is rows)
        for name, rows in probe.inputs.items()
    }
    sums = {name: Hessian(probe.inputs[name].shape[1], workspace) for name in sources.values()}
    for inputs, firsts in activations.batches():
        probe(*inputs)
        for name, hessian in sums.items():
            hessian.add(probe.inputs[name])
            if name in _GIVES_AN_OUTPUT and not is_head:
                hessian.add_few(probe.inputs[name][firsts], _FIRST_ROW_COUNTS_AS)
    return {name: each.total() for name, each in sums.items()}, sources


def require_finite(name: str, tensors: Iterable[Tensor]) -> None:
    if not all(each.sum().isfinite() for each in tensors):
        raise ModelError(
            f"the piece {name} cannot be calibrated: the checkpoint holds or gives values that "
            "are not finite"
        )


def int8_matmul(weight: Tensor, bias: Tensor | None, workspace: Workspace) -> Program:
    return linear_program(packed_int8(Affine(weight, bias)), workspace)


class Probe(TorchBlock):
    """Keeps each matmul's last input. For speed it multiplies in int8, and skips the last one."""

    def __init__(
        self, piece: Piece, workspace: Workspace, expert_results: Iterable[Tensor] = ()
    ) -> None:
        self.inputs: dict[str, Tensor] = {}
        self._expert_results = iter(expert_results)
        self._programs = {
            name: int8_matmul(*linear, workspace)
            for name, linear in piece.linears.items()
            if name not in _GIVES_AN_OUTPUT
        }
        super().__init__(piece.kind, piece.options, piece.linears, piece.gains)

    def matmul(self, x: Tensor, name: str) -> Tensor:
        self.inputs[name] = x
        return self._programs[name](x)[0] if name in self._programs else x[:, :0]

    def experts(
        self, x: Tensor, by: Tensor, experts: Experts, activation: str, hadamard: int
    ) -> Tensor:
        return next(self._expert_results) if len(x) else x


class Hessian:
    """The sum of each row's outer product with itself."""

    def __init__(self, inputs: int, workspace: Workspace) -> None:
        self._workspace = workspace
        self._lower = torch.zeros(inputs, inputs)
        self._few: list[Tensor] = []

    def add(self, rows: Tensor) -> None:
        """In int8, for speed. The mean would waste that range, and so is added apart."""
        norms = rows.norm(dim=1, keepdim=True)
        capped = rows * (_MOST_NORM * norms.median() / norms).nan_to_num_(1.0).clamp_(max=1)
        self.add_few(mean := capped.mean(0, keepdim=True), len(rows))
        columns = capped.sub_(mean).T.contiguous()
        for first in range(0, len(columns), _INPUTS_AT_ONCE):
            own = slice(first, first + _INPUTS_AT_ONCE)
            times = int8_matmul(columns[own], None, self._workspace)
            self._lower[first:, own] += times(columns[first:])[0]

    def add_few(self, rows: Tensor, times: int) -> None:
        self._few.append(rows * times**0.5)

    def total(self) -> Tensor:
        below, few = self._lower.tril(-1), torch.cat(self._few)
        return self._lower.tril_().add_(below.T).addmm_(few.T, few)
