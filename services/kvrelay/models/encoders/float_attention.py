"""`TextAttention` with nothing rounded, in torch: for the unquantized backends and calibration."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.core.layers import AttentionLayer
from kvrelay.kernels.text_attention import Blocks, Floats


@dataclass(frozen=True)
class FloatAttention:
    layer: AttentionLayer
    biases: Floats | None
    norms: tuple[Floats, Floats] | None
    eps: float

    def __call__(self, rows: Tensor, blocks: Blocks, angles: Floats | None) -> Tensor:
        heads, results = self.layer.heads, []
        for start, length, first, count, _ in blocks.tolist():
            text = rows[start : start + length].view(length, -1, heads.size).transpose(0, 1)
            queries, keys, values = text.split([heads.queries, heads.kv, heads.kv])
            own, positions = torch.arange(first, first + count), torch.arange(length)
            queries = self._placed(queries[:, own], 0, own, angles)
            keys, mask = self._placed(keys, 1, positions, angles), None
            if self.biases is not None:
                places = own[:, None] - positions + self.biases.shape[1] // 2
                mask = torch.from_numpy(self.biases)[:, places].to(rows.dtype) * math.log(2)
            mixed = functional.scaled_dot_product_attention(
                queries, keys, values, mask, enable_gqa=True
            )
            results.append(mixed.transpose(0, 1).flatten(1))
        return torch.cat(results)

    def _placed(self, x: Tensor, norm: int, positions: Tensor, angles: Floats | None) -> Tensor:
        """[head, position, channel], after any norm and RoPE."""
        if self.norms:
            x = functional.rms_norm(x, x.shape[2:], torch.from_numpy(self.norms[norm]), self.eps)
        if angles is None:
            return x
        cos, sin = torch.from_numpy(angles)[positions].chunk(2, 1)
        a, b, rest = x.tensor_split([cos.shape[1], 2 * cos.shape[1]], 2)
        return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], 2)
