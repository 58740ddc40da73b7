"""Evens out the channels of queries and keys before they are rounded to int8.

A model with a norm on each head, such as Qwen3, can give a few channels of its keys weights near
100, and the same channels of its queries weights near 0. Rounding adds an error to a score that
grows with the lengths of both vectors. So half of that difference, on a log scale, is moved from
one to the other, as in SmoothQuant (Xiao et al. 2023). The scores themselves do not change.
"""

import torch
from torch import Tensor

from kvrelay.core.layers import AttentionLayer

_MOST_EXPONENT = 6


def key_gains(layer: AttentionLayer, query_norm: Tensor, key_norm: Tensor) -> Tensor:
    """[head_dim] to multiply keys by, and divide queries by. Powers of two, so both are exact."""
    queries, keys = (_by_pair(layer, each.float().abs()) for each in (query_norm, key_norm))
    exponents = (torch.frexp(queries).exponent - torch.frexp(keys).exponent) / 2
    # Only differences among the channels matter. Those of a factor under 2 are left alone.
    exponents = (exponents - exponents.median()).trunc().clamp(-_MOST_EXPONENT, _MOST_EXPONENT)
    return torch.ldexp(torch.ones_like(keys), exponents)


def _by_pair(layer: AttentionLayer, sizes: Tensor) -> Tensor:
    """RoPE mixes channels in pairs, and both of a pair must have one gain."""
    half = (layer.rotary.rotary_dim or len(sizes)) // 2 if layer.rotary else 0
    paired = torch.maximum(sizes[:half], sizes[half : 2 * half])
    return torch.cat([paired, paired, sizes[2 * half :]]).clamp(min=torch.finfo().tiny)
