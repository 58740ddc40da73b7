"""MPNet: RoBERTa's layers, and T5's bias on each score for the distance from query to key."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from kvrelay.core.config import TextConfig, require_supported
from kvrelay.models.families import roberta
from kvrelay.models.family import Family
from kvrelay.models.transformers_config import Fields

_BUCKETS = 32  # half for each direction. Half of those are for one distance each
_FURTHEST = 128  # from this distance on, all share a bucket


def read_text(source: Fields) -> TextConfig:
    require_supported(source, "relative_attention_num_buckets", _BUCKETS)
    # Its positions begin at 2, whatever id the config gives the padding token.
    config = roberta.read_text({**source, "pad_token_id": 1, "type_vocab_size": 0})
    return replace(config, relative_bias=True)


class MpnetWeights(roberta.RobertaWeights):
    projection_names = "attention.attn.q", "attention.attn.k", "attention.attn.v"
    output_linear = "attention.attn.o"
    mlp_norm = "attention.LayerNorm"

    def relative_bias(self) -> Tensor:
        name = f"{self.prefix}encoder.relative_attention_bias.weight"
        by_bucket = self.checkpoint.tensor(name, _BUCKETS, self.heads(0).queries)
        return by_bucket[
            [_bucket(each) for each in range(-_FURTHEST, _FURTHEST + 1)]
        ].T.contiguous()


def _bucket(offset: int) -> int:
    """`offset` is the query's position minus the key's."""
    distance, exact = abs(offset), _BUCKETS // 4
    if distance >= exact:  # in float32, which decided the buckets' edges in training
        share = torch.tensor(distance / exact).log() / math.log(_FURTHEST / exact)
        distance = exact + min(int(share * exact), exact - 1)
    return distance + (offset < 0) * _BUCKETS // 2


FAMILY = Family("mpnet", ("mpnet",), read_text, MpnetWeights)
