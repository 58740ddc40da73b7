"""From texts' last hidden states to their vectors: pooling, and the steps that follow it.

Each sum here covers one text alone, in an order that neither its batch nor the CPU can change.
BLAS chooses its order by both, so none is used.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvrelay.core.encoder_config import EncoderConfig, HeadStep, Pooling
from kvrelay.core.encoding import normalized
from kvrelay.kernels.elementary import Doubles, erf, sigmoid, standardized, tanh
from kvrelay.models.pieces import Affine

Floats = NDArray[np.float32]

HEAD_ACTIVATIONS: dict[str, Callable[[Doubles], Doubles]] = {
    "identity": lambda x: x,
    "tanh": tanh,
    "sigmoid": sigmoid,
    "relu": lambda x: np.maximum(x, 0),
    "silu": lambda x: x * sigmoid(x),
    "quick_gelu": lambda x: x * sigmoid(1.702 * x),
    "gelu": lambda x: x * (1 + erf(x / math.sqrt(2))) / 2,
    "gelu_pytorch_tanh": lambda x: x * sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x)),
}


class HeadLayer(NamedTuple):
    """A step with its tensors, as export reads it."""

    step: HeadStep
    tensors: dict[str, Tensor]

    @classmethod
    def of(cls, step: HeadStep, weights: Affine, skip: Tensor | None = None) -> "HeadLayer":
        bias = torch.zeros(len(weights.weight)) if weights.bias is None else weights.bias
        tensors = {"weight": weights.weight, "bias": bias}
        return cls(step, tensors if skip is None else tensors | {"skip": skip})


class Classifier(NamedTuple):
    """What a ForSequenceClassification model puts after its last norm. It ends in a dense step."""

    pooling: Pooling
    layers: list[HeadLayer]


def dense(weights: Affine, activation: str = "identity") -> HeadLayer:
    return HeadLayer.of(HeadStep("dense", activation), weights)


def head_table(index: int, part: str) -> str:
    return f"head.{index}.{part}"


class Head:
    """`table` gives a tensor of the bundle by its name."""

    def __init__(self, config: EncoderConfig, table: Callable[[str], Tensor]) -> None:
        self._config = config
        self._tensors = [
            [table(head_table(index, part)).numpy() for part in _parts(step)]
            for index, step in enumerate(config.head)
        ]

    def pool(self, rows: Floats, lengths: Sequence[int], unpooled: Sequence[int]) -> Floats:
        """Pooling leaves out each text's first `unpooled` rows, but never its last."""
        modes, start = self._config.pooling, 0
        pooled = np.empty((len(lengths), len(modes), rows.shape[1]), np.float32)
        for target, length, skipped in zip(pooled, lengths, unpooled, strict=True):
            first = min(skipped, length - 1)
            for index, mode in enumerate(modes):
                target[index] = _pooled(mode, rows[start + first : start + length], first)
            start += length
        return pooled.reshape(len(lengths), -1)

    def __call__(self, pooled: Floats) -> Floats:
        x = pooled
        for step, tensors in zip(self._config.head, self._tensors, strict=True):
            if step.kind == "dense":
                x = _dense(x, step.activation, *tensors)
            elif step.kind == "layer_norm":
                x = standardized(x, step.eps) * tensors[0] + tensors[1]
            else:
                x = normalized(x)
        return x


def _parts(step: HeadStep) -> list[str]:
    return [] if step.kind == "normalize" else ["weight", "bias", *["skip"] * step.skips]


def _pooled(mode: Pooling, rows: Floats, first: int) -> Floats:
    """`first` is the position of the first of these rows."""
    match mode:
        case Pooling.CLS:
            return rows[0]
        case Pooling.LAST_TOKEN:
            return rows[-1]
        case Pooling.MAX:
            return rows.max(0)
        case Pooling.MEAN:
            return rows.sum(0) / len(rows)
        case Pooling.MEAN_SQRT_LEN:
            return rows.sum(0) / math.sqrt(len(rows))
        case Pooling.WEIGHTED_MEAN:
            weights = np.arange(first + 1, first + 1 + len(rows), dtype=np.float32)
            return (rows * weights[:, None]).sum(0) / weights.sum()


def _dense(
    x: Floats, activation: str, weight: Floats, bias: Floats, skip: Floats | None = None
) -> Floats:
    from kvrelay.kernels.floats import linear  # importing it compiles its kernels

    result = HEAD_ACTIVATIONS[activation]((linear(x, weight) + bias).astype(np.float64))
    return (result if skip is None else result + linear(x, skip)).astype(np.float32)
