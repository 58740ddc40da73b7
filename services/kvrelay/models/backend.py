"""What a model needs from whatever runs its pieces."""

from collections.abc import Callable, Sequence
from typing import Protocol, runtime_checkable

import torch

from kvrelay.kernels.low_rank import Terms
from kvrelay.kernels.threads import ParallelFor

# Takes and returns contiguous float32 [rows, width] tensors, for any number of rows.
PieceFunction = Callable[..., Sequence[torch.Tensor]]


class Backend(Protocol):
    """Runs the token-wise pieces of one bundle. Calls come from one thread at a time."""

    @property
    def numerics(self) -> str:
        """Names its arithmetic. Backends with the same name must compute the same bits."""

    @property
    def parallel_for(self) -> ParallelFor:
        """Lends the backend's threads to attention, so that two pools never fight for cores."""

    def piece(self, name: str) -> PieceFunction:
        """Load a piece, ready to run."""

    def table(self, name: str) -> torch.Tensor:
        """A tensor that is looked up and not multiplied by, such as the token embeddings."""


@runtime_checkable
class AdaptingBackend(Protocol):
    """A backend that can also run LoRA adapters beside a piece."""

    def adapted_piece(self, name: str, terms: Terms) -> PieceFunction:
        """The piece takes the keyword `adapters`: for each row, 1 + an index of `terms`, or 0."""
