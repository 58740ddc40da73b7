"""Finds out, at export, which rows of the checkpoint's tensors each piece's linear layers hold.

A family splits, interleaves, stacks and scales them in code of its own. So that code is run once
more, on stand-ins whose rows say where they are from.
"""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from kvrelay.core.config import TextConfig
from kvrelay.models.checkpoints.checkpoint import ALL_ROWS, Checkpoint
from kvrelay.models.decoder_parts import DecoderParts
from kvrelay.models.pieces import Affine, Parts, Piece
from kvrelay.models.recipes import fused_input
from kvrelay.models.weights import AnyMlp, Extras, LayerInput, RoutedMlp, StandardWeights


class NumberedCheckpoint(Checkpoint):
    """Gives each matrix as float64 [rows, 3]: a 1, its index in `matrices`, and the row's own."""

    def __init__(self, source: Checkpoint) -> None:
        self.files, self.tied, self._source = source.files, source.tied, source
        self.matrices: list[str] = []
        self.used: set[str] = set()

    def names(self) -> Collection[str]:
        return self._source.names()

    def shape(self, name: str) -> tuple[int, ...]:
        return self._source.shape(name)

    def read(self, name: str, rows: slice = ALL_ROWS) -> Tensor:
        return self._source.read(name, rows)

    def tensor(self, name: str, *shape: int) -> Tensor:
        if len(shape or self.shape(name)) != 2:
            return super().tensor(name, *shape)
        self._require(name, shape)
        if name not in self.matrices:
            self.matrices.append(name)
        rows = torch.arange(self.shape(name)[0], dtype=torch.float64)
        ones = torch.ones_like(rows)
        return torch.stack([ones, ones * self.matrices.index(name), rows], dim=1)

    def origins(self, traced: Tensor) -> tuple[list[str], Tensor, Tensor]:
        """The matrices that some rows came from, and each row's place and factor.

        A place counts through those matrices, one after another. Padding has the place -1.
        """
        factors, is_real = traced[:, 0], traced[:, 0] != 0
        numbers, rows = (traced[is_real, 1:] / factors[is_real, None]).round().long().T
        used, which = numbers.unique(return_inverse=True)
        names = [self.matrices[number] for number in used]
        starts = torch.tensor([0, *(self.shape(name)[0] for name in names)]).cumsum(0)
        places = torch.full((len(traced),), -1).masked_scatter(is_real, starts[which] + rows)
        return names, places, factors

    def _require(self, name: str, shape: tuple[int, ...]) -> None:
        self.used.add(name)
        super()._require(name, shape)


class _Unrewritten:
    """In a recipe's place, it gives each linear layer as a recipe finds it."""

    def __init__(self, config: TextConfig) -> None:
        self._layers = config.layers

    def embeddings(self, rows: Tensor) -> Tensor:
        return rows

    def opening(self, index: int, source: LayerInput) -> Piece:
        return Piece("projection", {"project": fused_input(self._layers[index], source)})

    def layer(
        self, index: int, out: Affine, mlp: AnyMlp, extras: Extras, following: LayerInput | None
    ) -> Piece:
        linears = {"out": out}
        if dense := mlp.shared if isinstance(mlp, RoutedMlp) else mlp:
            linears |= {"up": Affine(dense.up), "down": Affine(dense.down)}
            linears |= {"gate": dense.gate} if dense.gate else {}
        if extra := extras.embedding_gate:
            linears |= {"extra_gate": Affine(extra.gate), "extra_out": Affine(extra.out)}
        if following:
            linears["next"] = fused_input(self._layers[index + 1], following)
        return Piece("layer", linears)

    def head(self, linear: Affine, norm: Affine) -> Piece:
        return Piece("projection", {"project": linear})


class TracedParts(DecoderParts):
    """Has no pieces for the head and for cross-attention, which take no adapters."""

    def __init__(
        self, config: TextConfig, weights: StandardWeights, sources: Sequence[int]
    ) -> None:
        super().__init__(config, weights, sources)
        self._recipe = _Unrewritten(config)

    def _layer(self, index: int) -> Parts:
        if index not in self._config.cross_layers:
            yield from super()._layer(index)

    def _head(self) -> Parts:
        self._weights.head()  # so that its tensors count as used
        yield from ()
