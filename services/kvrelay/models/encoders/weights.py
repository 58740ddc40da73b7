"""The weights of BERT and its kin, in the terms of a decoder's.

These have LayerNorms with biases. A bias is a constant, so each moves into the linear layers that
read it. A norm that follows an addition is the next half-layer's opening norm, whose result the
skip connection then carries.
"""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from kvrelay.core.config import TextConfig
from kvrelay.models.checkpoints.checkpoint import Checkpoint
from kvrelay.models.pieces import Affine, LazyMatrix
from kvrelay.models.weights import AttentionInput, Extras, Mlp, StandardWeights


class EncoderWeights(StandardWeights, ABC):
    """A family says where its tensors are."""

    word_embeddings = "embeddings.word_embeddings"
    embedding_norm = "embeddings.LayerNorm"

    def __init__(self, checkpoint: Checkpoint, config: TextConfig) -> None:
        self.checkpoint, self.config = checkpoint, config
        self.prefix = checkpoint.prefix(f"{self.word_embeddings}.weight")

    @abstractmethod
    def qkv(self, index: int) -> list[Affine]: ...

    @abstractmethod
    def out(self, index: int) -> Affine: ...

    @abstractmethod
    def mlp_parts(self, index: int) -> tuple[Affine | None, Affine, Affine]:
        """Any gate, up and down."""

    @abstractmethod
    def middle_norm(self, index: int) -> Affine:
        """The norm between attention and the MLP."""

    @abstractmethod
    def closing_norm(self, index: int) -> Affine:
        """The norm between the MLP and whatever follows the layer."""

    def skips_carry_norms(self, index: int) -> tuple[bool, bool]:
        """Whether the skip connections around attention and around the MLP do."""
        return True, True

    def square(self, name: str) -> Affine:
        return self.checkpoint.affine(name, self.config.hidden_size, self.config.hidden_size)

    def fused_qkv(self, name: str) -> list[Affine]:
        width = self.config.hidden_size
        return split_outputs(self.checkpoint.affine(name, 3 * width, width), 3)

    def layer_norm(self, name: str) -> Affine:
        size, names = self.config.hidden_size, self.checkpoint.names()
        if f"{name}.gamma" in names:  # as the first BERT checkpoints have it
            return Affine(
                *(self.checkpoint.tensor(f"{name}.{it}", size) for it in ("gamma", "beta"))
            )
        return self.checkpoint.affine(name, size)

    def embeddings(self) -> LazyMatrix:
        shape = self.config.vocab_size, self.config.hidden_size
        return self.checkpoint.matrix(f"{self.prefix}{self.word_embeddings}.weight", *shape)

    def position_embeddings(self) -> Tensor:
        """The last rows, since RoBERTa's first position follows its padding token's id."""
        name = f"{self.prefix}embeddings.position_embeddings.weight"
        table = self.checkpoint.tensor(name)
        return self.checkpoint.tensor(name, len(table), self.config.hidden_size)[
            -self.config.context :
        ]

    def type_embeddings(self) -> Tensor:
        name = f"{self.prefix}embeddings.token_type_embeddings.weight"
        return self.checkpoint.tensor(name, self.config.token_types, self.config.hidden_size)

    def relative_bias(self) -> Tensor:
        """[heads, a query's position - a key's], with 0 in the middle. The ends go on for ever."""
        raise NotImplementedError

    def opening_norm(self, index: int) -> Affine:
        first = f"{self.prefix}{self.embedding_norm}"
        return self.closing_norm(index - 1) if index else self.layer_norm(first)

    def final_norm(self) -> Affine:
        return self.closing_norm(len(self.config.layers) - 1)

    def attention_input(self, index: int) -> AttentionInput:
        norm = self.opening_norm(index)
        query, key, value = (self._padded_heads(_after(norm, each)) for each in self.qkv(index))
        if self.config.learned_positions or self.config.relative_bias:
            key = Affine(key.weight)  # without RoPE, it adds the same to each of a query's scores
        return AttentionInput(Affine(norm.weight), query, key, value)

    def mixer_output(self, index: int) -> Affine:
        out = self.out(index)
        out = Affine(self._padded_heads(Affine(out.weight.T)).weight.T, out.bias)
        return (
            _plus(out, self.opening_norm(index).bias) if self.skips_carry_norms(index)[0] else out
        )

    def mlp(self, index: int) -> Mlp:
        norm, (gate, up, down) = self.middle_norm(index), self.mlp_parts(index)
        up = _after(norm, up)
        down = _plus(down, norm.bias) if self.skips_carry_norms(index)[1] else down
        gate = gate and _after(norm, gate)
        return Mlp(
            Affine(norm.weight), gate, up.weight, down.weight, up_bias=up.bias, down_bias=down.bias
        )

    def extras(self, index: int) -> Extras:
        norms = self.opening_norm(index), self.middle_norm(index)
        carried = zip(norms, self.skips_carry_norms(index), strict=True)
        attention, mlp = (norm.weight if is_carried else None for norm, is_carried in carried)
        return Extras(attention_skip_norm=attention, mlp_skip_norm=mlp)

    def _padded_heads(self, linear: Affine) -> Affine:
        """Give each head zero outputs up to the size that the layers' descriptions have."""
        heads = self.heads(0)

        def padded(tensor: Tensor) -> Tensor:
            each = tensor.unflatten(0, (heads.queries, -1))
            zeros = each.new_zeros(heads.queries, heads.size - each.shape[1], *each.shape[2:])
            return torch.cat([each, zeros], 1).flatten(0, 1)

        return Affine(padded(linear.weight), None if linear.bias is None else padded(linear.bias))


def split_outputs(linear: Affine, parts: int) -> list[Affine]:
    """The linear layers that one fused layer holds."""
    biases = [None] * parts if linear.bias is None else linear.bias.chunk(parts)
    return [Affine(*each) for each in zip(linear.weight.chunk(parts), biases, strict=True)]


def _after(norm: Affine, linear: Affine) -> Affine:
    """The linear layer, with the bias of the norm that it reads."""
    if norm.bias is None:
        return linear
    return _plus(linear, (linear.weight.double() @ norm.bias.double()).float())


def _plus(linear: Affine, bias: Tensor | None) -> Affine:
    if bias is None:
        return linear
    return Affine(linear.weight, bias if linear.bias is None else linear.bias + bias)
