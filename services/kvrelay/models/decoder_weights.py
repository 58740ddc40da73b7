"""A decoder's weights by what they do, whatever a family's checkpoints call them."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from kvrelay.models.pieces import Affine


@dataclass(frozen=True)
class AttentionInput:
    """The norm before attention, and the three linear layers that read it."""

    norm: Affine
    query: Affine
    key: Affine
    value: Affine


@dataclass(frozen=True)
class CrossAttentionInput(AttentionInput):
    """Keys and values read image rows, not `norm`. Each head's queries and keys get a norm."""

    query_norm: Tensor
    key_norm: Tensor


@dataclass(frozen=True)
class Mlp:
    """A norm and a SwiGLU, whose output is multiplied by `gain`."""

    norm: Affine
    gate: Affine
    up: Tensor
    down: Tensor
    gain: float = 1.0


@dataclass(frozen=True)
class Unembedding:
    """The last norm, and the linear layer that gives the logits."""

    norm: Affine
    linear: Affine


class DecoderWeights(Protocol):
    """Each call reads from the checkpoint, in float32. `index` is a layer's, in the config."""

    def embeddings(self) -> Tensor: ...

    def attention_input(self, index: int) -> AttentionInput: ...

    def attention_output(self, index: int) -> Affine: ...

    def mlp(self, index: int) -> Mlp: ...

    def unembedding(self) -> Unembedding: ...
