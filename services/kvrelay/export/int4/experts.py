"""Rounds a layer's experts with GPTQ, one at a time, each on the rows that are routed to it.

A row counts by the square of the router's weight, since that weight multiplies the expert's error.
An expert that few rows choose, or none, borrows the rows that came nearest to choosing it. Those
are the most like the rows that other text will send to it.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.core.layers import ROUTER_GAINS, Experts
from kvrelay.export.gptq import ErrorFeedback, gptq
from kvrelay.export.int4.activations import CalibrationActivations
from kvrelay.export.int4.hessians import Hessian, Probe, int8_matmul, require_finite
from kvrelay.export.threads import Map
from kvrelay.export.writers import rounded_experts
from kvrelay.kernels.builder import linear_program
from kvrelay.kernels.packed import NR, PackedMatrix
from kvrelay.kernels.program import Program, Workspace
from kvrelay.models.pieces import Affine, Expert, Piece

_ROWS_FOR_EACH_INPUT = 2  # an expert with fewer borrows the rest
_BORROWED_WEIGHT = 0.5  # of the weight of the last expert that the row did choose
# How many tokens a row counts as, when GPTQ damps a Hessian by its lack of them. An expert's rows
# are much alike. These gave Granite 3.1 1B's experts the least error on other text.
_OWN_TOKENS, _BORROWED_TOKENS = 1 / 2, 1 / 8


class _Routes(NamedTuple):
    x: Tensor  # [rows, hidden]: what the experts are given
    numbers: Tensor  # [rows, chosen]
    weights: Tensor  # the same
    margins: Tensor  # [rows, experts]: each one's logit, less the lowest of those that were chosen


class _Router(Probe):
    """Keeps the routes of each batch, and runs no expert."""

    def __init__(self, piece: Piece, workspace: Workspace) -> None:
        self.routes: list[_Routes] = []
        self._router = [piece.gains[name] for name in ROUTER_GAINS[:2]]
        super().__init__(piece, workspace)

    def experts(
        self, x: Tensor, by: Tensor, experts: Experts, activation: str, hadamard: int
    ) -> Tensor:
        numbers, weights = self.route(by, experts)
        logits = functional.linear(by, *self._router)
        margins = logits - logits.gather(1, numbers).amin(1, keepdim=True)
        self.routes.append(_Routes(x, numbers, weights, margins))
        self._inner_options = experts, activation, hadamard
        return x

    def inner(self, gate: Tensor, up: Tensor) -> Tensor:
        return self.expert_inner(gate, up, *self._inner_options)


class ExpertCalibration:
    """Once all that `rounded` gives has been taken, `results` has their sum for each batch."""

    def __init__(
        self,
        name: str,
        piece: Piece,
        activations: CalibrationActivations,
        workspace: Workspace,
        map_: Map,
    ) -> None:
        assert piece.experts is not None
        self._name, self._experts, self._workspace, self._map = name, piece.experts, workspace, map_
        self._router, counts = _Router(piece, workspace), []
        for inputs, _ in activations.batches():
            self._router(*inputs)
            counts.append(len(inputs[0]))
        self._routes = _Routes(*map(torch.cat, zip(*self._router.routes, strict=True)))
        self._router.routes.clear()
        self._total = torch.zeros_like(self._routes.x)
        self.results = self._total.split(counts)

    def rounded(self) -> Iterator[Sequence[PackedMatrix]]:
        """The gate, up and down of each expert. MXFP4 ones keep their own values."""
        kept = rounded_experts(self._name, self._experts)
        for number in range(self._experts.count):
            expert = self._experts.read(number)
            rows, ranks = (self._routes.numbers == number).nonzero(as_tuple=True)
            weights = self._routes.weights[rows, ranks, None]
            if self._experts.is_mxfp4:
                yield next(kept)
                gate, up, down = (int8_matmul(*each, self._workspace) for each in expert)
                inner = self._inner(gate, up, self._routes.x[rows])
            else:
                matrices, inner = self._calibrated(number, expert, rows, weights)
                yield matrices
                down = linear_program(matrices[-1], self._workspace)
            if len(rows):
                self._total.index_add_(0, rows, down(inner[: len(rows)])[0].mul_(weights))

    def _calibrated(
        self, number: int, expert: Expert, rows: Tensor, weights: Tensor
    ) -> tuple[list[PackedMatrix], Tensor]:
        """The matrices, and the input of `down`, in which the expert's own rows come first."""
        require_finite(self._name, (it for each in expert for it in each if it is not None))
        borrowed = self._nearest(number, rows, _ROWS_FOR_EACH_INPUT * max(expert.up.weight.shape))
        least = self._routes.weights[borrowed].abs().amin(1, keepdim=True)
        weights = torch.cat([weights, _BORROWED_WEIGHT * least])
        x = self._routes.x[torch.cat([rows, borrowed])]
        tokens = _OWN_TOKENS * len(rows) + _BORROWED_TOKENS * len(borrowed)
        rounded = partial(self._gptq, weights=weights, tokens=tokens)
        gate, up = rounded((expert.gate, expert.up), x)
        program = partial(linear_program, workspace=self._workspace)
        inner = self._inner(program(gate), program(up), x)
        return [gate, up, *rounded([expert.down], inner)], inner

    def _nearest(self, number: int, own: Tensor, wanted: int) -> Tensor:
        """The other rows that came nearest to choosing the expert, to make up `wanted` in all."""
        margins = self._routes.margins[:, number].index_fill(0, own, -torch.inf)
        missing = max(min(wanted, len(margins)) - len(own), 0)
        return margins.argsort(descending=True, stable=True)[:missing]

    def _inner(self, gate: Program, up: Program, x: Tensor) -> Tensor:
        return self._router.inner(gate(x)[0], up(x)[0]) if len(x) else x

    def _gptq(
        self, linears: Iterable[Affine], x: Tensor, weights: Tensor, tokens: float
    ) -> list[PackedMatrix]:
        weights = weights / weights.abs().max().clamp(min=1e-30)
        # A shared workspace would keep scratch memory for each number of rows that it had seen.
        workspace = Workspace(self._workspace.parallel_for, self._workspace.threads)
        hessian = Hessian(x.shape[1], workspace)
        hessian.add(x * weights)
        require_finite(self._name, [total := hessian.total()])
        feedback = ErrorFeedback.of(total, tokens)
        return [
            gptq(each, feedback, np.full(-(-len(each.weight) // NR), 4, np.uint8), self._map)
            for each in linears
        ]
